"""`gpuwrap docker compose up` and its like, and the same behind a shim."""

import json
from typing import NoReturn

from gpuwrap import console, this_job
from gpuwrap.cli import api_call, settings, shim
from gpuwrap.compose.grant import ProjectGrant
from gpuwrap.compose.line import Line
from gpuwrap.compose.plan import Plan
from gpuwrap.compose.project import Project, Unreadable
from gpuwrap.console import Console
from gpuwrap.docker_api import server
from gpuwrap.docker_api.agent import Agent, Call, Context
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus import probe
from gpuwrap.launch.project import Slot
from gpuwrap.launch.task import Task
from gpuwrap.runtimes import Command
from gpuwrap.runtimes.docker.api import ApiCreate
from gpuwrap.runtimes.docker.body import Json
from gpuwrap.runtimes.docker.daemon import PATIENT_SECONDS, Daemon
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.runtimes.docker.settings import find_socket, socket_of
from gpuwrap.runtimes.errors import Remote
from gpuwrap.settings.values import Settings
from gpuwrap.shims import call
from gpuwrap.system import programs


def run_with_options(command: Command, given: list[Option]) -> NoReturn:
    """As for a pipeline, gpuwrap's options are defaults for the services that ask for GPUs."""
    environment = command.environment
    stored = shim.options_to_store(given, environment)
    if settings.gather(given, environment).dry_run:
        environment = environment | {"GPUWRAP_DRY_RUN": "1"}
    variables = {name: value for name, value in environment.items() if name not in stored}
    _serve(command, stored, variables, Task({}))


def run(
    command: Command, stored: dict[str, str], variables: dict[str, str], task: Task
) -> NoReturn:
    """Behind a shim."""
    try:
        _serve(command, stored, variables, task)
    except Remote:  # It has another machine's cards.
        command.execute(command.words, {})


def _serve(
    command: Command, stored: dict[str, str], variables: dict[str, str], task: Task
) -> NoReturn:
    chosen = settings.gather([], variables, shim=call.options(stored, variables))
    variables.pop("GPUWRAP_DRY_RUN", None)
    if (line := Line(command)).is_on("help"):
        command.execute(command.words, {})
    programs.require(command.words[0], command.environment)
    daemon = _daemon(command)
    context = Context(daemon.socket, stored, variables, only_creates=line.only_creates)
    is_dry = chosen.dry_run or line.is_on("dry-run")

    # The containers of a job under `gpuwrap exec` use that job's cards, and wait for nothing.
    if "borrows" not in stored and (project := _project(line, daemon, chosen)):
        own = call.explain_pool(chosen._replace(dry_run=is_dry), stored)
        grant = ProjectGrant(line, project, own, task, lambda body: _settle(body, daemon, context))
        slots = grant.slots()
        if is_dry:
            for text in _changes(grant.plan, slots):
                (console.report if chosen.dry_run else console.say)(text)
        else:
            _lease_running(grant.plan, context)
        context = context._replace(slots=slots)
    if chosen.dry_run:
        raise SystemExit(0)
    this_job.current.about_to_start()
    command.execute(*((command.words, {}) if is_dry else line.through(server.start(context))))


def _daemon(command: Command) -> Daemon:
    client = command.client()
    client.options = [each for each in client.options if each.name in ("config", "context", "host")]
    is_plugin = "compose" in command.name.split()
    daemon = Daemon(
        socket_of(client) if is_plugin else find_socket(client.options, client.environment),
        PATIENT_SECONDS,
    )
    daemon.check()
    return daemon


def _project(line: Line, daemon: Daemon, chosen: Settings) -> Project | None:
    """None if Compose cannot show it. Most likely Compose will then fail, and say why."""
    try:
        return Project(line, daemon)
    except Unreadable as trouble:
        if chosen.dry_run:
            raise
        Console(chosen.verbosity).note(
            f"cannot read the project, so each container will wait for its own GPUs: {trouble}"
        )
    return None


def _settle(body: Json, daemon: Daemon, context: Context) -> tuple[ApiCreate, Settings] | None:
    job = ApiCreate(body, "", daemon, context.variables)
    if not isinstance(chosen := api_call.settle(job, Task({}), context), Settings):
        return None
    return job, chosen


def _lease_running(plan: Plan, context: Context) -> None:
    """Give a lease to each container that has been started without gpuwrap."""
    for container in plan.kept:
        if not plan.lease_of(container):
            agent = Agent()
            reply = agent.ask(Call(context, "start", container.id, None))
            agent.dismiss()
            if not reply or reply.body:
                cause = json.loads(reply.body)["message"].splitlines() if reply else []
                fault = f"{console.quoted(container.name)} runs without a lease, and cannot get one"
                raise Refusal(fault, details=tuple(cause))


def _changes(plan: Plan, slots: dict[Replica, Slot]) -> list[str]:
    names = {device.uuid: device.label for device in probe.discover().devices}
    rows = [(each.replica, "keep", each.cards) for each in plan.kept]
    rows += [(each.replica, "free", each.cards) for each in plan.leaving]
    kept = {each.replica for each in plan.kept}
    rows += [(replica, "get", slot.cards) for replica, slot in slots.items() if replica not in kept]
    return [
        console.printable(f"{replica} would {verb} GPU {','.join(names.get(c, c) for c in cards)}")
        for replica, verb, cards in sorted(rows, key=lambda row: row[0])
    ] or ["no container would have a GPU"]
