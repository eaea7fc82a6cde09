"""Report GPU tasks that use cards without a lease, as soon as that is certain."""

import os
import re
import time
from pathlib import Path

from gpuwrap import console
from gpuwrap.engines.nextflow import wishes

# How long a shared file system may hide a receipt that another node has written.
_GRACE = 90

_CAUSES = {
    r"^\s*sudo docker ": "With docker.sudo, it starts out of gpuwrap's sight. "
    "Turn that off, and join the docker group.",
    r"\b(ch-run|sarus|shifter) ": "gpuwrap does not support its runtime. "
    "Use Docker, Podman, Apptainer or Singularity.",
}
_OTHER_CAUSE = (
    "Its shell needs PATH and BASH_ENV as gpuwrap set them (no --export=NONE),"
    " and its node must see the launch folder."
)
# A fixed choice, unlike `CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES` or an empty one.
_OWN_CHOICE = re.compile(r"(?m)^[^#\n]*\b((?:CUDA|HIP|ROCR)_VISIBLE_DEVICES=[\"']?\d[\d,]*)")


class Lookout:
    """Follows the list of work folders that the config keeps."""

    def __init__(self, index: Path) -> None:
        self._index = index
        self._read = 0
        self._gpu_tasks = 0
        self._escaped = 0
        self._unread = False
        self._pending: dict[Path, str] = {}
        self._started: dict[Path, float] = {}
        self._said: set[tuple[str, ...]] = set()

    def check(self, grace: float = _GRACE) -> None:
        self._take_new()
        for folder, name in list(self._pending.items()):
            if self._is_settled(folder, name, grace):
                del self._pending[folder]
                self._started.pop(folder, None)

    def finish(self) -> None:
        self.check(grace=0)
        if self._escaped:
            console.say(f"WARNING: {self._escaped} of {self._gpu_tasks} GPU tasks had no lease")
        elif self._read and not (self._gpu_tasks or self._unread):
            console.say(
                "no task of this run asked for a GPU, so none was given one",
                "A process asks with `accelerator 1`; in nf-core, add the profile `gpu`.",
            )

    def _take_new(self) -> None:
        with self._index.open("rb") as file:
            file.seek(self._read)
            lines = [line for line in file if line.endswith(b"\n")]
        self._read += sum(map(len, lines))
        for folder in (Path(os.fsdecode(line[:-1])) for line in lines):
            facts = wishes.read(str(folder))
            if not facts:
                self._unread = self._unread or os.path.exists(folder)
            elif wishes.settings(facts) != wishes.NO_CARD:
                self._gpu_tasks += 1
                self._pending[folder] = facts.get("name", "")
        if self._unread:
            self._warn(
                "a task",
                "has a request that gpuwrap cannot read, so only its GPU flags count",
                "That needs Nextflow 22.10 or later, and no script that reads task.resourceLabels.",
            )

    def _is_settled(self, folder: Path, name: str, grace: float) -> bool:
        # Looked for first: a receipt is written just after the launch begins.
        launched = os.path.exists(folder / ".command.out")
        if os.path.exists(folder / wishes.RECEIPT):
            if choice := _OWN_CHOICE.search(_text(folder / ".command.sh")):
                self._warn(
                    name,
                    f"picks its own GPUs with {choice[1]}",
                    "Unless Docker or Podman runs it, those may be another job's. Remove that.",
                )
            return True
        if not launched:
            return os.path.exists(folder / ".exitcode") or not os.path.exists(folder)
        wrapper = _text(folder / ".command.run")
        causes = [text for sign, text in _CAUSES.items() if re.search(sign, wrapper, re.M)]
        now = time.monotonic()
        if not causes and now - self._started.setdefault(folder, now) < grace:
            return False
        self._escaped += 1
        fault = "was started without a lease, and may share a GPU with another job"
        self._warn(name, fault, causes[0] if causes else _OTHER_CAUSE, where=folder)
        return True

    def _warn(self, name: str, fault: str, remedy: str, where: Path | None = None) -> None:
        """Once for each process."""
        key = name.partition(" (")[0], fault
        if key not in self._said:
            self._said.add(key)
            console.say(f"WARNING: {name} {fault}", *([f"  {where}"] if where else []), remedy)


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""
