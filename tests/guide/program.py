"""Stands for the reader's train.py and its like.

It goes by its last argument, or else by its file's name. It writes that name and its cards to
NAME.cards, and runs until `rig.jobs.Jobs.finish` gives it an exit status.
"""

import os
import sys
import time
from pathlib import Path

name = sys.argv[-1].removesuffix(".py")
print("began", name, flush=True)
cards = os.environ["GPUWRAP_GRANTED"].split(",")
Path(f"{name}.cards").write_text(" ".join([name, *cards]))
gate = Path(f"go-{name}")
while not gate.exists():
    time.sleep(0.05)
sys.exit(int(gate.read_text()))
