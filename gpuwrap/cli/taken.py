"""Which of gpuwrap's general options a command takes. Any other is refused, and never ignored."""

from collections.abc import Collection

from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.runtimes import Action, Command
from gpuwrap.settings.options import CONDITIONS, REQUESTING, TABLE

ALWAYS = "quiet", "verbose", "version", "help"
SETTINGS = tuple(entry.name for entry in TABLE if entry.variable and entry.name not in ALWAYS)
DETACHING = "detach", "log"
GIVING_UP = "timeout", "no-wait", "timeout-status"
FREE_CARDS = "pool", "busy-above"
"""These say which cards may be had."""
_ABOUT_THE_JOB = "time", "priority", "name", *CONDITIONS


def without(names: Collection[str], *left_out: str) -> tuple[str, ...]:
    return tuple(name for name in names if name not in left_out)


LAUNCH = without([*SETTINGS, *DETACHING], "ignore-type")
_START = *FREE_CARDS, *GIVING_UP, *_ABOUT_THE_JOB, *DETACHING, "dry-run"


def by_runtime(command: Command) -> tuple[str, ...]:
    """The options that may stand before this command of a runtime's."""
    if command.only_help or command.subcommand in command.runtime.preparations:
        return without(LAUNCH, *DETACHING, *CONDITIONS)
    if command.action in (Action.PASS, Action.STOP, Action.COMPOSE_STOP):
        return ("dry-run",)
    is_compose_start = command.action is Action.COMPOSE and command.name.endswith("start")
    if command.action is Action.START or is_compose_start:
        return _START
    if command.name.endswith(" create"):  # It is `start` that queues.
        return without(LAUNCH, *_ABOUT_THE_JOB)
    if command.action is Action.ENTER:
        return without(LAUNCH, "cdi", "mask")
    if command.runtime.name == "apptainer":
        return without(LAUNCH, "cdi")
    return LAUNCH


def refuse_others(given: list[Option], taken: Collection[str], command: str) -> None:
    for option in given:
        if option.name in taken or option.name in ALWAYS:
            continue
        if option.name == "detach":
            fault = f"`{command}` starts no job, so it cannot be detached"
            raise Refusal(fault, "Leave --detach out.")
        flag = "-n" if option.name == "gpus" else f"--{option.name}"
        remedy = "Leave it out."
        if option.name in REQUESTING and set(_START) <= set(taken):
            remedy = "A container keeps the GPUs that it was made for. For others, run a new one."
        raise Refusal(f"{flag} would be ignored by `{command}`", remedy)
