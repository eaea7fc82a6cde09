"""The process that queues for `gpuwrap.lease`. Its request is on stdin, its answer on stdout."""

import io
import pickle
from contextlib import suppress
from typing import NamedTuple

from gpuwrap.acquire import core
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import from_settings
from gpuwrap.console import Console
from gpuwrap.errors import OutOfTime, Refusal, as_refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger.caller import Caller
from gpuwrap.settings.values import Settings
from gpuwrap.system import children

_STDIN, _STDOUT = 0, 1


class Failure(NamedTuple):
    kind: type[Refusal]
    fault: str
    remedy: str
    details: tuple[str, ...]


def main() -> None:
    children.rename("gpuwrap-agent")
    # With a larger buffer, it could swallow the byte by which the program cancels the request.
    with io.BufferedReader(io.FileIO(_STDIN, closefd=False), buffer_size=1) as stdin:
        caller, settings = pickle.load(stdin)
    answer: GrantedCards | Failure
    try:
        answer = _acquire(caller, settings)
    except (Refusal, OSError, MemoryError) as error:
        refusal = as_refusal(error)
        kind = OutOfTime if isinstance(refusal, OutOfTime) else Refusal
        answer = Failure(kind, refusal.fault, refusal.remedy, refusal.details)
    with suppress(BrokenPipeError), open(_STDOUT, "wb", closefd=False) as stdout:
        pickle.dump(answer, stdout)


def _acquire(caller: Caller, settings: Settings) -> GrantedCards:
    """Get a lease that names the program's process, and leave it an ordinary keeper."""
    # The program writes to our stdin if it is interrupted.
    cancellation = Cancellation(parents=[caller.process.pid], caller=_STDIN)
    waiting = Waiting(caller, settings, Console(settings.verbosity, live=False), cancellation)
    (held,) = core.acquire(lambda: [from_settings(settings)], waiting)
    core.keep([held], waiting)
    assert held.grant
    return held.grant
