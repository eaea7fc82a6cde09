"""Docker's existing containers: which cards they have, and which of them a `start` concerns."""

from gpuwrap import flags
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import Targets
from gpuwrap.runtimes.docker import settings
from gpuwrap.runtimes.docker.body import CreateBody
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.settings import Inspector
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.runtimes.errors import Remote
from gpuwrap.runtimes.gpu_flags import TOOLKIT_LISTS
from gpuwrap.runtimes.oci import inspection, start
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.grammars import STARTS
from gpuwrap.runtimes.runtime import Command
from gpuwrap.runtimes.spec import CAPABILITIES


def config_of(found: Inspection, daemon: Inspector) -> Config:
    """What bears on GPUs in the settings of an existing container."""
    config = CreateBody({"HostConfig": found["HostConfig"], "Labels": labels(found)}).config
    variables = inspection.variables_of(found)
    kept = [CAPABILITIES]
    # A toolkit's list attaches cards only under a vendor's runtime, and gives way to a request.
    may_attach = not config.gpu_flags and not variables.keys().isdisjoint(TOOLKIT_LISTS)
    if may_attach and config.runtime in settings.vendors_by_runtime(daemon.info):
        kept += TOOLKIT_LISTS
    return config._replace(
        runtime="", variables={name: variables[name] for name in kept if name in variables}
    )


def can_compute(found: Inspection, daemon: Inspector) -> bool:
    """Whether a container was given GPUs for more than monitoring."""
    return inspection.can_compute(found, lambda each: config_of(each, daemon))


def targets_of(found: Inspection, daemon: Daemon, *, is_restart: bool = False) -> Targets:
    """What it means to start, or restart, one container through the API."""
    return start.targets(
        [found],
        images=daemon,
        config_of=lambda each: config_of(each, daemon),
        find_tracker=lambda: DockerTracker(daemon.socket),
        is_restart=is_restart,
    )


def targets(command: Command) -> Targets:
    """What a `docker start` or `restart` would start. It reports an absent container itself."""
    options, names = start.split(command, STARTS[command.subcommand])
    if flags.switched_on(options, "help"):
        return Targets(ours=[], foreign=[])
    client = command.client(options)
    daemon = settings.inspector(client)

    def find_tracker() -> DockerTracker:
        tracker = DockerTracker(settings.socket_of(client))
        tracker.check()
        return tracker

    found = start.targets(
        daemon.containers(*names),
        images=daemon,
        config_of=lambda each: config_of(each, daemon),
        find_tracker=find_tracker,
        is_restart=command.subcommand == "restart",
    )
    try:
        if found.foreign:
            settings.socket_of(client)
    except Remote:  # Those containers have another machine's cards.
        return found._replace(foreign=[])
    return found
