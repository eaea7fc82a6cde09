"""What a project's containers want. This is read again while the project waits."""

from collections.abc import Iterable
from typing import NamedTuple

from gpuwrap.acquire import core
from gpuwrap.acquire.waiting import Waiting
from gpuwrap.acquire.want import Want
from gpuwrap.compose.line import Line
from gpuwrap.compose.plan import Plan
from gpuwrap.compose.project import Existing, Project
from gpuwrap.console import quoted
from gpuwrap.docker_api import reading
from gpuwrap.errors import Refusal
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch import masking, start
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Serve
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible, NeverTogether
from gpuwrap.runtimes.docker.api import ApiCreate
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.settings.request import WHOLE, Part, Share, show_share

_STOPPED_HINT = (
    "a stopped container can only have the GPUs that it was made for; for any free ones,"
    " use `up --force-recreate`"
)


class _Service(NamedTuple):
    """A service that asks for cards."""

    launch: ApiCreate
    want: Want
    part: Part
    """The cards that could serve it."""


class ProjectWants:
    """The attributes describe the answer of the latest `read`."""

    plan: Plan

    def __init__(self, line: Line, project: Project, daemon: Daemon, context: Context) -> None:
        self._line, self._daemon, self._context = line, daemon, context
        self._services: dict[tuple[str, bool], _Service | None] = {}
        self._has_read = False
        self.project = project
        self.replicas: list[Replica] = []
        """The container of each want."""

    def read(self, waiting: Waiting) -> list[Want]:
        """One want for each container that will need cards which it does not hold."""
        if self._has_read:
            self.project, self._services = Project(self._line, self._daemon), {}
        self._has_read = True
        leases = read_snapshot(waiting.state, queue=False).leases
        plan = Plan(self._line, self.project, leases, lambda own: self._part(own, waiting))
        wants = {own: self._new(own, old_cards) for own, old_cards in plan.new.items()}
        if wants or not self._line.only_creates:
            existing = [*plan.stopped, *plan.unleased]
            wants |= {each.replica: self._existing(each, waiting) for each in existing}
        self.plan, self.replicas = plan, list(wants)
        hint = "the project's own running containers hold some" if plan.kept else ""
        leaving = tuple(lease.id for lease in map(plan.lease_of, plan.leaving) if lease)
        for own, want in wants.items():
            wants[own] = want._replace(
                replaces=leaving,
                project=own.project_on(self._daemon.socket),
                name="",
                task=own.task,
                stop_names=tuple(self.project.stop_name(each) for each in ("", own.service)),
                about=own.service,
                hint=_STOPPED_HINT if plan.stopped else hint,
            )
        if wants:
            self._check_they_fit(wants, waiting)
        return list(wants.values())

    def warnings(self, replica: Replica, grant: GrantedCards) -> Iterable[str]:
        service = self._services.get(_key(replica)) if replica in self.plan.new else None
        return masking.settle(service.launch, grant, service.want.settings)[1] if service else ()

    def earmarked(self) -> list[dict[str, Share]]:
        return next(filter(None, self._services.values())).launch.earmarked()

    def _part(self, replica: Replica, waiting: Waiting) -> Part | None:
        """The cards that could serve a replica. None if it asks for none."""
        if _key(replica) not in self._services:
            try:
                self._services[_key(replica)] = self._read_service(replica, waiting)
            except Refusal as refusal:
                refusal.fault = f"{replica.service}: {refusal.fault}"
                raise
        service = self._services[_key(replica)]
        return service.part if service else None

    def _read_service(self, replica: Replica, waiting: Waiting) -> _Service | None:
        environment = self._context.sources.environment
        launch = ApiCreate(self.project.body(replica), "", self._daemon, environment)
        decision = reading.decide(launch, self._context)
        if not isinstance(decision, Serve) or decision.want.request.size == 0:
            return None
        try:
            need = core.estimate([decision.want], waiting).need
        except Impossible:
            if decision.want.settings.optional:
                return None
            raise
        return _Service(launch, decision.want, need.as_part())

    def _new(self, replica: Replica, old_cards: tuple[str, ...]) -> Want:
        """A container that is made anew stays on its old cards, unless it wishes for others."""
        service = self._services[_key(replica)]
        assert service
        request = service.want.request
        if request.preferred:
            return service.want
        return service.want._replace(request=request._replace(preferred=old_cards))

    def _existing(self, container: Existing, waiting: Waiting) -> Want:
        settings = self._context.sources.settings()
        want = start.want_for(
            container.name, container.cards, settings, is_running=container.is_running
        )
        try:
            core.estimate([want], waiting)
        except Impossible as refusal:
            refusal.suggest("For other GPUs, make it anew with `up --force-recreate`.")
            raise
        return want

    def _check_they_fit(self, wants: dict[Replica, Want], waiting: Waiting) -> None:
        """Refuse shares that add up to more than the pool, with the project's running ones."""
        try:
            core.estimate(list(wants.values()), waiting)
        except NeverTogether as refusal:
            parts = {
                own: core.estimate([want._replace(project="")], waiting).need.as_part()
                for own, want in wants.items()
            }
            rows = [f"  {replica}  {_describe(part)}" for replica, part in parts.items()]
            rows += [f"  {each.replica}  running" for each in self.plan.kept]
            raise Refusal(
                f"the project {quoted(self.project.name)} can never fit all at once on"
                f" {gpus(refusal.cards)}",
                "Lower their GPUWRAP_GPUS or GPUWRAP_MEMORY, or start fewer of them.",
                tuple(rows),
            ) from None


def _key(replica: Replica) -> tuple[str, bool]:
    """A service's replicas all ask for the same. Only the container of a `run` may differ."""
    return replica.service, replica.number > 0


def _describe(part: Part) -> str:
    share = min(part.shares.values())
    amount = gpus(part.least) if share == WHOLE else f"{show_share(share)} of {gpus(part.least)}"
    return amount + (", and no other will do" if len(part.shares) == part.least else "")
