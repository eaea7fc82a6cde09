"""How much sooner a Nextflow pipeline ends under `--memory auto` than with one task to a card.

    PYTHONPATH=tests .venv/bin/python benchmarks/packing.py [--tasks N] [--seconds S] [CASE...]

Nextflow is real, as .ci/nextflow installs it. The card is the tests' stand-in: a task states its
memory and how busy it keeps the card, slows down when the loads add up to over 100%, and fails when
the memory is full. Every run has a new state folder, and so starts with nothing learnt.
"""

import argparse
import os
import random
import tempfile
import time
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rig import driver, nextflow
from rig.machine import Machine

CARD_MIB = 40 * 1024


class Case(NamedTuple):
    least_mib: int
    most_mib: int
    busy_percent: int


CASES = {
    "small": Case(least_mib=CARD_MIB // 10, most_mib=CARD_MIB // 10, busy_percent=20),
    "full": Case(least_mib=CARD_MIB * 9 // 10, most_mib=CARD_MIB * 9 // 10, busy_percent=100),
    "varied": Case(least_mib=CARD_MIB // 10, most_mib=CARD_MIB * 3 // 10, busy_percent=20),
}

# Nextflow starts at most one task a core. These are its defaults on a machine that has sixteen.
SIXTEEN_CORES = "executor.cpus = 16\nexecutor.queueSize = 16\n"
# It has no errorStrategy.
PIPELINE = """
process WORK {{
    accelerator 1
    input:
    tuple val(index), val(mib)
    script:
    "{load} $mib {busy} {seconds}"
}}
workflow {{
    WORK(channel.fromList({sizes}))
}}
"""


class Result(NamedTuple):
    seconds: float
    has_succeeded: bool
    failed_attempts: int


def sizes(case: Case, tasks: int) -> list[int]:
    """Evenly spread, in a fixed random order. The smallest is first, which misleads the most."""
    step = (case.most_mib - case.least_mib) / max(tasks - 1, 1)
    first, *later = (round(case.least_mib + step * index) for index in range(tasks))
    random.Random(0).shuffle(later)
    return [first, *later]


def run(case: Case, options: list[str], asked: argparse.Namespace, library: Path) -> Result:
    with (
        tempfile.TemporaryDirectory(prefix="gw-", ignore_cleanup_errors=True) as folder,
        closing(Machine(Path(folder), lambda: library)) as machine,
    ):
        machine.cards(asked.cards)
        nextflow.install(machine)
        text = PIPELINE.format(
            load=machine.load.program,
            busy=case.busy_percent,
            seconds=asked.seconds,
            # Tasks with the same inputs would have the same work folder.
            sizes=[list(pair) for pair in enumerate(sizes(case, asked.tasks))],
        )
        (machine.folder / "main.nf").write_text(text)
        (machine.folder / "nextflow.config").write_text(SIXTEEN_CORES)
        began = time.monotonic()
        engine = machine.start("-q", *options, "pipeline", "nextflow", "-q", "run", "main.nf")
        engine.communicate()
        seconds = time.monotonic() - began
        statuses = [path.read_text() for path in machine.folder.glob("work/??/*/.exitcode")]
        failed = len(statuses) - statuses.count("0")
        return Result(seconds, has_succeeded=engine.returncode == 0, failed_attempts=failed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {', '.join(CASES)}")
    parser.add_argument("--cards", type=int, default=1)
    parser.add_argument("--tasks", type=int, default=24)
    parser.add_argument("--seconds", type=float, default=10, help="of work in each task")
    asked = parser.parse_args()
    if unknown := set(asked.cases) - CASES.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    if min(asked.cards, asked.tasks, asked.seconds) <= 0:
        parser.error("--cards, --tasks and --seconds must be above 0")

    print(f"{asked.tasks} tasks of {asked.seconds:g} s; stand-in cards: {asked.cards}")
    print("case    whole cards  --memory auto  times as soon  retries  failed runs  machine's load")
    with tempfile.TemporaryDirectory() as folder:
        library = driver.build(Path(folder))
        for name in asked.cases or CASES:
            whole = run(CASES[name], [], asked, library)
            auto = run(CASES[name], ["--memory=auto"], asked, library)
            failed_runs = [whole.has_succeeded, auto.has_succeeded].count(False)
            print(
                f"{name:6}  {whole.seconds:9.1f} s  {auto.seconds:11.1f} s"
                f"  {whole.seconds / auto.seconds:13.2f}  {auto.failed_attempts:7}"
                f"  {failed_runs:11}  {os.getloadavg()[1]:14.1f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
