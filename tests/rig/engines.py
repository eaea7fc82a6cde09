"""What the tests of the workflow engines share."""

import re
import shutil
import subprocess
from pathlib import Path

from rig import require
from rig.driver import uuid

EXAMPLES = Path(__file__).parents[2] / "examples"
POOL = uuid(1), uuid(3)
TABLE_HEADING = b"gpuwrap: the GPU tasks of this run\n"


def installed(name):
    path = shutil.which(name)
    require(path, f"{name} is absent")
    return path


def release(name, age):
    """An engine as .ci/engines installs it: the `newest`, the `oldest`, or one `too-old`."""
    newest = Path(installed(name))
    path = newest if age == "newest" else newest.resolve().parents[2] / f"engines-{age}/bin" / name
    require(path.exists(), f"{path} is absent; .ci/engines installs it")
    return path


def build_image(root, path, *options):
    """Engines want an image that has Apptainer's metadata, which a plain folder lacks."""
    subprocess.run([installed("apptainer"), "--silent", "build", *options, path, root], check=True)
    return path


def waiters(machine):
    return len(list(machine.state.glob("*.wait")))


def check_example(said, pool=POOL):
    """Every engine's example has the same tasks, and each task prints its cards."""
    tasks = dict(re.findall(r"(\w+ \w): GPUs \[([\w,-]*)\]", said))
    cards = {task: re.findall("[^,]+", listed) for task, listed in tasks.items()}
    counts = {task: len(listed) for task, listed in cards.items()}
    assert counts == {"prepare a": 0, "train 1": 1, "train 2": 1, "train 3": 1, "align a": 2}, said
    assert set().union(*cards.values()) == set(pool)
