"""The process behind `gpuwrap.lease`. It reads a request from stdin, and answers on stdout."""

import os
import pickle
from contextlib import suppress

from gpuwrap.acquire.allocation import Allocation
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.cli import settings
from gpuwrap.console import Console
from gpuwrap.errors import Cancelled, OutOfTime, Refusal, Unavailable, as_refusal
from gpuwrap.ledger import keeper, lifecycle, work
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller
from gpuwrap.runtimes.docker.tracker import DockerTracker
from gpuwrap.settings import intervals, options
from gpuwrap.system import children, programs
from gpuwrap.system.ending import Ending
from gpuwrap.system.watch import wait_for_events

_STDIN, _STDOUT = 0, 1


def main() -> None:
    children.rename("gpuwrap-agent")
    with open(_STDIN, "rb", buffering=0, closefd=False) as stdin:
        caller, words = pickle.load(stdin)
    try:
        # The program writes to our stdin when it leaves its `with` block.
        program_exit = Cancellation(parents=[caller.process.pid], caller=_STDIN)
        allocation = _allocation(caller, words, program_exit)
        owned = allocation.take()
    except (Refusal, OSError, MemoryError) as error:
        refusal = as_refusal(error)
        kind = OutOfTime if isinstance(refusal, OutOfTime) else Refusal
        _answer((kind, (refusal.fault, refusal.remedy, refusal.details)))
        return
    try:
        _answer(allocation.grant(owned.lease.cards, caller.id))
        while True:
            program_exit.check()
            wait_for_events(program_exit.descriptors, intervals.RESTORE)
            with suppress(Unavailable):  # The program amends the record when it starts a container.
                owned = _as_recorded(allocation.ledger, owned)
            lifecycle.restore(allocation.ledger, owned.lease)
    except Cancelled:
        _finish(allocation.ledger, _as_recorded(allocation.ledger, owned))


def _allocation(caller: Caller, words: list[str], program_exit: Cancellation) -> Allocation:
    chosen = settings.gather(
        options.GRAMMAR.scan(words, "gpuwrap")[0], programs.original_environment()
    )
    if (asked := chosen.request or chosen.fallback).size == 0:
        raise Refusal(f"{asked.origin} leaves nothing to lease")
    return Allocation(asked, chosen, caller, Console(chosen.verbosity, live=False), program_exit)


def _answer(answer: object) -> None:
    try:
        os.write(_STDOUT, pickle.dumps(answer))
    except BrokenPipeError:
        return
    finally:
        os.dup2(os.open(os.devnull, os.O_WRONLY), _STDOUT)


def _as_recorded(ledger: Ledger, owned: OwnedLease) -> OwnedLease:
    return owned._replace(lease=ledger.find(owned.lease.caller.id) or owned.lease)


def _finish(ledger: Ledger, owned: OwnedLease) -> None:
    """Release the lease, or leave it to a keeper if containers or children may still use it."""
    # If the program has died, how this agent then ends says nothing about the job.
    lease = owned.lease._replace(ending=owned.lease.ending or Ending())
    owned = owned._replace(lease=lease)
    if lease.container or work.of(lease.caller, None).of_descendants(has_keeper=False).survivor:
        keeper.start(
            ledger, owned, DockerTracker(lease.container.place) if lease.container else None
        )
    else:
        lifecycle.release(ledger, lease)
