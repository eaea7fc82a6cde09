"""The line of a `run` or `create`, in the grammar that Docker and Podman share."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from gpuwrap import console, flags
from gpuwrap.console import quoted
from gpuwrap.flags import Grammar, Option
from gpuwrap.runtimes import env_files, gpu_flags
from gpuwrap.runtimes.client import Inspection
from gpuwrap.runtimes.gpu_flags import GpuFlag
from gpuwrap.runtimes.launch import Invocation
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.oci.config import OPENINGS, Config, node_of, read_spec
from gpuwrap.runtimes.oci.launch import OciLaunch
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.spec import CAPABILITIES, LISTS

if TYPE_CHECKING:
    from gpuwrap.runtimes.oci.edits import Edits, Machine


class RunLine(LineLaunch, OciLaunch[Invocation]):
    grammar: Grammar

    def __init__(self, command: Command) -> None:
        super().__init__(command)
        self.options = options = self.scan(self.grammar)
        self.config = read_config(options, self.environment, is_podman=self.runtime == "podman")
        self.spec = read_spec(self.config)
        from_files = env_files.options(self.config.env_files, self.environment)
        self.variables = {**from_files, **self.config.variables}
        self.name = flags.last(options, "name")
        self.cidfile = flags.last(options, "cidfile")
        self.only_creates = command.subcommand == "create"
        self.is_attached = not flags.switched_on(options, "detach")
        self.needs_terminal = needs_terminal(options)

    @abstractmethod
    def unset_options(self, names: Iterable[str]) -> list[str]:
        """The options that remove these variables of the image."""

    def apply(self, changes: "Edits", machine: "Machine") -> Invocation:
        added = [f"--runtime={changes.runtime}"] if changes.runtime else []
        if changes.gpus:
            added += ["--gpus", _gpus_value(changes)]
        added += repeated("--device", [*changes.cdi_devices, *changes.nodes])
        added += repeated("--group-add", changes.groups)
        if machine.can_unset:
            added += self.unset_options(changes.unset)
        # By name only: the client reads the values from its environment, and `ps` shows none.
        added += repeated("-e", [*changes.passed, *pairs(changes.variables)])
        added += repeated("--label", pairs(changes.labels))

        dropped = [option for option in self.options if _is_dropped(option, changes)]
        words = [*self.command.head, *flags.spell(self.options, without=dropped), *added]
        # The client must lose the removed variables too, or -e NAME or --env-host would copy them.
        return self.invocation([*words, *self.tail], self.unset(changes.unset))

    def pulled_image(self) -> Inspection | None:
        """The launch's image, which is pulled now if the launch would pull it."""
        image, policy = self.payload[0], flags.last(self.options, "pull")
        found = None if policy == "always" else self.inspect_image(image)
        if found or policy == "never":
            return found
        console.say(f"pulling {quoted(image)}, to see whether it uses GPUs")
        platform = [f"--platform={each}" for each in flags.values(self.options, "platform")]
        self.command.client().ask("pull", "--quiet", *platform, "--", image, seconds=None)
        return self.inspect_image(image)


def read_config(options: list[Option], environment: dict[str, str], *, is_podman: bool) -> Config:
    """Read the options of a `run`. Podman also takes `--gpus 0,1`, and `-e 'CUDA_*'`."""
    entries = [each.partition("=") for each in flags.values(options, "env")]
    has_value = {name: bool(equals) for name, equals, _ in entries}
    sets_privileged = flags.values(options, "privileged")
    return Config(
        gpu_flags=read_gpu_flags(options, is_podman=is_podman),
        uses_gpus_option=bool(flags.values(options, "gpus")),
        nodes=tuple(map(node_of, flags.values(options, "device"))),
        runtime=flags.last(options, "runtime"),
        variables=read_variables(options, environment),
        copied=frozenset(name for name in has_value if not has_value[name]),
        indirect=_indirect_variables(options, environment, is_podman),
        env_files=tuple(flags.values(options, "env-file")),
        is_privileged=flags.switched_on(options, "privileged") if sets_privileged else None,
        openings=tuple((each.name, each.value) for each in options if each.name in OPENINGS),
        groups=tuple(flags.values(options, "group-add")),
        added_capabilities=tuple(flags.values(options, "cap-add")),
        restart=flags.last(options, "restart"),
    )


def read_gpu_flags(options: list[Option], *, is_podman: bool) -> tuple[GpuFlag, ...]:
    given: list[GpuFlag | None] = []
    for option in options:
        if option.name == "gpus":
            given.append(gpu_flags.from_gpus(option.value, bare_list_names_cards=is_podman))
        elif option.name == "device":
            given.append(gpu_flags.from_device(option.value))
    return tuple(filter(None, given))


def read_variables(options: list[Option], environment: dict[str, str]) -> dict[str, str]:
    """The variables that --env sets. A name alone takes the caller's value."""
    entries = (each.partition("=") for each in flags.values(options, "env"))
    return {
        name: value if equals else environment[name]
        for name, equals, value in entries
        if equals or name in environment
    }


def needs_terminal(options: list[Option]) -> bool:
    return flags.switched_on(options, "interactive") and flags.switched_on(options, "tty")


def repeated(flag: str, values: Iterable[str]) -> list[str]:
    return [word for value in values for word in (flag, value)]


def pairs(values: Mapping[str, str]) -> list[str]:
    return [f"{name}={value}" for name, value in values.items()]


def _indirect_variables(
    options: list[Option], environment: dict[str, str], is_podman: bool
) -> dict[str, str]:
    """The variables about GPUs that do not come from a plain --env. Later sources win."""
    names = (*LISTS, CAPABILITIES)
    callers = {name: environment[name] for name in names if name in environment}
    found = dict(callers) if flags.switched_on(options, "env-host") else {}
    merged = (each.partition("=") for each in flags.values(options, "env-merge"))
    found |= {name: value for name, _, value in merged}
    found = env_files.apply(found, flags.values(options, "env-file"), names, environment)
    if is_podman:
        starts = tuple(each[:-1] for each in flags.values(options, "env") if each.endswith("*"))
        found |= {name: value for name, value in callers.items() if name.startswith(starts)}
    return found


def _is_dropped(option: Option, changes: "Edits") -> bool:
    """Whether it is one of the line's own options that choose or attach cards."""
    from gpuwrap.runtimes.oci.edits import REPLACED_VARIABLES

    if option.name == "env":
        return option.value.partition("=")[0] in REPLACED_VARIABLES
    if option.name == "device":
        return gpu_flags.is_cdi_gpu(option.value) or node_of(option.value) in changes.dropped_nodes
    return option.name == "gpus" or (option.name == "runtime" and changes.drops_runtime)


def _gpus_value(changes: "Edits") -> str:
    # Docker reads this value as CSV: without the inner quotes, "device=1,0" is one GPU.
    value = gpu_flags.csv_field(f"device={','.join(changes.gpus)}")
    settings = gpu_flags.csv_record(pairs(changes.gpu_settings))
    return f"{value},{settings}" if settings else value
