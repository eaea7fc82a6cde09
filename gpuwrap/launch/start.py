"""`start` and `restart`: give each container a lease on the cards that it was made for.

The stopped ones are waited for together, so that two such commands cannot deadlock. A container
that still has a lease passes its cards to the new one, which this process holds through a restart.
"""

from collections.abc import Callable
from contextlib import suppress

from gpuwrap.acquire import core
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import OldLease, Takeover, Want, for_fixed_cards
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.launch import borrowing, cardless, slots
from gpuwrap.launch.cancelling import cancellation_for
from gpuwrap.launch.context import Context
from gpuwrap.launch.slots import Slot
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.records import Lease
from gpuwrap.runtimes.container import Phase, Target, Targets
from gpuwrap.settings.request import WHOLE, Share, total
from gpuwrap.settings.values import Settings

_HINT = (
    "a stopped container is tied to the GPUs that it was made for; for any free ones,"
    " remove it and run it again (`commit` keeps its files)"
)


def prepare(
    program: str, find_targets: Callable[[], Targets], context: Context, slot: Slot | None = None
) -> bool:
    """Return when this process may start the containers, with whether that took any lease.

    A detached job returns in a child.
    `slot` has the cards that a Compose project has set aside, if there is just one container.
    """
    settings = context.sources.settings()
    start = _Start(find_targets, context, settings, slot)
    if not (targets := start.targets()):
        return cardless.hold(context.job, settings, [program])
    task = context.task.name
    name = task or settings.name
    caller = new_caller(
        program, job_id=context.job.id, name=name, task=task, pipeline=context.pipeline
    )
    with cancellation_for(context, targets[0].container.name) as cancellation:
        waiting = Waiting(caller, settings, start.console, cancellation, context.job)
        if settings.dry_run:
            if queueing := [want for want in start.wants(waiting) if not want.takeover]:
                core.preview(queueing, waiting)
            return False
        held = core.acquire(lambda: start.wants(waiting), waiting)
        for each in held[1:]:  # A `stop` now waits for the container to start, and then stops it.
            names = Cancellation(aliases=each.want.stop_names)
            names.listen(waiting.ledger, each.lease.id, waiting.deadline, waiting.console)
        core.keep(held, waiting)
    for target in start.last_targets:
        if target.policy:
            target.tracker.set_policy(target.container.id, target.policy)
    return True


def want_for(name: str, cards: dict[str, Share], settings: Settings, *, is_running: bool) -> Want:
    """What an existing container needs, if it has no lease."""
    if is_running:  # Its own processes are no strangers to wait for.
        settings = settings._replace(tolerance=None)
    return for_fixed_cards(cards, f"the container {quoted(name)}", settings)


class _Start:
    def __init__(
        self,
        find_targets: Callable[[], Targets],
        context: Context,
        settings: Settings,
        slot: Slot | None,
    ) -> None:
        self._find_targets, self._context = find_targets, context
        self._settings, self._slot = settings, slot
        self.console = context.console(settings)
        self.last_targets: list[Target] = []

    def targets(self) -> list[Target]:
        """Ask the runtime which of gpuwrap's containers would be started now."""
        self.last_targets, foreign = self._find_targets()
        for name in foreign:
            if self._context.borrows:
                raise Refusal(
                    f"{quoted(name)} was made without gpuwrap, and could use GPUs that this job"
                    " does not hold",
                    "Remove it, and make it again inside the job.",
                )
            self.console.note_once(
                f"{quoted(name)} was made without gpuwrap, so it holds no lease on its GPUs;"
                " to take turns in it, use gpuwrap -n COUNT docker exec"
            )
        return self.last_targets

    def wants(self, waiting: Waiting) -> list[Want]:
        # Look before asking the runtime: a caller that had ended by then has started nothing since.
        ended_callers = {lease.id for lease in self._leases() if not lease.caller.life().alive}
        targets, leases = self.targets(), self._leases()
        wants: dict[str, Want] = {}
        unleased = []
        for target in targets:
            want = self._want(target)
            if lease := _lease_of(target, leases, ended_callers):
                is_done = lease.caller.process.in_view and lease.id in ended_callers
                takeover = Takeover(lease.id, OldLease.ENDS if is_done else OldLease.STAYS)
                # One lease follows all the containers that have its mark.
                wants.setdefault(lease.id, want._replace(takeover=takeover))
                continue
            if self._slot:
                want = slots.use(self._slot, want, waiting, fits=self._slot.cards == target.cards)
            wants[target.container.id] = want
            unleased.append(target)
        projects = {target.project for target in unleased}
        is_one_job = self._context.borrows or (len(projects) == 1 and all(projects))
        if not is_one_job:
            _check_they_fit(unleased)
        return list(wants.values())

    def _want(self, target: Target) -> Want:
        container, is_running = target.container, target.phase is Phase.ACTIVE
        want = want_for(container.name, target.cards, self._settings, is_running=is_running)
        if self._context.borrows:
            want = borrowing.inside_grant(want)
        return want._replace(
            container=container,
            tracker=target.tracker,
            name=container.name,
            project=target.project,
            stop_names=(container.name, container.id, container.id[:12]),
            hint=_HINT,
        )

    def _leases(self) -> list[Lease]:
        with suppress(Refusal):  # `acquire` reports a faulty ledger, and outlasts it in the queue.
            return read_snapshot(folder.locate(self._settings.environment), queue=False).leases
        return []


def _lease_of(target: Target, leases: list[Lease], ended_callers: set[str]) -> Lease | None:
    """The lease that holds a container's cards for it, and is not merely about to end."""
    container, is_up = target.container, target.phase in (Phase.ACTIVE, Phase.STRANDED)
    for lease in reversed(leases):
        # A packed container was made for whole cards.
        cards = dict.fromkeys(lease.cards, WHOLE) if lease.is_packed else lease.cards
        if lease.container and lease.mark == container.mark and cards == target.cards:
            is_starting = lease.id not in ended_callers and lease.container.id == container.id
            if is_up or is_starting:
                return lease
    return None


def _check_they_fit(targets: list[Target]) -> None:
    for card, share in total(target.cards for target in targets).items():
        if share > WHOLE:
            names = " and ".join(quoted(t.container.name) for t in targets if card in t.cards)
            raise Refusal(
                f"{names} cannot run together, since they were made for the same GPU, {card}",
                "Start them one at a time: each then waits for the last to stop.",
            )
