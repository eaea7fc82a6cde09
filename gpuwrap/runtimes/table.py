"""The table of container runtimes. To add one, subclass `runtime.Runtime`, and add a line here."""

# Each program's name, and the module that has its `RUNTIME`.
RUNTIMES = {
    "docker": "gpuwrap.runtimes.docker",
    "docker-compose": "gpuwrap.runtimes.docker",
    "docker.io": "gpuwrap.runtimes.docker",
    "nvidia-docker": "gpuwrap.runtimes.docker",
    "podman": "gpuwrap.runtimes.podman",
    "podman-remote": "gpuwrap.runtimes.podman",
    "apptainer": "gpuwrap.runtimes.apptainer",
    "singularity": "gpuwrap.runtimes.apptainer",
}
OTHER_NAMES = "docker-compose", "docker.io", "nvidia-docker", "podman-remote"
"""Scripts choose by whether these exist, so one that is not installed never gets a shim."""

ENV_PREFIXES = "APPTAINERENV_", "SINGULARITYENV_"
"""Every prefix under which some runtime copies its caller's variables into a container."""


def main_names() -> list[str]:
    return [name for name in RUNTIMES if name not in OTHER_NAMES]
