"""The wait for a lease, as a state machine. Each state is a method that returns the next state.

try          -> done          it is our turn, and the driver has confirmed the cards
             -> confirm       it is our turn, but the driver has yet to confirm the cards
             -> judge_leases  something is in the way
             -> last_check    something is in the way, and the deadline has passed
confirm      -> try
judge_leases -> try if a doubtful lease proves to have ended, else ask_driver
ask_driver   -> try if there was reason to ask, else sleep
sleep        -> try, on a wake-up or a timer (see `queue.wakeup`)
last_check   -> try if there was reason to ask the driver, else give_up
give_up      -> try if an obstacle may be just about to go, else it raises `OutOfTime`
any state    -> outlast_fault -> try, if the driver or the state folder fails
"""

import time
from collections.abc import Callable
from contextlib import suppress

from gpuwrap import runtimes, this_job
from gpuwrap.acquire import wakeup
from gpuwrap.acquire.attempt import Attempt
from gpuwrap.acquire.blockers import Blockers
from gpuwrap.acquire.cancel import QueueAgain
from gpuwrap.acquire.progress import WaitMessage
from gpuwrap.console import Console
from gpuwrap.errors import OutOfTime, Refusal, Unavailable, as_refusal
from gpuwrap.gpus import probe
from gpuwrap.ledger import fifo, recovery
from gpuwrap.ledger.lifecycle import OwnedLease
from gpuwrap.settings import intervals
from gpuwrap.settings.values import Settings
from gpuwrap.system import signals
from gpuwrap.system.ending import KILLED, Ending
from gpuwrap.system.watch import wait_for_events

_SHORT_PAUSE = 0.05
_FIRST_FAULT_PAUSE, _LONGEST_FAULT_PAUSE = 0.25, 5

Step = Callable[[], "Step | OwnedLease"]


class Wait:
    _blockers: Blockers
    """What the latest try found in the way."""

    def __init__(
        self, attempt: Attempt, deadline: float, console: Console, settings: Settings, hint: str
    ) -> None:
        environment, self._timeout_status = settings.environment, settings.timeout_status
        self._attempt, self._entry, self._view = attempt, attempt.entry, attempt.view
        self._ledger, self._cancellation = attempt.ledger, attempt.cancellation
        self._deadline, self._console, self._environment = deadline, console, environment
        self._message = WaitMessage(console, environment, hint)
        self._may_wait = time.monotonic() < deadline
        self._woke_on_timer = False
        self._fault_pause = _FIRST_FAULT_PAUSE
        self._leftovers_since = self._giving_up_since = 0.0
        self._has_asked_runtimes = False

    def run(self) -> OwnedLease:
        """Return a lease, or raise if there is none by the deadline on the monotonic clock."""
        try:
            with signals.before_dying(lambda number: self._leave(Ending(KILLED, 128 + number))):
                return self._run_states()
        except Refusal as refusal:
            if isinstance(refusal, OutOfTime):
                refusal.status = self._timeout_status
            self._leave(Ending.of_refusal(refusal))
            raise
        finally:
            self._entry.remove()
            self._message.clear()

    def _run_states(self) -> OwnedLease:
        state: Step | OwnedLease = self._try
        try:
            while not isinstance(state, OwnedLease):
                try:
                    state = state()
                except (Unavailable, OSError) as error:
                    state = self._outlast_fault(error)
        except QueueAgain:  # Unless it has been cancelled, which a new entry would not know.
            with self._ledger.locked(self._deadline, self._console.note):
                self._entry.refresh()
                self._entry.remove()
            raise
        return state

    def _try(self) -> Step | OwnedLease:
        in_time = time.monotonic() < self._deadline
        join = in_time or self._entry.fifo is not None
        outcome = self._attempt.run(self._deadline, self._console, join=join)
        if isinstance(outcome, OwnedLease):
            return outcome
        self._blockers = outcome
        if in_time:
            self._cancellation.announce()
            this_job.current.queued()
            probe.load()  # Import now: by our turn, an upgrade may have replaced gpuwrap's files.
            runtimes.load_trackers()
        if self._attempt.offered:
            return self._confirm
        return self._judge_leases if in_time else self._last_check

    def _confirm(self) -> Step:
        self._view.check(self._view.unchecked(self._attempt.offered))
        return self._try

    def _judge_leases(self) -> Step:
        # Leave a lease to its keeper, unless we woke on the timer and the keeper may be stuck.
        judged = [e for e in self._blockers.statuses if self._woke_on_timer or not e.has_keeper]
        remaining = recovery.investigate(self._ledger, judged, self._environment)
        return self._try if len(remaining) < len(judged) else self._ask_driver

    def _ask_driver(self) -> Step:
        return self._try if self._refresh_view() else self._sleep

    def _sleep(self) -> Step:
        blockers = self._blockers
        recheck = intervals.RECHECK * (1 + len(blockers.ahead))
        pause = recheck if blockers.ahead else self._leftovers_pause() or recheck
        seconds = min(pause, self._message.show(blockers), self._deadline - time.monotonic())
        assert self._entry.fifo is not None
        self._woke_on_timer = not wakeup.sleep(
            self._ledger.folder, blockers, self._entry.fifo, self._cancellation, seconds
        )
        self._view.note_wait()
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
        self._view.note_wait()
        return self._try

    def _outlast_fault(self, error: Unavailable | OSError) -> Step:
        """A new launch is refused at once. A waiter keeps its place, and tries again."""
        fault = as_refusal(error)
        if not (self._may_wait and self._entry.was_ever_saved and isinstance(fault, Unavailable)):
            raise error
        if (left := self._deadline - time.monotonic()) <= 0:
            raise self._out_of_time(fault.fault, fault.remedy)
        self._message.fault(fault)
        self._view.note_wait()
        if self._entry.fifo is not None:
            fifo.receive(self._entry.fifo)  # Left unread, it would make us seem stopped.
        wait_for_events(self._cancellation.descriptors, min(self._fault_pause, left))
        self._fault_pause = min(self._fault_pause * 1.5, _LONGEST_FAULT_PAUSE)
        self._woke_on_timer = False
        with suppress(Unavailable):
            self._cancellation.check()
        return self._try

    # Helpers of the states.

    def _leave(self, ending: Ending) -> None:
        if self._entry.fifo is not None:
            why = self._blockers.describe(queue=False) if hasattr(self, "_blockers") else ""
            self._entry.leave(ending, why)
            this_job.current.gave_up(ending)

    def _refresh_view(self) -> bool:
        """Ask the driver if cards have changed or strangers left. Returns whether it was asked."""
        view, blockers = self._view, self._blockers
        if view.is_fresh:  # Once after each pause is enough.
            return False
        # The lease that we run inside may have ended, or have been unreadable when we last looked.
        enclosing = self._environment.get("GPUWRAP_LEASE")
        is_blocked_by_it = any(each.lease.mark == enclosing for each in blockers.statuses)
        has_lost_it = blockers.me.caller.id in blockers.snapshot.orphans
        if is_blocked_by_it or has_lost_it or view.is_due(is_first=not blockers.ahead):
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
        return OutOfTime(f"could not get {self._view.need.describe()} in time: {why}", remedy)
