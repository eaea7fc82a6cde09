"""Hold the cards of a project's containers, and become a Compose that talks to a private socket."""

import json
import os
from typing import NoReturn

from gpuwrap import console
from gpuwrap.acquire import core, earmark
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import without_cards
from gpuwrap.compose.line import Line
from gpuwrap.compose.plan import Plan
from gpuwrap.compose.project import Project
from gpuwrap.compose.wants import ProjectWants
from gpuwrap.docker_api import http, server
from gpuwrap.docker_api.handler import SocketConfig
from gpuwrap.errors import Refusal
from gpuwrap.gpus import probe
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.launch import cardless
from gpuwrap.launch.cancelling import cancellation_for
from gpuwrap.launch.context import Context
from gpuwrap.launch.slots import Slot
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.settings.values import Settings


def load() -> None:
    """Import the libraries that the wait and the socket's server would each import later."""
    server.load()


def run(
    line: Line, project: Project | None, daemon: Daemon, settings: Settings, context: Context
) -> NoReturn:
    """Without a `project`, each container waits for its own cards when it is created."""
    command = line.command
    for_services = Context(
        sources=context.sources.for_services(as_defaults=context.is_prefix),
        job=context.job,
        borrows=context.borrows,
        pool_copies=context.pool_copies,
        pipeline=context.pipeline,
    )
    is_dry = settings.dry_run or line.is_on("dry-run")
    socket = SocketConfig(
        daemon.socket, for_services, is_compose=True, only_creates=line.only_creates
    )
    plan = None
    if project:
        wants = ProjectWants(line, project, daemon, for_services)
        socket = socket._replace(slots=_slots(wants, line, settings, context, is_dry=is_dry))
        plan = wants.plan
    if is_dry or line.only_creates or not plan:
        cardless.hold(context.job, settings, command.words)
    if is_dry:
        for text in _changes(plan, socket) if plan else ():
            (console.report if settings.dry_run else console.say)(text)
        if settings.dry_run:
            raise SystemExit(0)
        command.execute(command.words, {})
    address = server.start(socket)
    if plan and not line.only_creates:
        _lease_running(plan, address)
    command.execute(*line.through(address))


def _slots(
    wants: ProjectWants, line: Line, settings: Settings, context: Context, *, is_dry: bool
) -> dict[Replica, Slot]:
    """Choose the cards of each container that needs some, and hold them if it is to be started."""
    program = os.path.basename(line.command.words[0])
    caller = new_caller(program, job_id=context.job.id, name=settings.name, task=wants.project.name)
    grants: list[GrantedCards]
    with cancellation_for(context, wants.project.name) as cancellation:
        output = context.console(settings)
        waiting = Waiting(
            caller, settings._replace(dry_run=is_dry), output, cancellation, context.job
        )
        if not (is_dry or line.only_creates):
            # The slots are withdrawn as the containers start, so none can be the job's own lease.
            own = [without_cards(settings)] if context.job.needs_own_lease(settings) else []
            held = core.acquire(lambda: [*own, *wants.read(waiting)], waiting)
            core.keep(held, waiting)
            grants = [each.grant for each in held if each.grant]
        elif not (wanted := wants.read(waiting)):
            grants = []
        elif line.only_creates:
            grants = earmark.choose(wanted, wants.earmarked(), waiting)
        else:
            grants = core.preview(wanted, waiting)
    slots = dict(zip(wants.replicas, map(Slot, grants), strict=False))
    for replica, slot in slots.items():
        for warning in wants.warnings(replica, slot.grant):
            output.note_once(warning, about=replica.service)
    return slots


def _lease_running(plan: Plan, address: str) -> None:
    """Have each container that was started without gpuwrap take over its slot, by a `start`."""
    for container in plan.unleased:
        request = http.Request(b"POST", f"/containers/{container.id}/start".encode(), [])
        reply = http.ask(address.removeprefix("unix://"), request)
        if reply.status >= 400:
            fault = f"{console.quoted(container.name)} runs without a lease, and cannot get one"
            raise Refusal(fault, details=tuple(json.loads(reply.body)["message"].splitlines()))


def _changes(plan: Plan, socket: SocketConfig) -> list[str]:
    """What a dry run prints."""
    labels = {device.uuid: device.label for device in probe.discover().devices}
    staying = {each.replica: each.cards for each in (*plan.kept, *plan.unleased)}
    rows = [(replica, "keep", cards) for replica, cards in staying.items()]
    rows += [(each.replica, "free", each.cards) for each in plan.leaving]
    rows += [(own, "get", slot.cards) for own, slot in socket.slots.items() if own not in staying]
    lines = [
        f"{replica} would {verb} GPU {','.join(labels.get(card, card) for card in cards)}"
        for replica, verb, cards in sorted(rows, key=lambda row: row[0])
    ]
    return list(map(console.printable, lines)) or ["no container would have a GPU"]
