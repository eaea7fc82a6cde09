"""The address of a private socket (see `gpuwrap.docker_api`), which tells what it stands in for.

    unix:///tmp/gpuwrap.api-XXXXXXXX/run/docker.sock   DOCKER_HOST was unix:///run/docker.sock
    unix:///tmp/gpuwrap.api-XXXXXXXX/default           DOCKER_HOST was not set

So gpuwrap can go straight to the daemon, even on another node or after the socket has gone.
"""

PREFIX = "/tmp/gpuwrap.api-"
JOB_PREFIX = f"{PREFIX}job-"
"""For the socket of a job under `gpuwrap exec`."""
DEFAULT = "/default"


def is_pipelines(address: str) -> bool:
    return address.startswith(f"unix://{PREFIX}") and not address.startswith(f"unix://{JOB_PREFIX}")


def behind(address: str) -> str:
    """The address that a private socket stands in for. Any other is returned as it is."""
    if not address.startswith(f"unix://{PREFIX}"):
        return address
    path = "/" + address.removeprefix(f"unix://{PREFIX}").partition("/")[2]
    return "" if path == DEFAULT else f"unix://{path}"


def bypass(environment: dict[str, str]) -> dict[str, str]:
    """The variables, with DOCKER_HOST as it was before a private socket took its place."""
    if (real := behind(address := environment.get("DOCKER_HOST", ""))) == address:
        return environment
    others = {name: value for name, value in environment.items() if name != "DOCKER_HOST"}
    return others | ({"DOCKER_HOST": real} if real else {})
