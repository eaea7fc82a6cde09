"""A waiter's sleep, and what ends it."""

import os
from contextlib import ExitStack
from enum import Enum, auto

from gpuwrap.ledger import bell
from gpuwrap.ledger.book import bell_name
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.outlook import Outlook
from gpuwrap.system.processes import Process
from gpuwrap.system.watch import Watch, ready

# Each takes two descriptors. The ends of any others reach us through their keepers.
_MOST_WATCHES = 128


class Waking(Enum):
    ROOM = auto()
    """A job on one of its cards has ended, or someone has seen room for it."""
    MOVEMENT = auto()
    """The waiter ahead has left the queue, or there is news for the caller."""
    CLOCK = auto()


def sleep(
    folder: Folder, outlook: Outlook, own_bell: int, news: list[int], seconds: float
) -> Waking:
    """Each waiter watches the one just ahead, and only the first the jobs that hold its cards."""
    with folder.explained(), ExitStack() as undo:
        ahead = []
        for name in _bells_ahead(outlook):
            if (end := bell.reach(folder, name)) is None:
                return Waking.MOVEMENT
            undo.callback(os.close, end)
            ahead.append(end)
        jobs = []
        for process in _jobs(outlook)[:_MOST_WATCHES]:
            if watch := Watch.on(process):
                undo.callback(watch.close)
                jobs += [] if watch.pidfd is None else [watch.pidfd]
            elif not process.life().alive:
                return Waking.ROOM
        woken = ready([own_bell, *jobs, *ahead, *news], seconds)
    if own_bell in woken:
        bell.silence(own_bell)
    if not woken.isdisjoint([own_bell, *jobs]):
        return Waking.ROOM
    return Waking.MOVEMENT if woken else Waking.CLOCK


def _bells_ahead(outlook: Outlook) -> set[str]:
    """Of the nearest waiter ahead for each of our cards."""
    nearest = {card: bell_name(waiter) for waiter in outlook.ahead for card in waiter.need.uuids}
    return {nearest[card] for card in outlook.me.need.uuids if card in nearest}


def _jobs(outlook: Outlook) -> list[Process]:
    watchable = [each for each in outlook.holdings if each.ends_with_its_process]
    return [] if outlook.ahead else [each.lease.caller.process for each in watchable]
