"""Find containers that gpuwrap gave cards, and that run without a lease."""

import time
from contextlib import suppress
from typing import NamedTuple

from gpuwrap import runtimes
from gpuwrap.ledger import ties
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.runtimes.container import Container
from gpuwrap.runtimes.errors import Unreachable

_ANSWER_SECONDS = 2
# Anyone may have written a place, so it is trusted no more than one in another user's lease.
_NOBODY = -1


class Unleased(NamedTuple):
    runtime: str
    name: str
    cards: tuple[str, ...]

    @property
    def remedy(self) -> str:
        return f"To give it one: gpuwrap {self.runtime} start {self.name}"


def find(ledger: Ledger, environment: dict[str, str]) -> list[Unleased]:
    """Ask each runtime in which gpuwrap has had containers, if this caller would use it anyway."""
    found = []
    for runtime, place in ties.read(ledger.folder):
        where = Container(runtime=runtime, place=place)
        tracker = runtimes.get(runtime).tracker(where, _NOBODY, environment)
        if not tracker:
            continue
        tracker.deadline = time.monotonic() + _ANSWER_SECONDS
        with suppress(Unreachable):
            # A container may start or end while the runtime answers, so read before and after.
            before, containers = ledger.read(queue=False).leases, tracker.made()
            leases = before + ledger.read(queue=False).leases
            ledger.note_ties(where, containers)
            held = {lease.mark for lease in leases}
            running = (each for each in containers if each.is_running and each.mark not in held)
            found += [Unleased(runtime, each.name, tuple(each.cards)) for each in running]
    return found
