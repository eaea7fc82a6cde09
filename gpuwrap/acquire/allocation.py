"""One request's way to a lease. Launches, reservations and the Python API all go through here."""

import os
import time
from collections.abc import Callable
from functools import cached_property

from gpuwrap import this_job
from gpuwrap.acquire.attempt import Attempt
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.wait import Wait
from gpuwrap.console import Console
from gpuwrap.gpus.device import labels
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import Ledger, read_snapshot
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.ledger.records import Caller, Waiter
from gpuwrap.placement.need import LeaseSummary
from gpuwrap.placement.planner import Plan
from gpuwrap.runtimes.container import Container
from gpuwrap.settings.request import LONGEST_NAME, Request, Share
from gpuwrap.settings.values import Settings
from gpuwrap.system import descendants
from gpuwrap.system.processes import Process, this_boot


def new_caller(
    program: str, task: str = "", work_folder: str = "", *, key: str = "", name: str = ""
) -> Caller:
    caller = Caller(key or folder.new_id(), os.geteuid(), program, this_boot(), Process.current())
    return caller._replace(task=task[:LONGEST_NAME], folder=work_folder, name=name[:LONGEST_NAME])


class Allocation:
    """Its methods raise `Impossible` if the request can never be met."""

    def __init__(
        self,
        asked: Request,
        settings: Settings,
        caller: Caller,
        console: Console,
        cancellation: Cancellation | None = None,
    ) -> None:
        self._request = asked
        self._settings, self.caller, self._console = settings, caller, console
        self._cancellation = cancellation or Cancellation()
        self._deadline = time.monotonic() + settings.timeout
        self._state = folder.locate(settings.environment)
        self.hint = ""
        """What else to say, if the request has to wait."""

    @cached_property
    def ledger(self) -> Ledger:
        return Ledger(folder.Folder(self._state, create=True))

    @cached_property
    def view(self) -> NodeView:
        """The pool and its cards. The first use asks the driver."""
        view = NodeView(self._request, self._settings, self._state, self._deadline, self._listen)
        pool = view.match.pool
        for warning in pool.warnings:
            self._console.note(warning)
        stand_ins = "" if view.match.node.vendors else " (stand-ins: there is no GPU driver)"
        self._console.detail(f"the pool is {pool.source}: GPU {labels(pool.usable)}{stand_ins}")
        return view

    def take(self, container: Callable[[], Container | None] = lambda: None) -> OwnedLease:
        """Wait for the lease. Before each try, `container` is asked what will run under it."""
        view, caller, warned = self.view, self.caller, self.view.match.pool.warnings
        if not descendants.can_tag():
            caller = caller._replace(by_variable=True)
        attempt = Attempt(self.ledger, caller, view, container, self._cancellation)
        descendants.untag()  # As part of another job, this process could wait for itself.
        owned = Wait(attempt, self._deadline, self._console, self._settings, self.hint).run()
        for warning in view.match.pool.warnings:
            if warning not in warned:
                self._console.note(warning)
        self.ledger.flush(owned.lease)
        this_job.current.granted(labels(view.match.pool.pick(tuple(owned.lease.cards))))
        return owned

    def preview(self) -> LeaseSummary:
        """What the request would get now, or else what it would get on an idle node."""
        view, snapshot = self.view, read_snapshot(self._state)
        me = Waiter(self.caller, view.need, turn=0, since=0)
        snapshot.queue.append(me)
        loads = Blockers(snapshot, me, view.gpu_processes).loads
        if granted := snapshot.plan(loads).grants.get(me.caller.id):
            return granted
        self._console.note(f"this launch would wait for {view.need.describe()}")
        return Plan([], [me.summary], {}).grants[me.caller.id]

    def grant(self, shares: dict[str, Share], lease: str = "") -> GrantedCards:
        """Describe the cards for a runtime, and tell the user of anything unexpected about them."""
        match, note = self.view.match, self._console.note
        cards = match.pool.pick(tuple(shares))
        for card in cards:
            if unreported := match.unreported(card):
                note(f"GPU {card.label} does not report its {' or '.join(unreported)}")
        if any(map(set(cards).isdisjoint, match.preferred)):
            note(
                f"this job gets GPU {labels(cards)}, though it has {match.request.preferred_by};"
                " to choose GPUs, use gpuwrap --pool LIST"
            )
        if len(cards) > 1 and any(card.parent for card in cards):
            note("this job gets several MIG slices, and most programs can use only one")
        sizes = tuple(shares.values())
        grant = GrantedCards(cards, min(sizes), match.node.vendors, lease, sizes)
        if lease:
            self._console.detail(f"lease {lease} holds GPU {labels(cards)} ({grant.uuids})")
        return grant

    def _listen(self) -> None:
        """The driver's first answer can take seconds, during which the task may be cancelled."""
        if self._cancellation.names:
            self._cancellation.listen(self.ledger, self.caller.id, self._deadline, self._console)
