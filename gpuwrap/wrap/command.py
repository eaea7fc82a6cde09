"""Do what a command's action calls for, and become that command.

Most containers behind a shim need no card. So each branch imports its own part of gpuwrap.
"""

import os
from typing import NoReturn

from gpuwrap import console, runtimes
from gpuwrap.errors import Refusal
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Pass, decide
from gpuwrap.runtimes import Action, Command
from gpuwrap.runtimes.launch import Invocation, Launch
from gpuwrap.settings.options import CONDITIONS, REQUESTING


def run(command: Command, context: Context, launch: Launch[Invocation] | None = None) -> NoReturn:
    """`launch` is the command's, if the caller has read it already."""
    if command.on_host and (inner := _unwrap_exec(command, context)):
        command, launch = inner
        context = context._replace(wants_cards=True)
    if command.action in (Action.LAUNCH, Action.ENTER):
        _launch(command, launch or command.runtime.launch(command), context)
    if command.action is Action.UNSUPPORTED:
        raise Refusal(
            f"`{command.name}` is not supported: gpuwrap could not hold GPUs for what it starts",
            "Launch each container with `run`, or leave the prefix off if this needs no GPU.",
        )
    if command.action is Action.COMPOSE:
        from gpuwrap.compose import up

        up.run(command, context)
    if command.action is Action.START:
        from gpuwrap.launch import start

        if not context.sources.settings().dry_run:
            command.require()
        program = os.path.basename(command.words[0])
        start.prepare(program, lambda: command.runtime.targets(command), context)
    unchanged = Invocation(command.words, {})
    if command.action is Action.PASS:
        _pass_on(command, unchanged, context)
    if context.sources.is_dry_run:
        show(unchanged)
    if command.action is Action.STOP:
        from gpuwrap.wrap import stop

        stop.run(command, context.sources.environment)
    if command.action is Action.COMPOSE_STOP:
        from gpuwrap.compose import down

        down.cancel_waiting(command, context)
    command.execute(command.words, {})


def _launch(command: Command, launch: Launch[Invocation], context: Context) -> NoReturn:
    decision = decide(launch, context)
    if decision is Pass.UNCHANGED:
        _pass_on(command, launch.unchanged(), context)
    if decision is Pass.MASKED:
        launch.check_extras()
        _pass_on(command, launch.masked(), context)
    from gpuwrap.launch import rewriting

    if rewriting.needs_no_lease(launch, decision, context):
        command.require()
        invocation = rewriting.for_cpu(launch, decision, context)
        command.execute(invocation.words, invocation.variables)
    from gpuwrap.launch import run

    if launch.on_host:
        from gpuwrap.wrap import host

        context = host.check_user_switch(command, decision, context)
    if decision.want.settings.dry_run:
        show(run.prepare(launch, decision, context).rewritten)
    if context.job.is_detached and launch.needs_terminal and launch.is_attached:
        raise Refusal("a detached job has no terminal", "Leave the container's -t out.")
    command.require()
    if launch.on_host:
        invocation = host.prepare(command, launch, decision, context)
    else:
        invocation = run.prepare(launch, decision, context).rewritten
    command.execute(invocation.words, invocation.variables)


def _pass_on(command: Command, invocation: Invocation, context: Context) -> NoReturn:
    # Typed options are checked, and a dry run is honoured, even where they have no other effect.
    if context.is_prefix and context.sources.explicit and context.sources.settings().dry_run:
        show(invocation)
    if context.job.is_detached or (context.is_prefix and context.sources.is_typed(*CONDITIONS)):
        from gpuwrap.launch import cardless

        cardless.hold(context.job, context.sources.settings(), command.words)
    command.execute(invocation.words, invocation.variables)


def show(invocation: Invocation) -> NoReturn:
    """Print the command of a dry run, and exit."""
    from gpuwrap.runtimes.shell import shell_line

    console.report(shell_line(invocation))
    raise SystemExit(0)


def _unwrap_exec(
    command: Command, context: Context
) -> tuple[Command, Launch[Invocation] | None] | None:
    """The runtime's line in `gpuwrap exec docker ...`, if its work could leave the grant.

    It is then served as `gpuwrap docker ...`: no shim stands in front of what `exec` itself runs.
    """
    words, environment = command.words, command.environment
    is_runtime = command.name in runtimes.main_names() or runtimes.is_served(words[0], environment)
    if not is_runtime or (context.task.folder and not context.task.options):
        return None
    inner, launch = runtimes.read(words, environment), None
    if inner.action in (Action.LAUNCH, Action.ENTER):
        launch = inner.runtime.launch(inner)
        can_leave = _can_leave_grant(launch, context)
    else:
        can_leave = inner.action in (Action.START, Action.COMPOSE)
    if inner.action is Action.START and context.sources.is_typed(*REQUESTING):
        raise Refusal(
            f"the request would be ignored by `{inner.name}`",
            "A container keeps the GPUs that it was made for. For others, run a new one.",
        )
    return (inner, launch) if can_leave else None


def _can_leave_grant(launch: Launch[Invocation], context: Context) -> bool:
    environment = context.sources.environment
    if launch.inherits_variables:  # It inherits the mask, unless its line sets another.
        return any(text != environment.get(name) for name, text in launch.spec.lists.items())
    if launch.joins:
        from gpuwrap.launch import enter

        return enter.find_if_any(launch, environment) is not None
    as_behind_a_shim = Context(context.sources, context.job)
    return decide(launch, as_behind_a_shim) is not Pass.UNCHANGED
