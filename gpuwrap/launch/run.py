"""Get a launch its cards, and rewrite it for them."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Generic, NamedTuple

from gpuwrap.acquire import auto, core, earmark
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.acquire.core import Held
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import Want, without_cards
from gpuwrap.errors import OutOfTime, Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch import cardless, enter, lending, monitor, rewriting, slots
from gpuwrap.launch.cancelling import cancellation_for
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Serve
from gpuwrap.launch.slots import Slot
from gpuwrap.ledger import folder, lifecycle
from gpuwrap.ledger.keeper import Beside
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.placement.matching import EmptyPool, Impossible
from gpuwrap.runtimes.container import Made
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.settings.request import WHOLE


class Prepared(NamedTuple, Generic[Rewritten]):
    rewritten: Rewritten
    grant: GrantedCards
    held: Held | None
    """None in a dry run, for `create`, and for a launch with no card of its own."""
    waiting: Waiting | None


def prepare(
    launch: Launch[Rewritten],
    decision: Serve,
    context: Context,
    *,
    slot: Slot | None = None,
    beside: Callable[[GrantedCards], Beside] | None = None,
) -> Prepared[Rewritten]:
    """Wait for the launch's cards and leave a keeper. On return, this process may start the work.

    `slot` has the cards that a Compose project has set aside for it. `beside` gives its keeper
    something to hold. A detached job returns in a child.
    """
    run = _Run(launch, decision, context._replace(task=decision.task), slot, beside)
    try:
        grant = run.get_cards()
    except Refusal as refusal:
        _add_remedies(refusal, decision)
        raise
    settings = decision.want.settings
    if decision.want.request.is_monitor and not launch.on_host:  # The host hides no card anyway.
        rewritten = monitor.rewrite(launch, settings)
    else:
        rewritten, grant = rewriting.for_grant(launch, grant, settings, run.console)
    if not run.held:
        cardless.hold(
            context.job, settings._replace(name=settings.name or launch.title), [launch.program]
        )
    return Prepared(rewritten, grant, run.held, run.waiting)


class _Run:
    def __init__(
        self,
        launch: Launch[Any],
        decision: Serve,
        context: Context,
        slot: Slot | None,
        beside: Callable[[GrantedCards], Beside] | None,
    ) -> None:
        self._launch, self._context, self._slot, self._beside = launch, context, slot, beside
        self._want, self._settings = decision.want, decision.want.settings
        self._lending = lending.Lending(context.task)
        self.console = context.console(self._settings)
        self.held: Held | None = None
        self.waiting: Waiting | None = None
        for note in decision.notes:
            self.console.note(note)

    def get_cards(self) -> GrantedCards:
        if self._want.is_cardless:
            return self._no_cards()
        entered = enter.find(self._launch, self._settings) if self._launch.joins else None
        if entered and enter.shares_all(entered, self._launch, self._want, self.console):
            return entered.grant
        if entered:
            self._want = entered.limit(self._want)
        try:
            grant = self._own_cards()
        except Impossible as refusal:
            self._do_without_cards(refusal)
            return self._no_cards()
        return entered.renumber(grant) if entered else grant

    def _no_cards(self) -> GrantedCards:
        """If the job needs a lease all the same, have that follow its container where it can."""
        launch, no_cards = self._launch, rewriting.no_cards()
        is_plain = not (launch.only_creates or self._want.request.is_monitor)
        if not (is_plain and self._context.job.needs_own_lease(self._settings)):
            return no_cards
        try:
            launch.check()
        except Refusal:  # Its daemon may be another machine's. The lease then follows its client.
            return no_cards
        self._want = self._want._replace(request=without_cards(self._settings).request)
        return self._own_cards()

    def _own_cards(self) -> GrantedCards:
        if self._launch.only_creates:
            return self._choose_for_later(self._new_waiting())
        if self._settings.dry_run:
            return core.preview(self._wants(), self._new_waiting())[0]
        task = self._context.task
        # cwltool, whose tasks have names, reads its own *.cid files while they run.
        is_read_by_engine = task.name and self._launch.cidfile.endswith(".cid")
        cidfile = "" if is_read_by_engine else self._launch.cidfile
        with cancellation_for(self._context, self._launch.name, cidfile) as cancellation:
            waiting = self.waiting = self._new_waiting(cancellation)
            held = self.held = self._acquire(waiting)
            grant = held.grant or self._known_grant(held)
            if held.lease.is_packed:
                self._lending.note_packed()
            core.keep([held], waiting, self._beside(grant) if self._beside else None)
        return grant

    def _new_waiting(self, cancellation: Cancellation | None = None) -> Waiting:
        context, task = self._context, self._context.task
        caller = new_caller(
            self._launch.program,
            job_id=context.job.id,
            name=task.name or self._settings.name or self._launch.title,
            task=task.name,
            work_folder=task.folder,
            by_variable=context.loses_tag,
            pipeline=context.pipeline,
        )
        words = self._launch.command.words if isinstance(self._launch, LineLaunch) else []
        caller = auto.with_kind(caller, self._settings, self._launch.image, words)
        caller = caller._replace(is_retry=task.is_retry_alone)
        return Waiting(caller, self._settings, self.console, cancellation, context.job)

    def _acquire(self, waiting: Waiting) -> Held:
        """Queue until the task has both its cards, and any memory that its engine has lent."""
        while True:
            (held,) = core.acquire(lambda: self._wants_to_hold(waiting), waiting)
            if self._lending.end():
                return held
            lifecycle.give_up(waiting.ledger, held.owned)
            self.console.note("other tasks have this one's memory; it will queue again after them")
            while self._lending.is_lent():
                waiting.cancellation.check()
                time.sleep(lending.POLL_SECONDS)

    def _wants(self) -> list[Want]:
        return [self._want._replace(replaces=self._replaced_leases())]

    def _wants_to_hold(self, waiting: Waiting) -> list[Want]:
        """Ask the runtime each time: during a wait, a name can pass to another container."""
        launch, (want,) = self._launch, self._wants()
        want = want._replace(
            container=launch.container(),
            tracker=launch.tracker(),
            precheck=self._check_it_can_start,
        )
        if not launch.is_attached and self.console.live and os.isatty(2):
            want = want._replace(hint="to queue and return at once, put --detach after gpuwrap")
        if self._slot:
            want = slots.use(self._slot, want, waiting, fits=self._fits(self._slot, waiting))
        return [want]

    def _check_it_can_start(self, some_card: GrantedCards) -> None:
        self._launch.check()
        self._launch.rewrite(some_card, self._settings.patterns, self._settings.cdi)
        if self._context.task.refusal:
            raise self._context.task.refusal
        self._lending.begin()

    def _replaced_leases(self) -> tuple[str, ...]:
        """The ids of the leases that the launch would end, as `podman run --replace` does.

        Both leases hold the cards until the old container has gone, so a failure frees nothing.
        """
        if not (old := self._launch.replaced()):
            return ()
        return tuple(
            lease.id
            for lease in read_snapshot(
                folder.locate(self._settings.environment), queue=False
            ).leases
            if lease.container
            and (lease.container.place, lease.mark) == (old.place, old.mark)
            and lease.container.id in ("", old.id)
        )

    def _fits(self, slot: Slot, waiting: Waiting) -> bool:
        alone = self._want._replace(project="")  # Its project's leases include this very slot.
        return core.estimate([alone], waiting).need.as_part().is_met_by(slot.cards)

    def _known_grant(self, held: Held) -> GrantedCards:
        """The grant of a launch for which the driver was not asked: its slot's, or none."""
        cards = self._slot.grant if self._slot else rewriting.no_cards()
        return cards._replace(lease=held.lease.id)

    def _choose_for_later(self, waiting: Waiting) -> GrantedCards:
        """`create` must fix the container's cards, since its runtime cannot change them later."""
        launch = self._launch
        if not self._settings.dry_run:
            launch.check()
        if self._slot and self._fits(self._slot, waiting):
            grant = self._slot.grant
        else:
            (grant,) = earmark.choose([self._want], launch.earmarked(), waiting)
        if self._settings.dry_run:
            return grant
        _note_tie(launch, grant, waiting)
        # No lease ever has this id. It marks the container, for the leases that `start` will take.
        return grant._replace(lease=folder.new_id())

    def _do_without_cards(self, refusal: Impossible) -> None:
        """Raise the refusal, unless the job may run without a GPU."""
        can_use_cpu = self._context.task.can_use_cpu and isinstance(refusal, EmptyPool)
        if not (self._settings.optional or can_use_cpu):
            refusal.suggest("To run without a GPU where there is none for it, add --optional.")
            raise refusal
        self.console.note(f"running without a GPU, because {refusal.fault}")
        while not self._lending.end():
            pass


def _note_tie(launch: Launch[Any], grant: GrantedCards, waiting: Waiting) -> None:
    """Have new jobs avoid the cards of a container that is about to be created."""
    container, tracker = launch.container(), launch.tracker()
    if container and tracker:
        cards = {card.uuid: WHOLE for card in grant.cards}
        new = Made(name="", mark="", cards=cards, is_running=False)
        with suppress(Unreachable):
            waiting.ledger.note_ties(container, [*tracker.made(), new])


def _add_remedies(refusal: Refusal, decision: Serve) -> None:
    task = decision.task
    if "GPUWRAP_MODEL" in task.options and isinstance(refusal, Impossible) and refusal.wrong_model:
        refusal.suggest("To run it on whatever model there is, add --ignore-type.")
    if task.is_orphan and isinstance(refusal, OutOfTime):
        refusal.suggest("Its shell has ended, so it will not run. Have the shell `wait`.")
