"""gpuwrap's own commands. Each is the function `run` in this package's module of its name."""

from gpuwrap import flags
from gpuwrap.acquire.job import Job
from gpuwrap.cli import taken
from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.settings.options import CONDITIONS, REQUESTING, TABLE, Entry, OwnGrammar, is_true
from gpuwrap.settings.sources import Sources


class Subcommand:
    """`operands` is as in a usage line: brackets mark an optional one, and dots several.

    `options` are its own, and `takes` names those of gpuwrap's general options that it takes.
    """

    def __init__(
        self,
        name: str,
        operands: str,
        summary: str,
        *options: Entry,
        takes: tuple[str, ...] = (),
        details: str = "",
    ) -> None:
        self.name = name
        self.operands = operands
        self.summary = summary
        self.options = options
        self.takes = takes
        self.details = details  # For the command's own --help, and for the man page.
        self.takes_command = operands in ("COMMAND...", "ENGINE...")


_JSON = Entry("json", "print JSON")
_NAME = Entry("name PATTERN", "the jobs whose name matches: sweep, 'lr-*'")
_OWN_NAME = Entry("name PATTERN", "your own jobs whose name matches: sweep, 'lr-*'")
_HOST = Entry("host LIST", "ask these machines over ssh, and show one report: a,b,c")
_AT = Entry("at WHEN", "from this time on, in place of now: '2027-03-02 14:00'")

SUBCOMMANDS = {
    subcommand.name: subcommand
    for subcommand in (
        Subcommand(
            "exec",
            "COMMAND...",
            "run a program on the host",
            takes=taken.LAUNCH,
            details="The other GPUs stay visible, and CUDA_VISIBLE_DEVICES masks them.",
        ),
        Subcommand(
            "pipeline",
            "ENGINE...",
            "run a workflow engine so that its GPU tasks take turns",
            takes=taken.without([*taken.SETTINGS, *taken.DETACHING], "dry-run"),
            details="The engine is nextflow, cwltool, snakemake or any script. It finds shims for"
            " the runtimes on its PATH, and a socket for Docker's API in DOCKER_HOST. gpuwrap's"
            " options are their defaults.",
        ),
        Subcommand(
            "shim",
            "DIR",
            "write scripts that put gpuwrap in front of the installed runtimes",
            takes=taken.without(taken.SETTINGS, *CONDITIONS),
            details="With DIR first on PATH, each launch that asks for a GPU goes through gpuwrap.",
        ),
        Subcommand(
            "cancel",
            "[ID...]",
            "take your waiting launches out of the queue",
            Entry("all", "every one of yours"),
            _OWN_NAME,
            takes=("dry-run",),
            details="They exit with 143, and never run. Running work is left alone. An ID is from"
            " status, and its first four characters will do. Root may name anyone's.",
        ),
        Subcommand(
            "kill",
            "[ID...]",
            "end whole jobs, whether they run or wait",
            _OWN_NAME,
            Entry("grace DURATION", "the time between TERM and KILL (default: 10s)"),
            takes=("dry-run",),
            details="It ends the container, all that a job on the host has started, or a pipeline"
            " with its tasks, and returns once their GPUs are free. Root may name anyone's ID.",
        ),
        Subcommand(
            "logs",
            "[ID...]",
            "print the output of your detached jobs",
            _OWN_NAME,
            Entry("f,follow", "keep printing until they have ended"),
        ),
        Subcommand(
            "rerun",
            "[ID...]",
            "queue your detached jobs again, and print their new IDs",
            _OWN_NAME,
            Entry("failed", "only those that did not succeed, and have not been rerun"),
            takes=("dry-run",),
            details="Each has its line, options and folder again, and the variables of this shell.",
        ),
        Subcommand(
            "wait",
            "[ID...]",
            "return when those jobs have ended",
            _OWN_NAME,
            takes=("timeout", "no-wait"),
            details="It exits with the status of the first that failed, or with 125 if one's is"
            " unknown. They may have ended already. --timeout limits the wait.",
        ),
        Subcommand(
            "status",
            "[ID...]",
            "list the GPUs, who holds them and who waits",
            _NAME,
            Entry("w,watch", "keep it up to date until q or Ctrl-C"),
            Entry("interval DURATION", "how often --watch refreshes (default: 2s)"),
            Entry(
                "idle-after DURATION",
                "mark a held GPU as idle once it has not computed for this long (default: 5m)",
            ),
            Entry("user USER", "only this user's jobs"),
            _HOST,
            _JSON,
            Entry("prometheus", "print metrics for node_exporter's textfile collector"),
            takes=taken.FREE_CARDS,
        ),
        Subcommand(
            "history",
            "[ID...]",
            "show how jobs have ended, and who used how much",
            _NAME,
            Entry("totals", "the hours of each user and GPU, and a timeline, in place of the jobs"),
            Entry("failed", "only the jobs that failed, were killed or gave up"),
            Entry("since WHEN", "from this long ago, or this date: 7d, 2026-03-01"),
            Entry("until WHEN", "up to this long ago, or to the start of this date"),
            Entry("user USER", "only this user's jobs"),
            _HOST,
            Entry("last N", "how many jobs the screen lists (default: 20)"),
            _JSON,
            Entry("csv", "print a line for each job or, with --totals, for each user"),
        ),
        Subcommand(
            "doctor",
            "[RUNTIME]",
            "check the driver, the runtimes and the state folder",
            Entry(
                "launch",
                "also run a CUDA program on each free GPU, on the host and in each runtime",
            ),
            Entry("image IMAGE", "for --launch, an image with python3 (default: python:3-slim)"),
            _JSON,
            takes=taken.without(taken.SETTINGS, "dry-run", *CONDITIONS),
            details="It lists errors first, and exits with 1 if a launch would fail. Unless a"
            " RUNTIME is named, one that works is enough. With -v it lists every setting.",
        ),
        Subcommand(
            "reserve",
            "[ID]",
            "keep GPUs for your later launches",
            Entry("for DURATION", "how long: 2h, 1d"),
            _AT,
            Entry("user USER", "as root: keep them for this user"),
            Entry("group GROUP", "as root: keep them for the members of this group"),
            takes=(*REQUESTING, *taken.FREE_CARDS, *taken.GIVING_UP, "priority", "dry-run"),
            details="Ask for them as a launch does: gpuwrap -n 2 reserve --for 2h. It takes over"
            " GPUs that your jobs hold. Call it again with only --for, and its ID if there are"
            " several, to change when the reservation ends.",
        ),
        Subcommand(
            "release",
            "[LEASE]",
            "end your reservation, or a lease that is stuck",
            takes=("dry-run",),
            details="Work that is running keeps its GPUs. The lease's owner or root may name a"
            " lease that status shows as unsure.",
        ),
        Subcommand(
            "drain",
            "GPU",
            "take a GPU out of service once its jobs have ended",
            Entry("reason TEXT", "why, for status to show"),
            _AT,
            Entry("for DURATION", "how long (default: until it is resumed)"),
            takes=("dry-run",),
            details="GPU is an index or a UUID; commas separate several.",
        ),
        Subcommand("resume", "GPU", "put a drained GPU back in service", takes=("dry-run",)),
        Subcommand("help", "[COMMAND]", "print the help for gpuwrap, or for one command"),
    )
}


