"""Tell a monitor, which sees every card and holds none, from a container that computes."""

import re
from collections.abc import Mapping

from gpuwrap.settings.request import MONITOR
from gpuwrap.settings.sources import has_request

# A mirror that has no folders joins the parts of a name, as in nvidia_k8s_dcgm-exporter.
_NAMES = "(nvidia[-_.]((k8s|cloud-native)[-_.])?)?(dcgm([-_]exporter)?|gpu-feature-discovery)"
# Apptainer stores a pulled image as NAME_TAG.sif.
_IMAGE = rf"(.*/)?{_NAMES}(:[^/@]*)?(@[^/]*)?|(.*/)?{_NAMES}([-_][0-9][^/]*|_latest)?\.sif"


def is_known_image(image: str) -> bool:
    """Whether it has the name of one of NVIDIA's monitoring images, in any registry."""
    return bool(re.fullmatch(_IMAGE, image))


def is_monitor(image: str, variables: Mapping[str, str]) -> bool:
    """For a container that exists. A request among its variables overrides its image's name."""
    if has_request(variables):
        return variables.get("GPUWRAP_GPUS", "").strip().lower() == MONITOR
    return is_known_image(image)
