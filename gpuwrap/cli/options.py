"""gpuwrap's own options. The parser, variables, config keys and --help all come from this table."""

from gpuwrap.console import QUIET, VERBOSE, quoted
from gpuwrap.errors import Refusal
from gpuwrap.flags import Grammar


class Entry:
    """An option. One with no `value` is a switch, which gives `setting` the value `means`."""

    def __init__(
        self,
        spelling: str,
        summary: str,
        *,
        value: str = "",
        setting: str = "",
        means: object = True,
    ) -> None:
        self.spelling = spelling
        self.letter, _, self.name = spelling.rpartition(",")
        self.summary = summary
        self.value = value
        self.setting = setting
        self.means = means
        self.key = self.name.replace("-", "_") if setting else ""
        self.variable = f"GPUWRAP_{self.key.upper()}" if setting else ""


TABLE = (
    Entry(
        "n,gpus",
        "how many GPUs: 2, a range 1-4, all, 0 for none, a share 0.25 or 250m, or Slurm's"
        " gpu:p100:1 (default: the command's own GPU flags, else 1)",
        value="SPEC",
        setting="request",
    ),
    Entry("memory", "a share of each GPU, by memory: 20G", value="SIZE", setting="memory"),
    Entry(
        "model",
        "words of the GPU's name, or a MIG profile; commas separate alternatives: a100,h100",
        value="NAME",
        setting="models",
    ),
    Entry(
        "compute-capability",
        "a minimum, 8.0, or the exact set, 7.0,8.6",
        value="X.Y",
        setting="capability",
    ),
    Entry("cuda-version", "the least that the driver must support", value="X.Y", setting="cuda"),
    Entry("optional", "run with no GPU where the request can never be met", setting="optional"),
    Entry(
        "pool",
        "the GPUs to choose from, in place of CUDA_VISIBLE_DEVICES: indices, UUIDs or all",
        value="LIST",
        setting="pool",
    ),
    Entry(
        "busy-above",
        "a GPU is busy while processes without a lease have more than this of its memory;"
        " off ignores them (default: 128M)",
        value="SIZE",
        setting="tolerance",
    ),
    Entry(
        "timeout",
        "give up with status 75 after this long: 90, 10m, 1h30m (default: wait for ever)",
        value="DURATION",
        setting="timeout",
    ),
    Entry("no-wait", "give up at once if the GPUs are not free", setting="timeout", means=0),
    Entry(
        "timeout-status",
        "the exit status for giving up, in place of 75; nf-core retries 175",
        value="N",
        setting="timeout_status",
    ),
    Entry("ignore-type", "ignore the GPU type that a pipeline's task names", setting="ignore_type"),
    Entry("cdi", "have Docker attach NVIDIA's GPUs by their CDI names", setting="cdi"),
    Entry(
        "pass-env",
        "also pass matching variables into the container; repeatable",
        value="PATTERN",
        setting="patterns",
    ),
    Entry("dry-run", "print the command; take nothing and wait for nothing", setting="dry_run"),
    Entry("q,quiet", "write only errors", setting="verbosity", means=QUIET),
    Entry("v,verbose", "also write the pool and the grant", setting="verbosity", means=VERBOSE),
    Entry("version", "print the version"),
    Entry("h,help", "print this help"),
)


class _OwnGrammar(Grammar):
    def unknown(self, flag: str, command: str, *, has_value: bool) -> None:
        from difflib import get_close_matches

        close = get_close_matches(flag.lstrip("-").lower()[:40], self.takes_value, n=1)
        hint = f"Did you mean --{close[0]}? " if close else ""
        raise Refusal(f"unknown option {quoted(flag)}", f"{hint}See gpuwrap --help.")


def grammar(*entries: Entry) -> Grammar:
    return _OwnGrammar(
        " ".join(entry.spelling for entry in entries if not entry.value),
        " ".join(entry.spelling for entry in entries if entry.value),
    )


GRAMMAR = grammar(*TABLE)