class Call:
    """One of gpuwrap's own commands, with its parsed command line.

    `options` has the last value of each of the command's own options, by name. `given` has
    gpuwrap's general options, which may come before or after the command's name.
    """

    def __init__(
        self,
        subcommand: Subcommand,
        given: list[Option],
        words: list[str],
        environment: dict[str, str],
    ) -> None:
        self.subcommand = subcommand
        self.environment = environment
        grammar, name = OwnGrammar(*TABLE, *subcommand.options), f"gpuwrap {subcommand.name}"
        found, rest = grammar.scan(words, name)
        self.operands: list[str] = []
        while rest and rest[0] != "--" and not subcommand.takes_command:
            self.operands.append(rest[0])
            more, rest = grammar.scan(rest[1:], name)
            found += more
        self.operands += flags.operands(rest)
        own = {entry.name for entry in subcommand.options}
        self.options = {option.name: option.value for option in found if option.name in own}
        # `--name` may stand before a command that has an option of that name.
        self.options = {each.name: each.value for each in given if each.name in own} | self.options
        self.given = [option for option in (*given, *found) if option.name not in own]
        self.sources = Sources(environment, self.given)
        self.job = Job()

    def switch(self, *names: str) -> str:
        """Whichever of these switches is on, or an empty string. They exclude each other."""
        on = [name for name in names if is_true(self.options.get(name, "false"), f"--{name}")]
        if len(on) > 1:
            raise Refusal(f"--{on[0]} and --{on[1]} exclude each other", "Give one of them.")
        return on[0] if on else ""

    def check_operands(self) -> None:
        name, shape = self.subcommand.name, self.subcommand.operands
        example = f"Write: gpuwrap {name} {shape}\n" if shape else ""
        usage = f"{example}See gpuwrap {name} --help."
        extra = [] if "..." in shape else self.operands[len(shape.split()) :]
        if extra:
            amount = "one argument" if shape else "no arguments"
            raise Refusal(f"`{name}` takes {amount}, but got {quoted(extra[0])}", usage)
        if shape and not shape.startswith("[") and not self.operands:
            raise Refusal(f"`{name}` needs an argument", usage)
