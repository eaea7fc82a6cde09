"""A launch: resolve the pool, wait for a lease, leave a keeper, and become the runtime."""

import math
import os
import time
from typing import NamedTuple, NoReturn

from gpuwrap import keeper, request
from gpuwrap.console import NORMAL, Console, gpus
from gpuwrap.devices import amd
from gpuwrap.devices.model import AMD, NVIDIA, labels
from gpuwrap.devices.pool import PoolChoice
from gpuwrap.ledger import folder
from gpuwrap.ledger.book import Ledger, peek
from gpuwrap.ledger.outlook import Outlook
from gpuwrap.ledger.records import Caller, Waiter
from gpuwrap.ledger.waiting import Ticket
from gpuwrap.placement import queue
from gpuwrap.placement.matching import Impossible
from gpuwrap.request import Capability, Criteria, Request, Share
from gpuwrap.runtimes.grant import Grant
from gpuwrap.runtimes.job import Invocation, Job
from gpuwrap.survey import Survey
from gpuwrap.system import handover
from gpuwrap.system.processes import Process, this_boot
from gpuwrap.units import MIB, Version


class Settings(NamedTuple):
    request: Request | None = None
    memory: int = 0
    models: tuple[str, ...] = ()
    capability: Capability | None = None
    cuda: Version | None = None
    optional: bool = False
    pool: PoolChoice | None = None
    tolerance: int | None = 128 * MIB
    timeout: float = math.inf
    timeout_status: int = 75
    ignore_type: bool = False
    cdi: bool = False
    patterns: tuple[str, ...] = ()
    dry_run: bool = False
    verbosity: int = NORMAL


class Launch:
    def __init__(self, job: Job, settings: Settings) -> None:
        self._job = job
        self._settings = settings
        self._request = settings.request or job.request or request.DEFAULT
        self._environment = job.command.environment
        self._console = Console(settings.verbosity)
        self._deadline = time.monotonic() + settings.timeout
        program = os.path.basename(job.command.words[0])
        self._caller = Caller(
            folder.new_id(), os.geteuid(), program, this_boot(), Process.current()
        )

    def run(self) -> NoReturn:
        handover.require(self._job.command.words[0], self._environment)
        words, variables = self.invocation()
        self._environment.pop("GPUWRAP_SHARE", None)  # An outer call's is not this job's.
        self._job.command.become(words, variables)

    def invocation(self) -> Invocation:
        """The rewritten command. Except in a dry run, its cards are this process's on return."""
        grant = Grant((), vendors=(NVIDIA, AMD) if os.path.exists(amd.KFD) else (NVIDIA,))
        if self._request.size != 0:
            state = folder.locate(self._environment)
            try:
                survey = self._survey(state)
                grant = (self._foresee if self._settings.dry_run else self._take)(survey, state)
            except Impossible as refusal:
                if not self._settings.optional:
                    hint = "To run without a GPU where there is none for it, add --optional."
                    raise Impossible(*refusal.lines, hint) from None
                self._console.note(f"running without a GPU, because {refusal.lines[0]}")
        if warning := self._job.warning(grant):
            self._console.note(warning)
        return self._job.rewrite(grant, self._settings.patterns)

    def _take(self, survey: Survey, state: str) -> Grant:
        job = self._job
        job.check()
        ledger = Ledger(folder.Folder(state, create=True))
        ticket = Ticket(
            ledger, self._caller, survey, job.container, self._environment, self._console
        )
        hold = ticket.wait(self._deadline)
        ledger.flush(hold.lease)
        keeper.start(ledger, hold, job.store())
        grant = self._grant(survey, hold.lease.cards)._replace(lease=self._caller.id)
        self._console.detail(f"lease {grant.lease} holds GPU {labels(grant.cards)} ({grant.uuids})")
        return grant

    def _foresee(self, survey: Survey, state: str) -> Grant:
        """The cards that a launch would get now, or else those it would get on an idle node."""
        page, me = peek(state), Waiter(self._caller, survey.need, turn=0, since=0)
        page.queue.append(me)
        cards = page.plan(Outlook(page, me, survey.occupants).loads).get(me.caller.id)
        if not cards:
            self._console.note(f"this launch would wait for {survey.need.describe()}")
            cards = queue.plan([], [("", survey.need)], {})[""]
        return self._grant(survey, cards)

    def _survey(self, state: str) -> Survey:
        chosen, job = self._settings, self._job
        criteria = Criteria(
            chosen.models, chosen.capability, chosen.cuda, chosen.memory, job.vendor
        )
        survey = Survey(
            self._request, criteria, chosen.pool, chosen.tolerance, state, self._environment
        )
        allowed = survey.match.pool
        for warning in allowed.warnings:
            self._console.note(warning)
        stand_ins = "" if survey.match.node.vendors else " (stand-ins: there is no GPU driver)"
        self._console.detail(
            f"the pool is {allowed.source}: GPU {labels(allowed.usable)}{stand_ins}"
        )
        if job.asks_for_all and self._request is request.DEFAULT and len(allowed.usable) > 1:
            self._console.note(
                f"{job.asks_for_all} gets 1 of the pool's {gpus(len(allowed.usable))};"
                " for more, use gpuwrap -n COUNT or -n all"
            )
        return survey

    def _grant(self, survey: Survey, shares: dict[str, Share]) -> Grant:
        match = survey.match
        cards = match.pool.pick(tuple(shares))
        for card in cards:
            if unchecked := match.unchecked(card):
                self._console.note(f"GPU {card.label} does not report its {' or '.join(unchecked)}")
        if len(cards) > 1 and any(card.parent for card in cards):
            self._console.note(
                "this job gets several MIG slices, and most programs can use only one"
            )
        return Grant(cards, min(shares.values()), match.node.vendors)
