"""A launch: settle the request, find the pool, wait for a lease, leave a keeper, and exec."""

from typing import Generic, NoReturn

from gpuwrap import this_job
from gpuwrap.acquire.allocation import Allocation
from gpuwrap.acquire.cancel import Cancellation
from gpuwrap.console import Console
from gpuwrap.gpus import vendors
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch import create, join, project
from gpuwrap.launch.job_request import JobRequest
from gpuwrap.launch.project import Slot
from gpuwrap.launch.task import Task
from gpuwrap.ledger import keeper
from gpuwrap.ledger.lifecycle import OwnedLease, give_up
from gpuwrap.placement.matching import EmptyPool, Impossible
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.launch import Invocation, Launch, Rewritten
from gpuwrap.settings.values import Settings
from gpuwrap.system import programs


class Run(Generic[Rewritten]):
    def __init__(
        self,
        job: Launch[Rewritten],
        settings: Settings,
        task: Task | None = None,
        slot: Slot | None = None,
    ) -> None:
        """`slot` has the cards that the job's Compose project has set aside for it, if any."""
        self.lease, self._slot = "", slot
        wants_cards = not settings.request or settings.request.size != 0
        self._entered = join.find(job, settings) if job.joins and wants_cards else None
        settings = self._entered.limit(settings) if self._entered else settings
        self._job, self._settings, self._task = job, settings, task or Task({})
        self._console = Console(settings.verbosity, self._task.relay, live=task is None)
        self._wanted = JobRequest(job, settings, self._task, self._console)
        self._request = self._wanted.request

    def run(self: "Run[Invocation]", command: Command) -> NoReturn:
        programs.require(command.words[0], command.environment)
        invocation = self.invocation()
        this_job.current.about_to_start()
        command.execute(invocation.words, invocation.variables)

    def invocation(self) -> Rewritten:
        """The rewritten command. Except in a dry run, this process holds its cards on return."""
        grant = GrantedCards((), vendors=vendors.possible())
        if self._request.size != 0:
            try:
                grant = self._grant()
            except Impossible as refusal:
                self._do_without_cards(refusal)
        return self._rewrite(self._entered.renumber(grant) if self._entered else grant)

    def _grant(self) -> GrantedCards:
        job, task = self._job, self._task
        if job.only_creates:
            return create.grant(job, self._wanted.allocation(), self._settings, self._slot)
        if self._entered and join.takes_all(self._entered, job, self._request, self._settings):
            return self._entered.grant
        if self._settings.dry_run:
            allocation = self._wanted.allocation()
            return allocation.grant(allocation.preview().cards)

        # cwltool, whose tasks have names, reads its own *.cid files while they run.
        cidfile = "" if task.name and job.cidfile.endswith(".cid") else job.cidfile
        with Cancellation(
            job.name, task.parents, task.cancel_file, cidfile=cidfile, caller=task.caller
        ) as cancel:
            allocation = self._wanted.allocation(cancel)
            job.check()
            tracker = job.tracker()
            if not (self._slot and (owned := self._take(self._slot, allocation))):
                allocation, owned = self._wanted.wait_for_lease(allocation, cancel)
            keeper.start(allocation.ledger, owned, tracker)
            cancel.check()
        self.lease = owned.lease.caller.id
        return allocation.grant(owned.lease.cards, self.lease)

    def _take(self, slot: Slot, allocation: Allocation) -> OwnedLease | None:
        """A slot that does not meet the request is given up, or the job could wait for it."""
        owned = project.take(allocation.ledger, slot, allocation.caller, self._job.container())
        if owned and not allocation.view.need.as_part().is_met_by(slot.cards):
            give_up(allocation.ledger, owned)
            return None
        return owned

    def _do_without_cards(self, refusal: Impossible) -> None:
        """Raise the refusal, unless the job may run without a GPU."""
        can_use_cpu = self._task.can_use_cpu and isinstance(refusal, EmptyPool)
        if not (self._settings.optional or can_use_cpu):
            refusal.suggest("To run without a GPU where there is none for it, add --optional.")
            raise refusal
        self._console.note(f"running without a GPU, because {refusal.fault}")
        while not self._task.after_wait():  # Wait until the engine gives back the task's RAM.
            pass

    def _rewrite(self, grant: GrantedCards) -> Rewritten:
        job = self._job
        if not grant.cards and not self._settings.dry_run:
            job.check_extras()
        for warning in job.warnings(grant, self._settings.cdi):
            self._console.note(warning)
        return job.rewrite(grant, self._settings.patterns, self._settings.cdi)
