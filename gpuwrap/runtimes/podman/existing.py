"""Podman's existing containers: which cards they have, and which of them a command would start.

Besides by name, Podman starts them by pod, by filter, by `restore`, by `clone` and as dependencies.
"""

from gpuwrap import flags
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.runtimes.client import Client, Inspection
from gpuwrap.runtimes.container import Targets
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS
from gpuwrap.runtimes.menu import Action
from gpuwrap.runtimes.oci import run_line, start
from gpuwrap.runtimes.oci.config import Config, node_of
from gpuwrap.runtimes.oci.inspection import variables_of
from gpuwrap.runtimes.podman import grammars, settings
from gpuwrap.runtimes.podman.tracker import PodmanTracker
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.spec import CAPABILITIES


def config_of(found: Inspection, command: Command) -> Config:
    """What bears on GPUs in the settings of an existing container. `command` tells which Podman."""
    host, typed = found["HostConfig"], _typed_options(found, command)
    devices = [each["PathOnHost"] for each in host.get("Devices") or []]
    devices += flags.values(typed, "device")
    variables = variables_of(found)
    kept = [CAPABILITIES]
    # A toolkit's list attaches cards only under a vendor's runtime or hook.
    if not variables.keys().isdisjoint(TOOLKIT_LISTS) and settings.default_vendor(command):
        kept += TOOLKIT_LISTS
    return Config(
        gpu_flags=run_line.read_gpu_flags(typed, is_podman=True),
        nodes=tuple(map(node_of, devices)),
        variables={name: variables[name] for name in kept if name in variables},
        is_privileged=bool(host.get("Privileged")),
        openings=(
            *(("device", each) for each in devices),
            *(("volume", each) for each in host.get("Binds") or []),
        ),
    )


def _typed_options(found: Inspection, command: Command) -> list[Option]:
    """The options of the line that made a container, if one did. Only that shows its CDI names."""
    words = found["Config"].get("CreateCommand") or []
    if not any(word.startswith(("--device", "--gpus")) for word in words):
        return []
    made_by = command.runtime.read([command.words[0], *words[1:]], command.environment)
    return made_by.scan(grammars.RUN, made_by.rest)[0] if made_by.action is Action.LAUNCH else []


def targets(command: Command) -> Targets:
    """What a command would start. It reports an absent container itself."""
    options, names = start.split(command, grammars.STARTS[command.subcommand])
    if flags.switched_on(options, "help"):
        return Targets(ours=[], foreign=[])
    if flags.values(options, "import"):
        raise Refusal(
            f"`{command.name} --import` may run a container on GPUs that it does not hold",
            "If it uses no GPU, run Podman without gpuwrap.",
        )
    client = command.client(options)
    started = with_dependencies(client, _selected(command.subcommand, client, options, names))
    if command.subcommand == "restore":
        started = [each for each in started if each["State"].get("Checkpointed")]
    found = targets_among(started, command, client)
    if found.ours and command.subcommand.endswith("clone"):
        raise Refusal(
            f"`{command.name}` would run a copy of {quoted(found.ours[0].container.name)} on GPUs"
            " that it does not hold",
            "Clone it without starting it, and then start the copy through gpuwrap.",
        )
    return found


def targets_among(started: list[Inspection], command: Command, client: Client) -> Targets:
    def find_tracker() -> PodmanTracker:
        settings.run_defaults(client)  # This refuses a remote Podman.
        return PodmanTracker(client)

    found = start.targets(
        started,
        images=client,
        config_of=lambda each: config_of(each, command),
        find_tracker=find_tracker,
        is_restart=command.subcommand.endswith("restart"),
    )
    # A remote Podman's containers have another machine's cards.
    is_remote = settings.is_remote(client.options, client.environment)
    return found._replace(foreign=[]) if is_remote else found


def with_dependencies(client: Client, names: list[str]) -> list[Inspection]:
    """These containers and whatever they require, which Podman starts too."""
    found: dict[str, Inspection] = {}
    while names:
        found |= {each["Id"]: each for each in client.containers(*names)}
        required = {name for each in found.values() for name in each.get("Dependencies") or []}
        names = sorted(required - found.keys() - set(names))
    return list(found.values())


def _selected(
    subcommand: str, client: Client, options: list[Option], names: list[str]
) -> list[str]:
    """The containers that the line names or selects, directly or by their pods."""
    is_for_pods = subcommand.startswith("pod ")
    if subcommand.endswith("clone"):
        starts = flags.switched_on(options, "run") or flags.switched_on(options, "start")
        names = names[:1] if starts else []
    else:
        names = _narrowed(client, options, names, is_for_pods)
    if not is_for_pods:
        return names
    pods = client.inspect("pod", *names)
    return [each["Id"] for pod in pods for each in pod.get("Containers") or []]


def _narrowed(
    client: Client, options: list[Option], names: list[str], is_for_pods: bool
) -> list[str]:
    """The names on the line, or what options such as --all and --filter select."""
    names = [*names, *map(start.read_id, flags.values(options, "cidfile", "pod-id-file"))]
    narrowing = [f"--filter={each}" for each in flags.values(options, "filter")]
    if flags.switched_on(options, "running"):
        narrowing.append("--filter=status=running")
    if flags.switched_on(options, "latest"):
        narrowing.append("--latest")
    if not narrowing and not flags.switched_on(options, "all"):
        return names
    listing = ("pod", "ps") if is_for_pods else ("ps", "--all")
    listed = client.ids(*listing, "--quiet", "--no-trunc", *narrowing)
    if names and listed and not is_for_pods:  # Podman takes those both named and listed.
        return [each["Id"] for each in client.containers(*names) if each["Id"] in listed]
    return listed
