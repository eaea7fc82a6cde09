"""`gpuwrap RUNTIME ...`, `gpuwrap exec ...`, and the same behind a shim."""

from gpuwrap import console, runtimes, this_job
from gpuwrap.cli import settings
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.launch.run import Run
from gpuwrap.launch.task import Task
from gpuwrap.runtimes import Action, Command
from gpuwrap.runtimes.launch import Invocation, Launch
from gpuwrap.runtimes.line import LineLaunch
from gpuwrap.runtimes.shell import shell_line
from gpuwrap.settings.values import Settings


def run(given: list[Option], command: Command) -> None:
    if command.on_host and runtimes.is_served(command.words[0], command.environment):
        inner = runtimes.read(command.words, command.environment)
        command = inner if inner.action == Action.COMPOSE else command
    if command.action == Action.COMPOSE:
        from gpuwrap.cli import compose

        compose.run_with_options(command, given)
    job = read(command)
    carry_out(
        command, job, settings.gather(given, command.environment, job.variables if job else {})
    )


def read(command: Command) -> Launch[Invocation] | None:
    """The launch that the command makes, or None if it is no launch."""
    if command.action == Action.UNSUPPORTED:
        raise Refusal(
            f"`{command.name}` is not supported: gpuwrap could not hold GPUs for what it starts",
            "Launch each container with `run`, or leave the prefix off if this needs no GPU.",
        )
    if command.action != Action.LAUNCH:
        return None
    return _container_under_exec(command) or command.runtime.launch(command)


def _container_under_exec(command: Command) -> Launch[Invocation] | None:
    """Treat `gpuwrap exec docker run ...` as a container's launch if it could leave the grant."""
    words, environment = command.words, command.environment
    is_named = command.name in runtimes.main_names()
    if not (command.on_host and (is_named or runtimes.is_served(words[0], environment))):
        return None
    if (inner := runtimes.read(words, environment)).action != Action.LAUNCH:
        return None
    job = inner.runtime.launch(inner)
    if job.inherits_variables:  # It inherits the mask, unless its line sets another.
        escapes = any(text != environment.get(name) for name, text in job.spec.lists.items())
    else:
        escapes = job.spec.has_gpu_flag
    return job if escapes else None


def carry_out(
    command: Command, job: Launch[Invocation] | None, chosen: Settings, task: Task | None = None
) -> None:
    """Replace this process with the command, or print the command in a dry run."""
    job = None if job and job.only_help else job
    if command.action == Action.START:
        from gpuwrap.launch import start

        start.prepare(command, chosen, task or Task({}))
    if chosen.dry_run:
        unchanged = Invocation(command.words, {})
        console.report(shell_line(Run(job, chosen, task).invocation() if job else unchanged))
    elif job:
        assert isinstance(job, LineLaunch)
        if job.on_host:
            _shim_runtimes(job.command, chosen)
        Run(job, chosen, task).run(job.command)
    elif command.action == Action.STOP:
        from gpuwrap.cli import stop

        stop.run(command, chosen.environment)
    else:
        this_job.current.about_to_start()
        command.execute(command.words, {})


def _shim_runtimes(command: Command, chosen: Settings) -> None:
    """Put shims on a host job's PATH, with the options that say how a container is started."""
    from gpuwrap.shims import for_exec

    options = {
        "GPUWRAP_CDI": "1" if chosen.cdi else "",
        "GPUWRAP_PASS_ENV": ",".join(chosen.patterns),
        "GPUWRAP_QUIET": "1" if chosen.verbosity < console.NORMAL else "",
    }
    if state := chosen.environment.get("GPUWRAP_STATE_DIR", "").strip():
        options["GPUWRAP_STATE_DIR"] = state  # The job may clear its variables.
    for_exec.put_on_path(options, command.environment)
