"""A call behind a shim that may need cards. It gets them only if it asks for a GPU."""

from gpuwrap import console
from gpuwrap.cli import settings, wrap
from gpuwrap.cli.shimmed import TASK
from gpuwrap.engines.cwltool import steps
from gpuwrap.errors import Cancelled, OutOfTime, Refusal
from gpuwrap.launch import join
from gpuwrap.launch.task import Task
from gpuwrap.placement.matching import Impossible
from gpuwrap.runtimes import Action, Command, wishes
from gpuwrap.runtimes.launch import Launch, Rewritten
from gpuwrap.settings.request import Request
from gpuwrap.settings.values import Settings
from gpuwrap.shims import borrowing, call

_MODEL = "GPUWRAP_MODEL"


def run(command: Command, task: Task, stored: dict[str, str]) -> None:
    """`stored` are the values that were written into the shim script."""
    variables = call.context(stored, command.environment)
    if "borrows" in stored and borrowing.leaves_alone(command, variables):
        command.execute(command.words, {})
    call.join_pipeline(task, stored, variables)
    try:
        _launch(command, task, stored, variables)
    except Refusal as refusal:
        if _MODEL in task.settings and isinstance(refusal, Impossible) and refusal.wrong_model:
            refusal.suggest("To run it on whatever model there is, add --ignore-type.")
        if task.is_orphan and isinstance(refusal, OutOfTime):
            refusal.suggest("Its shell has ended, so it will not run. Have the shell `wait`.")
        task.relay(*refusal.lines)
        raise


def _launch(
    command: Command, task: Task, stored: dict[str, str], variables: dict[str, str]
) -> None:
    if command.action == Action.COMPOSE:
        from gpuwrap.cli import compose

        compose.run(command, stored, variables, task)
    job = wrap.read(command)
    if not isinstance(chosen := settle(job, task, stored, variables), Settings):
        command.execute(chosen.words, chosen.variables)
    wrap.carry_out(command, job, chosen, task)


def settle(
    job: Launch[Rewritten] | None, task: Task, stored: dict[str, str], variables: dict[str, str]
) -> Settings | Rewritten:
    """The call's settings or, for a launch that needs no card, the line that runs at once."""
    inner = dict(job.variables) if job else {}  # gpuwrap's options can be among the container's.
    if TASK in inner and _MODEL in inner:  # An engine has put its request there.
        task.settings[_MODEL] = inner.pop(_MODEL)
    task.name = inner.pop(TASK, task.name)

    implicit, hides_cards = None, False
    has_request = task.settings or any(name.startswith("GPUWRAP_") for name in inner)
    is_up_to_flags = job and not (job.on_host or has_request)
    if job and is_up_to_flags and not (job.joins and join.lease_of(job, variables)):
        implicit = None if job.spec.has_gpu_flag or job.only_help else job.implicit_request()
        job.spec = implicit.spec if implicit else job.spec
        if not (job.spec.has_gpu_flag or implicit):
            return job.unchanged()
        if job.spec.only_driver and not job.only_help:
            job.check_extras()
            return job.masked()
        hides_cards = wishes.hides_every_card(job.spec)
    if job:
        own = {name: text for name, text in job.spec.lists.items() if not _is_pool(text, stored)}
        job.spec = steps.as_meant(job)._replace(lists=own)

    shim = call.options(stored, variables)
    asked = task.settings | ({"GPUWRAP_TIME": task.time} if task.time else {})
    chosen = settings.gather([], variables, inner, shim=shim, task=asked)
    if "borrows" in stored:
        if job:
            job.spec = wishes.within_grant(job.spec, variables)
        chosen = borrowing.apply(job, chosen)
    if hides_cards:  # Drop its GPU flags too, or a script in it could reset the list and compute.
        chosen = chosen._replace(request=Request("the container's empty list of GPUs", 0))
    elif implicit:
        task.can_use_cpu = True
        console.Console(chosen.verbosity).note(
            f"this launch counts as asking for a GPU, since {implicit.cause};"
            " for none, give it --env GPUWRAP_GPUS=0"
        )
    if task.is_orphan:  # It may start at once, as it would without gpuwrap, but not later.
        chosen = chosen._replace(timeout=0, timeout_status=Cancelled.status)
    return call.explain_pool(chosen, stored)


def _is_pool(text: str, stored: dict[str, str]) -> bool:
    """Whether a list of cards only copies the shim's pool, and so is no wish for all of them.

    `pipeline` rewrites the caller's list as UUIDs, and a copy may be from before or after that.
    """
    return text == stored.get("pool") or f"={console.quoted(text)}" in stored.get("source", "")
