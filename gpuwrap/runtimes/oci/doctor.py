"""What `gpuwrap doctor` checks of both Docker and Podman."""

from collections.abc import Iterator

from gpuwrap import phrases
from gpuwrap.finding import Finding, error, ok, warning
from gpuwrap.gpus.device import CDI_KIND, Device
from gpuwrap.gpus.grant import cannot_hide
from gpuwrap.runtimes.oci import cdi
from gpuwrap.runtimes.oci.route import Route
from gpuwrap.system import selinux


def check_cdi(routes: dict[Device, Route]) -> Finding:
    """Whether the CDI specifications reach each card, under the names that a launch would use.

    `routes` has, for each card, the route of a launch that is granted only that card.
    """
    folders = next((route.folders for route in routes.values() if route.folders), cdi.FOLDERS)
    remedy = cdi.remedy(folders, CDI_KIND)
    if missing := [card.label for card, route in routes.items() if not route.is_known]:
        if not cdi.read(folders, CDI_KIND):
            return error(f"no CDI specification for {CDI_KIND} in {' or '.join(folders)}", remedy)
        return error(f"CDI has no name for GPU {phrases.runs(missing)}", remedy)
    masked = [card.label for card, route in routes.items() if route.adds_others]
    if masked and not cannot_hide(list(routes)):
        return warning(
            f"CDI has only `all` for GPU {phrases.runs(masked)}, so the others are just masked",
            remedy,
        )
    return ok("CDI names every GPU of the pool")


def check_selinux() -> Iterator[Finding]:
    """For a runtime that gives its containers SELinux labels."""
    if selinux.denies_devices():
        yield warning(
            "SELinux keeps a container from opening GPUs, unless its line turns labelling off",
            "Give each launch --security-opt=label=disable."
            " Or, as root: setsebool -P container_use_devices 1",
        )
