"""Wait for all the cards that a project's plan needs, as one request."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from gpuwrap import this_job
from gpuwrap.acquire.allocation import Allocation, new_caller
from gpuwrap.acquire.cancel import Cancellation, QueueAgain
from gpuwrap.compose.line import Line
from gpuwrap.compose.plan import Plan
from gpuwrap.compose.project import Existing, Project
from gpuwrap.console import QUIET, Console, quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus.pool import PoolChoice
from gpuwrap.launch import create
from gpuwrap.launch.job_request import JobRequest
from gpuwrap.launch.project import Slot
from gpuwrap.launch.task import Task
from gpuwrap.ledger import folder, keeper
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.ledger.lifecycle import give_up
from gpuwrap.ledger.records import Lease
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible
from gpuwrap.runtimes.docker.api import ApiCreate
from gpuwrap.runtimes.docker.body import Json
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.settings.request import WHOLE, Part, Request, Share, show_share
from gpuwrap.settings.values import Settings

_SHARING = (
    "Services can share a GPU. Give each its part, under `environment`: GPUWRAP_GPUS: 0.5, or\n"
    "GPUWRAP_MEMORY: 10G. Or start fewer of them."
)


class _Service(NamedTuple):
    """A service that asks for cards."""

    job: ApiCreate
    allocation: Allocation
    console: Console


class _CancelIfOutdated(Cancellation):
    """If another command starts or stops some of the project, the plan must be made anew."""

    def __init__(self, task: Task, is_outdated: Callable[[], bool]) -> None:
        super().__init__("", task.parents, task.cancel_file)
        self._is_outdated = is_outdated

    def check(self) -> None:
        super().check()
        if self._is_outdated():
            raise QueueAgain


class ProjectGrant:
    plan: Plan

    def __init__(
        self,
        line: Line,
        project: Project,
        settings: Settings,
        task: Task,
        settle: Callable[[Json], tuple[ApiCreate, Settings] | None],
    ) -> None:
        """`settle` reads a container's request. It gives None for one that needs no card."""
        self._line, self._project, self._task, self._settle = line, project, task, settle
        # What a card must be is in each part's own list of cards.
        self._settings = settings._replace(memory=0, models=(), capability=None, cuda=None)
        self._deadline = time.monotonic() + settings.timeout
        self._console = Console(settings.verbosity, task.relay, live=not task.notices)
        self._services: dict[tuple[str, bool], _Service | None] = {}

    def slots(self) -> dict[Replica, Slot]:
        """The cards of each container that needs some. Unless it only creates, they are held."""
        while True:
            with suppress(QueueAgain):
                found = self._plan_and_wait()
                break
        for replica in self.plan.new:
            service = self._service(replica)
            assert service
            grant = service.allocation.grant(found[replica].cards)
            for warning in service.job.warnings(grant, self._settings.cdi):
                service.console.note(warning)
        return found

    def _plan_and_wait(self) -> dict[Replica, Slot]:
        leases = self._leases()
        plan = self.plan = Plan(self._line, self._project, leases, self._request_of)
        parts = plan.new | {each.replica: self._tied(each) for each in plan.stopped}
        if not (plan.new if self._line.only_creates else parts):
            return {}
        # The containers that run already are in the way for good.
        wanted = {card for part in parts.values() for card in part.shares}
        kept = {e.replica: {c: e.cards[c] for c in e.cards if c in wanted} for e in plan.kept}
        whole = parts | {key: Part(len(own), len(own), own) for key, own in kept.items() if own}
        trial = self._allocation(whole)
        if self._line.only_creates:
            earmarked = next(filter(None, self._services.values())).job.earmarked()
            return _slots(whole, create.choose(trial, earmarked, self._settings).parts)

        before = self._own(leases)
        cancellation = _CancelIfOutdated(self._task, lambda: self._own(self._leases()) != before)
        allocation = self._allocation(parts, cancellation)
        if plan.stopped:
            allocation.hint = (
                "a stopped container can only have the GPUs that it was made for; for any free"
                " ones, use `up --force-recreate`"
            )
        elif before:
            allocation.hint = "the project's own running containers hold some"
        if self._settings.dry_run:
            return _slots(parts, allocation.preview().parts)
        owned = allocation.take()
        # A container that was removed or made while it was stopped changes no lease.
        again = Plan(self._line, self._project, self._leases(), self._request_of)
        if (again.new, again.stopped) != (plan.new, plan.stopped):
            give_up(allocation.ledger, owned)
            raise QueueAgain
        keeper.start(allocation.ledger, owned, None)
        return _slots(parts, owned.parts, owned.lease.caller.id)

    def _allocation(
        self, parts: dict[Replica, Part], cancellation: Cancellation | None = None
    ) -> Allocation:
        origin = f"the project {quoted(self._project.name)}"
        cards = ",".join({card: None for part in parts.values() for card in part.shares})
        leaving = filter(None, map(self.plan.lease_of, self.plan.leaving))
        settings = self._settings._replace(
            pool=PoolChoice(cards, origin, (f"what {origin} can use", "")),
            replaces=tuple(lease.caller.id for lease in leaving),
            timeout=max(self._deadline - time.monotonic(), 0),
        )
        program, key = os.path.basename(self._line.command.words[0]), this_job.current.id
        caller = new_caller(program, self._project.name, key=key, name=settings.name)
        asked = Request(origin, parts=tuple(parts.values()))
        allocation = Allocation(asked, settings, caller, self._console, cancellation)
        try:
            _ = allocation.view
        except Impossible as refusal:
            details = tuple(f"  {replica}  {_describe(part)}" for replica, part in parts.items())
            raise Refusal(refusal.fault, refusal.remedy or _SHARING, details) from None
        return allocation

    def _request_of(self, replica: Replica) -> Part | None:
        service = self._service(replica)
        return service and service.allocation.view.need.as_part()

    def _service(self, replica: Replica) -> _Service | None:
        if (key := (replica.service, replica.number > 0)) not in self._services:
            try:
                self._services[key] = self._read(replica)
            except Refusal as refusal:
                refusal.fault = f"{replica.service}: {refusal.fault}"
                raise
        return self._services[key]

    def _read(self, replica: Replica) -> _Service | None:
        if not (found := self._settle(self._project.body(replica))):
            return None
        job, settings = found
        console = Console(settings.verbosity, about=replica.service)
        if (wanted := JobRequest(job, settings, Task({}), console)).request.size == 0:
            return None
        try:
            return _Service(job, wanted.allocation(), console)
        except Impossible:
            if settings.optional:
                return None
            raise

    def _tied(self, container: Existing) -> Part:
        """The cards that a stopped container was made for, if they are still in the pool."""
        cards, origin = container.cards, f"the container {quoted(container.name)}"
        asked = Request(origin, named=tuple(cards), shares=tuple(cards.items()))
        try:
            return Allocation(
                asked, self._settings, new_caller(""), Console(QUIET)
            ).view.need.as_part()
        except Impossible as refusal:
            refusal.suggest("For other GPUs, make it anew with `up --force-recreate`.")
            raise

    def _leases(self) -> list[Lease]:
        return read_snapshot(folder.locate(self._settings.environment), queue=False).leases

    def _own(self, leases: list[Lease]) -> set[object]:
        own = (each for each in leases if each.caller.task.startswith(f"{self._project.name}/"))
        return {(each.caller.id, each.container and each.container.process) for each in own}


def _slots(
    parts: dict[Replica, Part], cards: tuple[dict[str, Share], ...], lease: str = ""
) -> dict[Replica, Slot]:
    return {replica: Slot(own, lease) for replica, own in zip(parts, cards, strict=True)}


def _describe(part: Part) -> str:
    share = min(part.shares.values())
    amount = gpus(part.least) if share == WHOLE else f"{show_share(share)} of {gpus(part.least)}"
    return amount + (", and no other will do" if len(part.shares) == part.least else "")
