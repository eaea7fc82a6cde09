"""Try, in a container, whether the driver copes with covered cards.

NVML should list only the cards that it can open. A driver that counts a covered card and then fails
on it breaks every program that asks about each index, as vLLM does at import.
"""

import json
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe
from gpuwrap.gpus.device import NVIDIA
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.phrases import gpus
from gpuwrap.runtimes.apptainer import hiding
from gpuwrap.runtimes.apptainer.settings import PRODUCTS
from gpuwrap.runtimes.client import Client, documents
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.runtime import Command
from gpuwrap.system import programs

_SYSTEM_FOLDERS = "/bin", "/etc", "/lib", "/lib64", "/sbin", "/usr"
# A variable can stand in for any option of a launch. Only these say how the runtime itself works.
_FOR_A_LAUNCH = re.compile(f"({'|'.join(PRODUCTS)})(ENV_|_(?!CONFIG|TMPDIR|USERNS))")


def run(command: Command, grant: GrantedCards) -> str:
    """What goes wrong in a container whose other cards are covered. Empty if nothing does."""
    try:
        listed, errors = _ask_inside(command, grant)
    except (Unreachable, OSError) as error:
        return f"no container could be started to try it ({error})"
    if errors:
        return f"NVML then fails ({errors[0]})"
    if sorted(listed) != sorted({card.parent or card.uuid for card in grant.cards}):
        return f"NVML then lists {gpus(len(listed))}, and not just the granted"
    return ""


def _ask_inside(command: Command, grant: GrantedCards) -> tuple[list[str], list[str]]:
    """Run `main` in an image that has only the host's own folders, so that nothing is pulled."""
    caller = command.client()
    environment = {n: text for n, text in caller.environment.items() if not _FOR_A_LAUNCH.match(n)}
    client = Client(caller.path, caller.options, environment)
    libraries = environment.get("LD_LIBRARY_PATH", "")
    program = ["/usr/bin/env", f"LD_LIBRARY_PATH={libraries}", *programs.own_python(__name__)]
    with _empty_image() as image:
        needed = [*_SYSTEM_FOLDERS, sys.executable, *programs.import_path(), *libraries.split(":")]
        binds = [f"--bind={folder}" for folder in _fill(image, needed)]
        covers = hiding.covers(hiding.other_nodes(grant))
        words = "--nv", "--cleanenv", "--no-home", "--pwd=/", *binds, *covers, image, *program
        try:
            printed = client.ask("exec", *words)
        except Unreachable:  # Root inside a container, for one, needs a user namespace.
            printed = client.ask("exec", "--userns", *words)
    for answer, _ in documents(printed):
        if isinstance(answer, dict) and answer.keys() == {"listed", "errors"}:
            return answer["listed"], answer["errors"]
    raise client.unreadable("exec")


@contextmanager
def _empty_image() -> Iterator[str]:
    image = tempfile.mkdtemp(prefix="gpuwrap-trial-")
    try:
        yield image
    finally:
        # Never a recursive removal: the host's own folders have been mounted on these.
        with suppress(OSError):
            for entry in list(os.scandir(image)):
                (os.unlink if entry.is_symlink() else os.rmdir)(entry.path)
            os.rmdir(image)


def _fill(image: str, needed: list[str]) -> list[str]:
    """Give the image the top folders of these paths. Returns those that must be bound."""
    present = [path for path in needed if os.path.isabs(path) and os.path.exists(path)]
    paths = [*map(os.path.normpath, present), *map(os.path.realpath, present)]
    folders = sorted({"/" + path.lstrip("/").partition("/")[0] for path in paths} - {"/", "/dev"})
    for folder in {*folders, "/dev", "/proc", "/sys"}:
        if os.path.islink(folder):
            os.symlink(os.readlink(folder), image + folder)
        else:
            os.mkdir(image + folder)
    return [folder for folder in folders if not os.path.islink(folder)]


def main() -> None:
    """Inside the container: print the UUID of each card that NVML counts, and any errors."""
    try:
        cards = probe.discover().of(NVIDIA).devices
        errors = [card.fault for card in cards if card.is_broken]
    except Refusal as refusal:
        cards, errors = (), [refusal.fault]
    listed = {card.number: card.parent or card.uuid for card in cards}
    print(json.dumps({"listed": list(listed.values()), "errors": errors}))
