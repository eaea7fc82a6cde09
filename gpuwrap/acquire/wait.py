"""The wait for a lease, as a state machine. Each state is a method that returns the next state.

try          -> done          it is our turn, and the driver has confirmed the cards
             -> try           a lease that we were to take over has ended
             -> judge_better  this is the first try, and it matters which cards we get
             -> confirm       it is our turn, but the driver has yet to confirm the cards
             -> await_jobs    the jobs of its --after have yet to end
             -> judge_leases  something is in the way
             -> last_check    something is in the way, and the deadline has passed
judge_better -> try
confirm      -> try
await_jobs   -> try, once they have ended, or to keep its record alive
judge_leases -> try if a doubtful lease proves to have ended, else ask_driver
ask_driver   -> try if there was reason to ask, else sleep
sleep        -> try, on a wake-up or a timer (see `wakeup`)
last_check   -> try if there was reason to ask the driver, else give_up
give_up      -> try if an obstacle may be just about to go, else it raises `OutOfTime`
any state    -> outlast_fault -> try, if the driver or the state folder fails
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuwrap import runtimes
from gpuwrap.acquire import wakeup
from gpuwrap.acquire.attempt import Attempt, Outdated
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.progress import WaitMessage
from gpuwrap.acquire.resolution import project_leases
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.errors import DependencyFailed, OutOfTime, Refusal, Unavailable, as_refusal
from gpuwrap.gpus import probe
from gpuwrap.ledger import fifo, recovery
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.settings import intervals
from gpuwrap.system import signals
from gpuwrap.system.ending import KILLED, Ending
from gpuwrap.system.watch import wait_for_events

if TYPE_CHECKING:
    from gpuwrap.acquire.after import After

_SHORT_PAUSE = 0.05
_FIRST_FAULT_PAUSE, _LONGEST_FAULT_PAUSE = 0.25, 5

# Wants that are older than this are asked for again before a try.
_FRESH_SECONDS = 0.25

Step = Callable[[], "Step | list[OwnedLease]"]


class Wait:
    def __init__(self, wants: Callable[[], list[Want]], attempt: Attempt, waiting: Waiting) -> None:
        self._wants, self._attempt, self._waiting = wants, attempt, waiting
        self._cancellation, self._deadline = waiting.cancellation, waiting.deadline
        self._environment = waiting.settings.environment
        self._message = WaitMessage(waiting.console, self._environment, "")
        self._may_wait = time.monotonic() < waiting.deadline
        self._last_blockers: Blockers | None = None
        self._after: After | None = None
        self._unwatched_pause = _SHORT_PAUSE
        self._wants_fresh_until = -math.inf
        self._woke_on_timer = False
        self._fault_pause = _FIRST_FAULT_PAUSE
        self._leftovers_since = self._giving_up_since = 0.0
        self._has_asked_runtimes = self._has_judged_better = self._has_judged_own = False

    def run(self) -> list[OwnedLease]:
        """Return a lease for each want, or raise if there are none by the deadline."""
        try:
            with signals.before_dying(lambda number: self._leave(Ending(KILLED, 128 + number))):
                return self._run_states()
        except Refusal as refusal:
            if isinstance(refusal, OutOfTime):
                refusal.status = self._waiting.settings.timeout_status
            cause = refusal.fault if isinstance(refusal, DependencyFailed) else ""
            self._leave(Ending.of_refusal(refusal), cause)
            raise
        finally:
            if self._attempt.entry:
                self._attempt.entry.remove()
            self._message.clear()

    def _run_states(self) -> list[OwnedLease]:
        settings = self._waiting.settings
        if settings.after or settings.after_any:
            from gpuwrap.acquire.after import After

            self._after = After(self._waiting)
            self._attempt.after = () if self._after.is_ready else self._after.jobs
        state: Step | list[OwnedLease] = self._try
        while not isinstance(state, list):
            try:
                state = state()
            except (Unavailable, OSError) as error:
                state = self._outlast_fault(error)
        return state

    def _try(self) -> Step | list[OwnedLease]:
        no_answer = self._update_wants()
        if not self._attempt.wants and self._fifo is None:
            return []
        if self._attempt.view and self._view.need.better_cards and not self._has_judged_better:
            return self._judge_better
        if not no_answer and time.monotonic() > self._wants_fresh_until:
            return self._try  # The driver was slow to answer about them.
        in_time = time.monotonic() < self._deadline
        try:
            join = in_time or self._fifo is not None
            outcome = self._attempt.run(join=join, may_grant=not no_answer)
        except Outdated:
            if no_answer:
                raise no_answer from None
            self._wants_fresh_until = -math.inf
            return self._try
        if isinstance(outcome, list):
            return outcome
        self._last_blockers = outcome
        if in_time:
            self._cancellation.announce()
            self._waiting.job.queued()
            probe.load()  # Import now: by our turn, an upgrade may have replaced gpuwrap's files.
            runtimes.load_trackers()
        if self._attempt.after:
            return self._await_jobs
        if self._attempt.offered:
            return self._confirm
        return self._judge_leases if in_time else self._last_check

    def _await_jobs(self) -> Step:
        assert self._after
        self._after.update()
        if self._after.is_ready:
            self._attempt.become_ready()
            self._message.start_again()
            return self._try
        if self._fifo is None or (left := self._deadline - time.monotonic()) <= 0:
            raise self._out_of_time(self._blockers.describe())
        self._message.show(self._blockers)
        ends, is_watched = self._after.open_ends()
        # A job that has just ended leaves its record for a moment. One with no keeper, for longer.
        pause = _SHORT_PAUSE if is_watched else min(self._unwatched_pause * 2, intervals.RECHECK)
        self._unwatched_pause = pause
        try:
            seconds = min(intervals.NEIGHBOUR_CHECK if is_watched else pause, left)
            wakeup.sleep_on(
                self._ledger.folder,
                self._blockers.me,
                self._fifo,
                self._cancellation,
                ends,
                seconds,
            )
        finally:
            for end in ends:
                os.close(end)
        self._note_pause()
        return self._try

    def _judge_better(self) -> Step:
        """Judge the leases on the cards that we would rather have: a keeper may be late."""
        self._has_judged_better = True
        recovery.settle(self._ledger, self._view.need.better_cards, self._environment)
        return self._try

    def _confirm(self) -> Step:
        self._view.check(self._view.unchecked(self._attempt.offered))
        return self._try

    def _judge_leases(self) -> Step:
        # Leave a lease to its keeper, unless we woke on the timer and the keeper may be stuck.
        # But our own run may have just ended its container, and must not be told to share with it.
        blockers = self._blockers
        judged = [
            each
            for each in blockers.statuses
            if self._woke_on_timer
            or not each.has_keeper
            or (blockers.is_own(each.lease) and not self._has_judged_own)
        ]
        self._has_judged_own = True
        remaining = recovery.investigate(self._ledger, judged, self._environment)
        return self._try if len(remaining) < len(judged) else self._ask_driver

    def _ask_driver(self) -> Step:
        return self._try if self._refresh_view() else self._sleep

    def _sleep(self) -> Step:
        blockers = self._blockers
        recheck = intervals.RECHECK * (1 + len(blockers.ahead))
        pause = recheck if blockers.ahead else self._leftovers_pause() or recheck
        seconds = min(pause, self._message.show(blockers), self._deadline - time.monotonic())
        assert self._fifo is not None
        self._woke_on_timer = not wakeup.sleep(
            self._ledger.folder, blockers, self._fifo, self._cancellation, seconds
        )
        self._note_pause()
        return self._try

    def _last_check(self) -> Step:
        """Never give up because of a stranger that the driver has not just confirmed."""
        blockers = self._blockers
        if blockers.waits_for_strangers and (cards := self._view.unchecked(blockers.busy)):
            self._view.check(cards[:1])
            return self._try
        return self._try if self._refresh_view() else self._give_up

    def _give_up(self) -> Step:
        """Allow a moment for a record to be restored, a lease to end, or memory to be freed."""
        blockers, snapshot = self._blockers, self._blockers.snapshot
        self._giving_up_since = self._giving_up_since or time.monotonic()
        if lasting := snapshot.lasting_damage:
            raise lasting
        if snapshot.damage:
            if time.monotonic() - self._giving_up_since > 2 * intervals.RESTORE:
                raise OutOfTime(snapshot.damage[0].fault, snapshot.damage[0].remedy)
            time.sleep(_SHORT_PAUSE)
        elif not self._has_asked_runtimes and recovery.last_look(
            self._ledger, blockers.statuses, self._environment
        ):
            self._has_asked_runtimes = True
        elif pause := self._leftovers_pause():
            time.sleep(pause)
        else:
            raise self._out_of_time(blockers.describe())
        self._note_pause()
        return self._try

    def _outlast_fault(self, error: Unavailable | OSError) -> Step:
        """A new launch is refused at once. A waiter keeps its place, and tries again."""
        fault = as_refusal(error)
        has_queued = self._attempt.entry and self._attempt.entry.was_ever_saved
        if not (self._may_wait and has_queued and isinstance(fault, Unavailable)):
            raise error
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._out_of_time(fault.fault, fault.remedy)
        self._message.fault(fault)
        self._note_pause()
        if self._fifo is not None:
            fifo.receive(self._fifo)  # Left unread, it would make us seem stopped.
        wait_for_events(self._cancellation.descriptors, min(self._fault_pause, left))
        self._fault_pause = min(self._fault_pause * 1.5, _LONGEST_FAULT_PAUSE)
        self._woke_on_timer = False
        with suppress(Unavailable):
            self._cancellation.check()
        return self._try

    # Helpers of the states.

    @property
    def _ledger(self) -> Ledger:
        return self._waiting.ledger

    @property
    def _view(self) -> NodeView:
        assert self._attempt.view
        return self._attempt.view

    @property
    def _blockers(self) -> Blockers:
        """What the latest try found in the way."""
        assert self._last_blockers
        return self._last_blockers

    @property
    def _fifo(self) -> int | None:
        """The descriptor on which wake-ups arrive. None while we are not in the queue."""
        return self._attempt.entry.fifo if self._attempt.entry else None

    def _update_wants(self) -> Unreachable | None:
        """Ask for the wants again, unless they are fresh.

        If their runtime gives no answer, a waiter keeps the old ones, and its turn. The error is
        returned, since no card may be granted on those.
        """
        if time.monotonic() < self._wants_fresh_until:
            return None
        try:
            wants = self._wants()
        except Unreachable as error:
            if self._fifo is None:
                raise
            return error
        self._wants_fresh_until = time.monotonic() + _FRESH_SECONDS
        if self._attempt.set_wants(wants):
            self._message.clear()
            hint = next((want.hint for want in wants if want.hint), "")
            self._message = WaitMessage(self._waiting.console, self._environment, hint)
        return None

    def _note_pause(self) -> None:
        """Distrust what was known before a pause."""
        self._wants_fresh_until = -math.inf
        if self._attempt.view:
            self._attempt.view.note_wait()

    def _leave(self, ending: Ending, cause: str = "") -> None:
        if self._attempt.entry and self._fifo is not None:
            why = self._last_blockers.describe(queue=False) if self._last_blockers else ""
            self._attempt.entry.leave(ending, cause or why)
            self._waiting.job.gave_up(ending)

    def _refresh_view(self) -> bool:
        """Ask the driver if cards have changed or strangers left. Returns whether it was asked."""
        view, blockers = self._attempt.view, self._blockers
        if not view or view.is_fresh:  # Once after each pause is enough.
            return False
        # The lease that we run inside may have ended, or have been unreadable when we last looked.
        enclosing = {want.enclosing for want in self._attempt.wants}
        is_blocked_by_it = any(each.lease.mark in enclosing for each in blockers.statuses)
        has_lost_it = blockers.me.id in blockers.snapshot.orphans
        queueing = [part.want for part in view.resolution.parts]
        own = project_leases(queueing, blockers.snapshot).keys()
        has_changed = is_blocked_by_it or has_lost_it or own != view.resolution.project_leases
        if has_changed or view.is_due(is_first=not blockers.ahead):
            view.check([])
        elif blockers.waits_for_strangers:
            unseen = [each.card for each in blockers.strangers if not each.name]
            view.check(unseen if self._leftovers_pause() else view.unchecked(blockers.busy)[:1])
        return view.is_fresh

    def _leftovers_pause(self) -> float:
        """While memory in our way may be left over from an ended job, when to look again. Else 0.

        The pause grows, since each question keeps the driver from its other callers.
        """
        if all(stranger.name for stranger in self._blockers.strangers):
            self._leftovers_since = 0
            return 0
        self._leftovers_since = self._leftovers_since or time.monotonic()
        elapsed = time.monotonic() - self._leftovers_since
        return _SHORT_PAUSE + elapsed / 2 if elapsed < intervals.LEFTOVER_MEMORY else 0

    def _out_of_time(self, why: str, remedy: str = "") -> OutOfTime:
        wanted = self._attempt.need.describe()
        return OutOfTime(f"could not get {wanted} in time: {why}", remedy)
