"""What `gpuwrap doctor` checks of Docker: its daemon, and how that attaches NVIDIA's cards."""

from collections.abc import Iterator

from gpuwrap.finding import Finding, error, ok
from gpuwrap.gpus.device import Device
from gpuwrap.runtimes.docker import machine, settings, toolkit
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.oci.config import Config
from gpuwrap.runtimes.oci.doctor import check_cdi, check_selinux
from gpuwrap.runtimes.oci.route import Way
from gpuwrap.runtimes.runtime import Command


def check(command: Command, cards: list[Device], cdi: bool) -> Iterator[Finding]:
    daemon = Daemon(settings.socket_of(command.client()))
    daemon.check()
    yield ok(f"Docker {daemon.info.get('ServerVersion')} answers at {daemon.socket}")
    if not cards:
        return
    if "name=selinux" in (daemon.info.get("SecurityOptions") or ()):
        yield from check_selinux()
    if cdi and not daemon.info.get("CDISpecDirs"):
        yield error(
            "the cdi setting is on, but this daemon has no CDI",
            "Turn it off, or use Docker 28.2 or newer, or 25 with features.cdi in daemon.json.",
        )
        return
    routes = {card: machine.route(daemon, Config(), [card], cdi) for card in cards}
    first = routes[cards[0]]
    if first.way is Way.VARIABLE:
        yield ok("--gpus has no hook that works here, so NVIDIA's runtime attaches GPUs")
    if any(route.folders for route in routes.values()):
        yield check_cdi(routes)
    elif not first.is_known:
        yield error(
            f"Docker cannot attach a GPU: found no {toolkit.HOOK} that serves --gpus,"
            " no runtime of NVIDIA's and no CDI specification",
            "Install NVIDIA's Container Toolkit, then restart the daemon."
            " Until then, a command must list the device nodes and mount the driver itself.",
        )
    elif first.way is Way.GPUS:
        yield ok(f"--gpus has NVIDIA's toolkit, {toolkit.hook(daemon) or 'which Docker brings'}")
