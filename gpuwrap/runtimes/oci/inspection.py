"""Read an existing container, as the runtime's `inspect` shows it."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from gpuwrap.errors import Refusal
from gpuwrap.runtimes import monitors
from gpuwrap.runtimes.client import Inspection, labels
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, labelled_cards
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.config import Config, read_spec
from gpuwrap.settings.request import Share


class Images(Protocol):
    """A Docker daemon, a runtime's client or a tracker."""

    def image_labels(self, image_id: str) -> dict[str, str]: ...


class Ownership(NamedTuple):
    mark: str
    cards: dict[str, Share]
    """Empty if their label is not one that gpuwrap writes."""


def ownership(found: Inspection, images: Images) -> Ownership | None:
    """A container's mark and cards, if gpuwrap gave it cards. `found` may also be a row of `ps`."""
    its_labels = labels(found)
    mark = its_labels.get(LABEL)
    # `commit` copies labels to an image, and they say nothing about that image's containers.
    if not mark or images.image_labels(found.get("ImageID") or found["Image"]).get(LABEL) == mark:
        return None
    return Ownership(mark=mark, cards=labelled_cards(its_labels.get(CARDS_LABEL, "")))


def can_compute(found: Inspection, read_config: Callable[[Inspection], Config]) -> bool:
    """Whether a container was given GPUs for more than monitoring.

    As at a launch behind a shim, --privileged alone asks for none.
    """
    if is_monitor(found):
        return False
    try:
        spec = read_spec(read_config(found))
    except Refusal:  # Its request cannot be read, so it may be for any card.
        return True
    return spec.has_gpu_flag and not spec.only_driver


def is_monitor(found: Inspection) -> bool:
    return monitors.is_monitor((found.get("Config") or {}).get("Image", ""), variables_of(found))


def name_of(found: Inspection) -> str:
    return str(found["Name"].lstrip("/"))


def variables_of(found: Inspection) -> dict[str, str]:
    """The container's variables, its image's included."""
    entries = (entry.partition("=") for entry in (found.get("Config") or {}).get("Env") or ())
    return {name: value for name, equals, value in entries if equals}


def policy_of(found: Inspection) -> str:
    return policies.from_json(found["HostConfig"].get("RestartPolicy"))
