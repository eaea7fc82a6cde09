"""What Podman's own settings do to a launch: remote mode, default devices, and GPU hooks."""

import csv
import os
import re
from contextlib import suppress
from functools import cache

from gpuwrap.flags import Option, switched_on, values
from gpuwrap.gpus.table import VENDORS
from gpuwrap.runtimes.client import Client
from gpuwrap.runtimes.errors import Remote
from gpuwrap.runtimes.runtime import Command

# A remote client's `run` has none of these options.
_ONLY_LOCAL = "conmon-pidfile", "env-host", "preserve-fds"


def _remote() -> Remote:
    return Remote(
        "Podman is in remote mode, so its GPUs may not be this machine's",
        "Run gpuwrap there, or drop --remote, --url, --connection, CONTAINER_HOST,"
        " and `remote = true` in containers.conf.",
    )


def is_remote(options: list[Option], environment: dict[str, str]) -> bool:
    if values(options, "connection", "context", "host", "url"):
        return True
    if values(options, "remote"):
        return switched_on(options, "remote")
    return "CONTAINER_HOST" in environment or "CONTAINER_CONNECTION" in environment


def require_local(client: Client) -> None:
    """Refuse remote mode on the line or in a variable. `run_defaults` also finds it in a file."""
    program = os.path.basename(os.path.realpath(client.path))
    if program == "podman-remote" or is_remote(client.options, client.environment):
        raise _remote()


def run_defaults(client: Client) -> list[Option]:
    """The options that containers.conf gives every `run`, and that can add devices.

    Only Podman's --help shows them, whichever files, modules and variables they come from.
    """
    require_local(client)
    listed = listed_options(client, "run")
    if "device" not in listed:
        raise client.unreadable("run", "--help")
    if listed.keys().isdisjoint(_ONLY_LOCAL):
        raise _remote()
    return [
        Option(name, value, [], [])
        for name in ("device", "privileged", "volume")
        for value in default_of(listed.get(name, ""))
    ]


def listed_options(client: Client, *subcommand: str) -> dict[str, str]:
    """Each option in a help text, with the rest of its line."""
    return dict(re.findall(r"(?m)^ +(?:-\w, )?--([a-z-]+) (.*)", client.ask(*subcommand, "--help")))


def default_of(line: str) -> list[str]:
    texts = re.findall(r"\(default \[?(.*?)\]?\)\s*$", line)
    return [value for text in texts for value in next(csv.reader([text]), [])]


def may_add_gpus(command: Command) -> bool:
    with suppress(Remote):
        return bool(values(run_defaults(command.client()), "device") or default_vendor(command))
    return False


@cache
def default_vendor(command: Command) -> str:
    """The vendor whose runtime or hook Podman uses for every container, if there is one."""
    if "runtime" not in (listed := listed_options(client := command.client())):
        raise client.unreadable("--help")
    used = " ".join(runtime_and_hooks(client, listed))
    return next((each for each in VENDORS if re.search(rf"\b{each.lower()}\b", used)), "")


def global_option(client: Client, listed: dict[str, str], name: str) -> list[str]:
    """The command's own values, or else the default in Podman's `listed` options."""
    return values(client.options, name) or default_of(listed.get(name, ""))


def runtime_and_hooks(client: Client, listed: dict[str, str]) -> list[str]:
    folders = filter(os.path.isdir, global_option(client, listed, "hooks-dir"))
    hooks = [name for folder in folders for name in os.listdir(folder)]
    return [*global_option(client, listed, "runtime")[-1:], *hooks]
