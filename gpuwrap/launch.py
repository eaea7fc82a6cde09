"""A launch: resolve the pool, wait for a lease, leave a keeper, and become the runtime."""

import math
import os
import time
from typing import NamedTuple

from gpuwrap import keeper, placement, request
from gpuwrap.console import NORMAL, Console, gpus
from gpuwrap.devices import pool, probe
from gpuwrap.devices.model import labels
from gpuwrap.devices.pool import Pool, PoolChoice
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder, lock
from gpuwrap.ledger.book import Ledger, peek
from gpuwrap.ledger.records import Caller
from gpuwrap.ledger.waiting import Ticket
from gpuwrap.placement import Need
from gpuwrap.request import Request
from gpuwrap.runtimes.job import Grant, Invocation, Job
from gpuwrap.system import handover
from gpuwrap.system.processes import Process, this_boot


class Settings(NamedTuple):
    request: Request | None = None
    pool: PoolChoice | None = None
    timeout: float = math.inf
    patterns: tuple[str, ...] = ()
    dry_run: bool = False
    verbosity: int = NORMAL


def run(job: Job, settings: Settings) -> Refusal:
    """Become the job. Only a failure returns, as the error to raise."""
    deadline = time.monotonic() + settings.timeout
    console = Console(settings.verbosity)
    environment = job.command.environment
    path = handover.require(job.command.words[0], environment)

    grant = Grant(())
    if _request(job, settings).size != 0:
        job.check()
        state = folder.locate(environment)
        allowed, need = _assess(job, settings, state)
        ledger = Ledger(folder.Folder(state, create=True))
        program = os.path.basename(job.command.words[0])
        caller = Caller(folder.new_id(), os.geteuid(), program, this_boot(), Process.current())

        hold = Ticket(ledger, caller, need, job.container, environment, console).wait(deadline)
        ledger.flush(hold.lease)
        keeper.start(ledger, hold, job.store())
        grant = Grant(allowed.pick(hold.lease.cards), caller.id)
        console.detail(f"lease {caller.id} holds GPU {labels(grant.cards)} ({grant.uuids})")

    words, variables = _rewrite(job, settings, grant)
    return handover.become(path, words, environment | variables)


def preview(job: Job, settings: Settings) -> Invocation:
    """What `run` would become now, or else once its cards were free."""
    if _request(job, settings).size == 0:
        return _rewrite(job, settings, Grant(()))
    state = folder.locate(job.command.environment)
    allowed, need = _assess(job, settings, state)
    page = peek(state)
    held = [(lease.caller.id, lease.cards) for lease in page.leases]
    queue = [(waiter.caller.id, waiter.need) for waiter in page.contenders]
    cards = placement.plan(held, [*queue, ("", need)]).get("")
    if not cards:
        Console(settings.verbosity).note(f"this launch would wait for {gpus(need.size)}")
    return _rewrite(job, settings, Grant(allowed.pick(cards or need.candidates[: need.size])))


def _request(job: Job, settings: Settings) -> Request:
    return settings.request or job.request or request.DEFAULT


def _assess(job: Job, settings: Settings, state: str) -> tuple[Pool, Need]:
    environment = job.command.environment
    node = probe.discover(meanwhile=lock.load)
    allowed = pool.resolve(node, environment, settings.pool)
    within: tuple[str, ...] = ()
    if enclosing := environment.get("GPUWRAP_LEASE"):
        for lease in peek(state).leases:
            if lease.caller.id == enclosing:
                allowed, within = allowed.inside(enclosing, lease.cards), (*lease.within, enclosing)
    wanted = _request(job, settings)
    need = placement.assess(wanted, allowed, node, within)

    console = Console(settings.verbosity)
    for warning in allowed.warnings:
        console.note(warning)
    stand_ins = "" if node.has_driver else " (stand-ins: this machine has no GPU driver)"
    console.detail(f"the pool is {allowed.source}: GPU {labels(allowed.usable)}{stand_ins}")
    if job.asks_for_all and wanted is request.DEFAULT and len(allowed.usable) > 1:
        console.note(
            f"{job.asks_for_all} gets 1 of the pool's {gpus(len(allowed.usable))};"
            " for more, use gpuwrap -n COUNT or -n all"
        )
    return allowed, need


def _rewrite(job: Job, settings: Settings, grant: Grant) -> Invocation:
    if job.warning:
        Console(settings.verbosity).note(job.warning)
    return job.rewrite(grant, settings.patterns)
