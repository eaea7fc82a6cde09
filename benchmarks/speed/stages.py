"""gpuwrap, noting when it reaches each stage of a hand-off. It prints the times before `exec`."""

import os
import sys
import time

from gpuwrap import cli
from gpuwrap.acquire import wakeup
from gpuwrap.acquire.entry import QueueEntry
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.wait import Wait
from gpuwrap.gpus import probe
from gpuwrap.ledger import keeper
from gpuwrap.ledger.transaction import Transaction

# What has just been done when each function returns.
STAGES = {
    (wakeup, "sleep"): "the job exits, and the kernel wakes the waiter",
    (QueueEntry, "save"): "lock, read the ledger, and choose a card",
    (probe, "ask"): "ask the driver about that card, in a child",
    (NodeView, "check"): "match the cards again",
    (Transaction, "sweep"): "lock, and read the ledger again",
    (Transaction, "add"): "place, and write the lease",
    (Wait, "run"): "leave the queue, and unlock",
    (keeper, "start"): "fork the keeper",
}
REWRITE, EXEC = "rewrite the command", "exec: drop Python's memory, and load the job"
reached = {}


def note(owner, name, stage):
    def noted(*arguments, **options):
        result = real(*arguments, **options)
        reached[stage] = time.monotonic_ns()
        return result

    real = getattr(owner, name)
    setattr(owner, name, noted)


def execve(*arguments, real=os.execve):
    moments = [*(reached.get(stage, 0) for stage in STAGES.values()), time.monotonic_ns()]
    os.write(1, b"".join(b"stage %d\n" % moment for moment in moments))
    real(*arguments)


if __name__ == "__main__":
    for (owner, name), stage in STAGES.items():
        note(owner, name, stage)
    os.execve = execve
    sys.exit(cli.main())
