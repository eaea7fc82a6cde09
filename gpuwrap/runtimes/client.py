"""Ask a runtime questions through its command line. No answer raises `Unreachable`.

The program may be a site's script, which can print a banner before or after the runtime's answer.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from gpuwrap.flags import Option
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.system.programs import head, is_script

ANSWER_SECONDS = 60
QUICK_SECONDS = 20
"""For a question that takes a runtime no work, such as --help."""
# With these, a runtime would send the answer elsewhere, or overwrite the user's file with it.
_OUTPUT_OPTIONS = "cpu-profile", "help", "memory-profile", "noout", "out"
_ABSENT = "(?im)^.*(no such (container|image|object|pod)|image not known).*$"

Inspection = dict[str, Any]
"""A container, an image or a pod, as the runtime's `inspect` prints it."""


class Client:
    def __init__(self, path: str, options: list[Option], environment: dict[str, str]) -> None:
        """`options` are the runtime's global ones."""
        self.options = [each for each in options if each.name not in _OUTPUT_OPTIONS]
        self.environment = environment
        self.path = os.path.abspath(path)
        self._folder = os.path.realpath("/proc/self/cwd")  # Its settings may hold relative paths.
        self._image_labels: dict[str, dict[str, str]] = {}

    def ask(self, *words: str, seconds: float | None = ANSWER_SECONDS) -> str:
        """What a subcommand printed, if it succeeded."""
        status, printed, complaint = self._run(words, seconds)
        if status:
            raise self._failure(words, status, complaint or printed)
        return printed

    def log(self, *words: str, seconds: float = ANSWER_SECONDS) -> str:
        """What a subcommand wrote to stderr."""
        return self._run(words, seconds)[2]

    def ids(self, *words: str, seconds: float = ANSWER_SECONDS) -> list[str]:
        """What a subcommand with --quiet lists."""
        return re.findall("(?m)^([0-9a-f]{12,64})\r?$", self.ask(*words, seconds=seconds))

    def inspect(self, kind: str, *names: str, seconds: float = ANSWER_SECONDS) -> list[Inspection]:
        """The named containers, images or pods, less those that it says do not exist."""
        if not (names := tuple(dict.fromkeys(filter(None, names)))):
            return []
        words = kind, "inspect", "--", *names
        status, printed, complaint = self._run(words, seconds)
        found: list[Inspection] = []
        for value, rest in documents(printed):
            listed = value if isinstance(value, list) else [value]  # Podman 4 shows a pod bare.
            if listed and all(isinstance(each, dict) and "Id" in each for each in listed):
                found, printed = listed, rest
                break
        if len(found) + len(re.findall(_ABSENT, f"{printed}\n{complaint}")) < len(names):
            raise self._failure(words, status, re.sub(_ABSENT, "", complaint))
        return found

    def containers(self, *names: str) -> list[Inspection]:
        return self.inspect("container", *names)

    def image(self, name: str, seconds: float = ANSWER_SECONDS) -> Inspection | None:
        found = self.inspect("image", name, seconds=seconds)
        return found[0] if found else None

    def image_labels(self, image_id: str, seconds: float = ANSWER_SECONDS) -> dict[str, str]:
        """An image's labels. Empty for a container made from a folder, or whose image is gone."""
        if image_id not in self._image_labels:
            self._image_labels[image_id] = labels(self.image(image_id, seconds) or {})
        return self._image_labels[image_id]

    def version(self) -> str:
        """As in `podman version 5.8.0`."""
        printed = self.ask("--version", seconds=QUICK_SECONDS)
        if not (said := re.findall(r"(?m)^\S+ version [0-9]\S*", printed)):
            raise self.unreadable("--version")
        return str(said[-1])

    def unreadable(self, *words: str) -> Unreachable:
        """The error for a caller that finds no answer in what a subcommand printed."""
        return self._failure(words, 0, "")

    def _run(self, words: tuple[str, ...], seconds: float | None) -> tuple[int, str, str]:
        import subprocess

        try:
            answer = subprocess.run(
                [*self._program(), *(f"--{e.name}={e.value}" for e in self.options), *words],
                env=self.environment,
                cwd=self._folder if os.path.isdir(self._folder) else "/",
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=seconds,
                check=False,
            )
        except subprocess.TimeoutExpired:
            raise Unreachable(f"{self._spelled(words)} does not answer in time") from None
        except OSError as error:
            raise Unreachable(f"cannot run {self._spelled(words)}: {error.strerror}") from None
        return answer.returncode, answer.stdout, answer.stderr

    def _program(self) -> list[str]:
        """Run a script that has no #! line with /bin/sh, as a shell would."""
        bare = is_script(self.path) and not head(self.path).startswith(b"#!")
        return ["/bin/sh", "--", self.path] if bare else [self.path]

    def _failure(self, words: tuple[str, ...], status: int, complaint: str) -> Unreachable:
        if not status:
            return Unreachable(f"cannot read what {self._spelled(words)} prints")
        cause = complaint.strip().rpartition("\n")[2][:300] or f"status {status}"
        return Unreachable(f"{self._spelled(words)} fails: {cause}")

    def _spelled(self, words: tuple[str, ...]) -> str:
        return f"`{' '.join([self.path, *words[:2]])}`"


def labels(found: Inspection) -> dict[str, str]:
    """The labels in an inspection, or in a row of `ps`."""
    return (found.get("Config") or found).get("Labels") or {}


def documents(printed: str) -> Iterator[tuple[Any, str]]:
    """Each JSON list or object that starts a line, and the rest of the text without it."""
    for start in re.finditer(r"(?m)^[\[{]", printed):
        with suppress(ValueError, RecursionError):
            value, end = json.JSONDecoder().raw_decode(printed, start.start())
            yield value, printed[: start.start()] + printed[end:]
