"""gpuwrap's own options. The parser, variables, config keys and --help all come from this table."""

from gpuwrap.console import QUIET, VERBOSE, quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar

_ON = "1", "on", "t", "true", "y", "yes"
OFF = "0", "off", "f", "false", "n", "no"


class Entry:
    """An option, spelled `name`, `n,name` or `name VALUE`.

    `setting` is the field of `Settings` that it sets. A switch sets that field to `means`.
    """

    def __init__(
        self, spelling: str, summary: str, setting: str = "", means: object = True
    ) -> None:
        self.spelling, _, self.value = spelling.partition(" ")
        self.letter, _, self.name = self.spelling.rpartition(",")
        self.summary = summary
        self.setting = setting
        self.means = means
        self.key = self.name.replace("-", "_") if setting else ""
        self.variable = f"GPUWRAP_{self.key.upper()}" if setting else ""


TABLE = (
    Entry(
        "n,gpus SPEC",
        "how many GPUs: 2, a range 1-4, all, 0 for none, a share 0.25 or 250m, Slurm's"
        " gpu:p100:1, or monitor to see all and hold none"
        " (default: the command's own GPU flags, else 1)",
        "request",
    ),
    Entry(
        "memory SIZE",
        "a share of each GPU, by memory: 20G, or auto for what earlier jobs of its name have used",
        "memory",
    ),
    Entry(
        "model NAME",
        "words of the GPU's name, or a MIG profile; commas separate alternatives: a100,h100",
        "models",
    ),
    Entry("compute-capability X.Y", "a minimum, 8.0, or the exact set, 7.0,8.6", "capability"),
    Entry("cuda-version X.Y", "the CUDA version that the driver must support", "cuda"),
    Entry("optional", "run without a GPU if the request can never be met", "optional"),
    Entry(
        "pool LIST",
        "the GPUs to choose from, in place of CUDA_VISIBLE_DEVICES: indices, UUIDs or all",
        "pool",
    ),
    Entry(
        "busy-above SIZE",
        "a GPU is busy while processes without a lease have more than this of its memory;"
        " off ignores them (default: 128M)",
        "tolerance",
    ),
    Entry(
        "timeout DURATION",
        "give up with status 75 after this long: 90, 10m, 1h30m or never (the default)",
        "timeout",
    ),
    Entry("no-wait", "give up at once if the GPUs are not free", "timeout", means=0),
    Entry(
        "timeout-status N",
        "the exit status for giving up, in place of 75; nf-core retries 175",
        "timeout_status",
    ),
    Entry(
        "time DURATION",
        "how long the job expects to run, so that it can fill a gap in the queue; it is never"
        " killed for running over",
        "time",
    ),
    Entry("priority LEVEL", "low, normal or high: its order among your own jobs", "priority"),
    Entry(
        "name TEXT", "what status and history call it (default: its container or script)", "name"
    ),
    Entry("limit N", "wait while N of your jobs with this name run", "limit"),
    Entry(
        "after JOB",
        "start once this job has succeeded, and never if it fails: an ID, or a name for all your"
        " jobs that have it; repeatable",
        "after",
    ),
    Entry("after-any JOB", "start once this job has ended, however it did", "after_any"),
    Entry("detach", "join the queue, print the job's ID and return; the job outlives a logout"),
    Entry(
        "log FILE",
        "with --detach, add the job's output to this file; %j is its ID and %x its name"
        " (default: gpuwrap-%j.out)",
    ),
    Entry("ignore-type", "ignore the GPU type that a pipeline's task names", "ignore_type"),
    Entry("cdi", "have Docker attach GPUs by their CDI names", "cdi"),
    Entry(
        "mask",
        "leave NVIDIA's other GPUs in the container, masked only by a variable, as video encoding"
        " may need",
        "mask",
    ),
    Entry(
        "pass-env PATTERN", "also pass matching variables to the container; repeatable", "patterns"
    ),
    Entry("dry-run", "print the command; take no GPU and do not wait", "dry_run"),
    Entry("q,quiet", "write only errors", "verbosity", means=QUIET),
    Entry("v,verbose", "also write the pool and the granted GPUs", "verbosity", means=VERBOSE),
    Entry("version", "print the version"),
    Entry("h,help", "print this help"),
)

REQUESTING = "gpus", "memory", "model", "compute-capability", "cuda-version"
"""The options that ask for cards."""
CONDITIONS = "limit", "after", "after-any"
"""The options that hold a whole job back. A pipeline's tasks and a project's services lack them."""
_OF_OTHER_TOOLS = {
    "--dependency": "Write: gpuwrap --after JOB ..., or --after-any JOB",
    "--gres": "Give Slurm's spelling to -n: gpuwrap -n gpu:2 ...",
    **dict.fromkeys(
        ["--gpu-ids", "--gpu_indices", "--device", "--devices"],
        "For those very GPUs, write: gpuwrap --pool 1,3 -n 2 ...",
    ),
    **dict.fromkeys(["--job-name", "-J", "--label", "-L"], "Write: gpuwrap --name TEXT ..."),
    **dict.fromkeys(["--output", "-o"], "Write: gpuwrap --detach --log FILE ..."),
    **dict.fromkeys(["-d", "--background"], "Write: gpuwrap --detach ..."),
}


class OwnGrammar(Grammar):
    """Unlike a runtime's table, gpuwrap's own is complete, so any other option is a mistake."""

    def __init__(self, *entries: Entry) -> None:
        switches = " ".join(entry.spelling for entry in entries if not entry.value)
        super().__init__(switches, " ".join(entry.spelling for entry in entries if entry.value))

    def unknown(self, flag: str, command: str, *, has_value: bool) -> None:
        from difflib import get_close_matches

        if remedy := _OF_OTHER_TOOLS.get(flag):
            raise Refusal(f"unknown option {flag}", remedy)
        close = get_close_matches(flag.lstrip("-").lower()[:40], self.takes_value, n=1)
        hint = f"Did you mean --{close[0]}? " if close else ""
        raise Refusal(f"unknown option {quoted(flag)}", f"{hint}See {command} --help.")


GRAMMAR = OwnGrammar(*TABLE)


def is_true(text: str, origin: str) -> bool:
    if (word := text.strip().lower()) not in (*_ON, *OFF):
        raise Refusal(f"{origin}: {quoted(text)} is neither true nor false", "Give 1 or 0.")
    return word in _ON
