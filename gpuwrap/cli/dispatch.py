"""Read gpuwrap's own options, and run one of its commands or wrap a runtime's."""

import os
from collections.abc import Callable
from importlib import import_module

from gpuwrap import __version__, console, flags, runtimes
from gpuwrap.acquire.job import Job
from gpuwrap.cli import taken
from gpuwrap.cli.commands import SUBCOMMANDS, Call
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.launch.context import Context
from gpuwrap.runtimes import Action, Command, scripts
from gpuwrap.settings import options
from gpuwrap.settings.sources import Sources
from gpuwrap.system import programs
from gpuwrap.wrap import command as wrap


def run(arguments: list[str], environment: dict[str, str]) -> None:
    given, rest = options.GRAMMAR.scan(arguments, "gpuwrap")
    words = flags.operands(rest)
    call = None
    if words and words[0] in SUBCOMMANDS:
        call = Call(SUBCOMMANDS[words[0]], given, words[1:], environment)
        given = call.given
    if flags.values(given, "help"):
        from gpuwrap.cli import usage

        console.report(usage.text(call.subcommand if call else None))
    elif flags.values(given, "version"):
        console.report(f"gpuwrap {__version__}")
    elif not words:
        raise Refusal("no command given", "For example: gpuwrap docker run ... See gpuwrap --help.")
    else:
        if _detaches(given):
            from gpuwrap.launch import detach

            detach.leave_enclosing_job([*programs.own_python(__package__), *arguments], environment)
        if call:
            _run_own_command(call)
        else:
            _wrap(runtimes.read(words, environment, *SUBCOMMANDS), given, words)


def _run_own_command(call: Call) -> None:
    call.check_operands()
    name = call.subcommand.name
    taken.refuse_others(call.given, call.subcommand.takes, name)

    def run_as(job: Job) -> None:
        call.job = job
        import_module(f"gpuwrap.cli.{name}").run(call)

    operands = call.operands
    end_of_options = ["--"] if operands and operands[0].startswith("-") else []
    line = [name, *end_of_options, *operands]
    _run_as_job(run_as, call.given, call.sources, line, lambda: _title(operands))


def _wrap(command: Command, given: list[Option], line: list[str]) -> None:
    taken.refuse_others(given, taken.by_runtime(command), command.name.strip())
    sources = Sources(command.environment, given)

    def run_as(job: Job) -> None:
        wrap.run(command, Context(sources, job, is_prefix=True, wants_cards=job.is_detached))

    def title() -> str:
        is_launch = command.action in (Action.LAUNCH, Action.ENTER)
        own = command.runtime.launch(command).title if is_launch else ""
        return own or os.path.basename(command.words[0])

    _run_as_job(run_as, given, sources, line, title)


def _run_as_job(
    run_as: Callable[[Job], None],
    given: list[Option],
    sources: Sources,
    line: list[str],
    title: Callable[[], str],
) -> None:
    """`line` is what follows gpuwrap's options, and `title` gives the job's name if it has none."""
    if flags.values(given, "log") and not _detaches(given):
        raise Refusal("--log is for a job that has --detach", "Add that, or use the shell's >.")
    if not _detaches(given) or (settings := sources.settings()).dry_run:
        run_as(Job())
        return
    from gpuwrap.launch import detach

    job_id, log = detach.start(run_as, given, line, settings.name or title(), settings)
    console.report(job_id)
    if os.isatty(2):
        console.Console(settings.verbosity).note(f"its output goes to {log}")


def _title(words: list[str]) -> str:
    return scripts.name(words) or os.path.basename(words[0])


def _detaches(given: list[Option]) -> bool:
    return options.is_true(flags.last(given, "detach") or "0", "--detach")
