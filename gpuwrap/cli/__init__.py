"""The command line. Each command's module is loaded only when it runs, to keep start-up short."""

import sys

from gpuwrap import __version__, console, flags, runtimes
from gpuwrap.cli.commands import SUBCOMMANDS, Call
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.runtimes import Action, Command
from gpuwrap.runtimes.runtime import REQUEST_VARIABLES
from gpuwrap.settings import options
from gpuwrap.system import programs

TYPE_CHECKING = False  # `typing` is too slow to load.
if TYPE_CHECKING:
    from collections.abc import Callable


def main() -> int:
    try:
        programs.prepare()
        _dispatch(sys.argv[1:], programs.original_environment())
    except (Refusal, OSError, MemoryError) as error:
        return console.fail(error)
    return 0


def _dispatch(arguments: list[str], environment: dict[str, str]) -> None:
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
    elif call:
        call.check_operands()
        call.given = _without_detaching(given)
        _check_and_run(given, call, lambda: _run_subcommand(call))
    else:
        command = runtimes.read(words, environment, *SUBCOMMANDS)
        if command.action == Action.COMPOSE_STOP:
            command.action = Action.PASS
        if command.action == Action.ENTER:
            asks = any(option.name in (*options.REQUESTING, "detach") for option in given)
            asks = asks or any(map(environment.get, REQUEST_VARIABLES))
            is_launch = asks or command.runtime.asks_on_entering(command)
            command.action = Action.LAUNCH if is_launch else Action.PASS
        # Options are checked, and a dry run is honoured, even where they have no other effect.
        if command.action == Action.PASS and not given and not environment.get("GPUWRAP_DRY_RUN"):
            command.execute(words, {})
        programs.collect_less_often()
        from gpuwrap.cli import wrap

        _check_and_run(given, command, lambda: wrap.run(_without_detaching(given), command))


def _run_subcommand(call: Call) -> None:
    from importlib import import_module

    import_module(f"gpuwrap.cli.{call.subcommand.name}").run(call)


def _without_detaching(given: list[Option]) -> list[Option]:
    return [option for option in given if option.name not in ("detach", "log")]


def _check_and_run(given: list[Option], what: Call | Command, run: "Callable[[], None]") -> None:
    """Refuse an option that the command would ignore, and run it, detached if that is asked for."""
    if isinstance(what, Call):
        name = what.subcommand.name
        launches = what.subcommand.takes_command
        takes_request = launches or name in ("doctor", "reserve", "shim")
    else:
        name, launches = what.name.strip(), what.action not in (Action.PASS, Action.STOP)
        takes_request = launches or what.only_help or what.subcommand in what.runtime.preparations
    asking = [option for option in given if option.name in options.REQUESTING]
    if asking and not takes_request:
        flag = "-n" if asking[0].name == "gpus" else f"--{asking[0].name}"
        raise Refusal(f"`{name}` takes no GPU, so {flag} would be ignored", "Leave it out.")
    if not options.is_true(flags.last(given, "detach") or "0", "--detach"):
        if flags.values(given, "log"):
            raise Refusal("--log is for a job that has --detach", "Add that, or use the shell's >.")
        run()
        return
    if not launches:
        raise Refusal(f"`{name}` starts no job, so it cannot be detached", "Leave --detach out.")
    from gpuwrap.cli import detach

    detach.run(run, flags.last(given, "log"), _without_detaching(given), what)
