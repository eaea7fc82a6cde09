"""Which daemon a `docker` command uses, and which GPU runtimes that daemon has."""

import json
import os
import re
from contextlib import suppress
from functools import cache, cached_property
from typing import Any

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option, last
from gpuwrap.gpus.table import VENDORS
from gpuwrap.runtimes.client import ANSWER_SECONDS, Client, documents
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.errors import Remote, Unreachable
from gpuwrap.runtimes.runtime import Command
from gpuwrap.system import private_socket
from gpuwrap.system.programs import is_script

DEFAULT_SOCKET = "/var/run/docker.sock"
DEFAULT_RUNTIME = ""  # The value of --runtime in a line that has none.


class DockerClient(Client):
    """A `docker` command, for the questions that gpuwrap cannot put to the daemon itself."""

    @cached_property
    def info(self) -> dict[str, Any]:
        words = "info", "--format={{json .}}"
        for answer, _ in documents(self.ask(*words)):
            if isinstance(answer, dict) and answer.get("DefaultRuntime"):
                return answer
        raise self.unreadable(*words)


Inspector = Daemon | DockerClient


def inspector(client: Client) -> Inspector:
    """Whom to ask about `info`, containers and images: the daemon, which is quicker, if possible.

    A line that needs no card must work wherever its client does. So the client is asked if the
    socket is remote or closed to this user, or if it is a script, which may call `sudo`.
    """
    with suppress(Refusal):
        socket = find_socket(client.options, client.environment)
        if not is_script(client.path) and os.access(socket, os.W_OK):
            return Daemon(socket, ANSWER_SECONDS)
    return DockerClient(client.path, client.options, client.environment)


@cache
def gpu_runtimes(command: Command) -> dict[str, str]:
    """The vendor of each of the daemon's runtimes that adds cards."""
    try:
        socket = find_socket(command.options, command.environment)
    except Refusal:
        return {}  # A remote daemon has another machine's cards.
    try:
        return vendors_by_runtime(inspector(command.client()).info)
    except Unreachable:
        if Daemon(socket).is_down():
            return {}  # The client will say so itself.
        raise


def vendors_by_runtime(info: dict[str, Any]) -> dict[str, str]:
    """The same, from what `docker info` shows."""
    found = {
        name: vendor
        for name, runtime in info["Runtimes"].items()
        for vendor in VENDORS
        if is_vendors_runtime(vendor, name, runtime)
    }
    default = found.get(info["DefaultRuntime"])
    return {**found, DEFAULT_RUNTIME: default} if default else found


def is_vendors_runtime(vendor: str, name: str, runtime: dict[str, Any]) -> bool:
    """For one of the `Runtimes` in `docker info`."""
    word = vendor.lower()
    return name.startswith(word) or f"{word}-container-runtime" in runtime.get("path", "")


def is_podman(client: Client) -> bool:
    """Whether a program named `docker` is really Podman."""
    # Podman calls itself by the name of its link, and never in capitals.
    pattern = r"(?m)^(?:(Docker) version \S+, build|(?:docker|podman\S*) version [0-9]\S*\r?$)"
    if not (said := re.findall(pattern, client.ask("--version"))):
        raise client.unreadable("--version")
    return not said[-1]


def find_socket(options: list[Option], environment: dict[str, str]) -> str:
    """The socket that the client picks, given its global options. A remote daemon is refused."""
    return _local(*_address(options, environment))


def local_daemon(environment: dict[str, str]) -> str:
    """The socket that a bare client would use. Empty if it is remote, or the default and absent."""
    with suppress(Refusal):
        socket = find_socket([], environment)
        if environment.get("DOCKER_HOST") or os.path.exists(socket):
            return socket
    return ""


def socket_of(client: Client) -> str:
    """Like `find_socket`, but a script is asked, since it can send the client anywhere."""
    socket = find_socket(client.options, client.environment)
    if not is_script(client.path):
        return socket
    for contexts, _ in documents(client.ask("context", "inspect")):
        with suppress(LookupError, TypeError):
            address = private_socket.behind(str(contexts[0]["Endpoints"]["docker"]["Host"]))
            return _local(address, client.path)
    raise client.unreadable("context", "inspect")


def _local(address: str, origin: str) -> str:
    if address in ("", "unix://"):
        return DEFAULT_SOCKET
    if not address.startswith("unix://"):
        raise Remote(
            f"{origin} selects the remote Docker daemon {quoted(address)}",
            "Its GPUs may not be this machine's. Run gpuwrap there, or use a unix:// socket.",
        )
    return os.path.abspath(address.removeprefix("unix://"))


def usual_sockets(environment: dict[str, str]) -> list[str]:
    """The sockets that this caller has a reason of its own to connect to."""
    with suppress(Refusal):
        return [DEFAULT_SOCKET, find_socket([], environment)]
    return [DEFAULT_SOCKET]


def _address(options: list[Option], environment: dict[str, str]) -> tuple[str, str]:
    context, environment = last(options, "context"), private_socket.bypass(environment)
    if not context:
        if host := private_socket.behind(last(options, "host")):
            return host.strip(), "--host"
        if host := environment.get("DOCKER_HOST", ""):
            return host.strip(), "DOCKER_HOST"

    folder = last(options, "config") or environment.get("DOCKER_CONFIG")
    folder = folder or os.path.expanduser("~/.docker")
    context = context or environment.get("DOCKER_CONTEXT", "")
    context = context or _setting(f"{folder}/config.json", "currentContext")
    if context in ("", "default"):
        return environment.get("DOCKER_HOST", "").strip(), "DOCKER_HOST"

    from hashlib import sha256

    digest = sha256(os.fsencode(context)).hexdigest()
    host = _setting(f"{folder}/contexts/meta/{digest}/meta.json", "Endpoints", "docker", "Host")
    if not host:
        raise Refusal(
            f"cannot find the daemon of the Docker context {quoted(context)}",
            "See `docker context ls`.",
        )
    return host, f"the context {quoted(context)}"


def _setting(path: str, *keys: str) -> str:
    """A string from one of Docker's JSON files. Like the client, ignore an unreadable file."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            value: Any = json.load(file)
        for key in keys:
            value = value[key]
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        return ""
    # JSON can spell what no path can hold.
    return re.sub("[\0\ud800-\udfff]", "\ufffd", value) if isinstance(value, str) else ""
