"""The files in a run's folder through which an engine's hook talks to gpuwrap.

A copy of this file runs in the engine's Python, so it imports nothing from gpuwrap.
install.groovy asks for the table in the same way.
"""

import os
import time

TABLE_DUE = "table.due"
"""This exists while the pipeline's helper has yet to print the table."""
TABLE_ASKED = "table.asked"
"""An engine gives it this name to ask for the table. The helper removes it when it is done."""
_TABLE_SECONDS = 15
_PACKED = "packed"
"""A line for each task that `--memory auto` has given less than a card. Its shim adds that."""


def ask_for_table(folder: str) -> None:
    """Return once the helper has printed the table, or has taken too long."""
    asked = os.path.join(folder, TABLE_ASKED)
    try:
        os.rename(os.path.join(folder, TABLE_DUE), asked)
    except OSError:
        return
    deadline = time.monotonic() + _TABLE_SECONDS
    while os.path.exists(asked) and time.monotonic() < deadline:
        time.sleep(0.02)


def was_packed(folder: str, task: str) -> bool:
    """Whether `--memory auto` has packed a task of this name in this run."""
    try:
        with open(os.path.join(folder, _PACKED), "rb") as file:
            return os.fsencode(task) + b"\n" in file
    except OSError:
        return False
