"""How long `gpuwrap history` takes over 100,000 leases, and what recording one adds to a sweep.

The leases are written by gpuwrap's own code: a year of 20 users on 8 cards, all measured, half
of them pipelines' tasks with a name and a folder. Run it with the Python that has gpuwrap.
"""

import argparse
import os
import platform
import random
import statistics
import subprocess
import sys
import tempfile
import time
import uuid
from pathlib import Path

from gpuwrap.acquire.waiting import new_caller
from gpuwrap.ledger import history
from gpuwrap.ledger.folder import Folder
from gpuwrap.ledger.measurements import Measured
from gpuwrap.ledger.records import Lease
from gpuwrap.reports import pipeline_table
from gpuwrap.settings.request import WHOLE

GPUWRAP = str(Path(sys.executable).with_name("gpuwrap"))
SECOND = 10**9
YEAR = 365 * 86400 * SECOND
TASKS = 500
"""In each pipeline."""
MEASURED = Measured(
    peak_memory=7 << 30,
    utilization=61.5,
    energy=180_000.5,
    memory_trace="9" * 48,
    utilization_trace="6" * 48,
)


def leases(count):
    """Each lease, with its end."""
    dice = random.Random(1)
    cards = [f"GPU-{uuid.UUID(int=dice.getrandbits(128))}" for _ in range(8)]
    model, first = new_caller("docker"), time.time_ns() - YEAR
    for number in range(count):
        caller = model._replace(id=f"{number:016x}", uid=1000 + dice.randrange(20))
        if number % 2:
            work = f"/data/work/{dice.getrandbits(128):032x}"
            caller = caller._replace(
                task=f"ALIGN (sample_{number})", folder=work, pipeline=pipeline_of(number)
            )
        held = dict.fromkeys(dice.sample(cards, dice.choice([1, 1, 1, 2, 4])), WHOLE)
        end = first + YEAR * number // count
        start = end - int(dice.expovariate(1 / 900) * SECOND)
        yield Lease(caller, held, (), 0, start, None, dice.randrange(600 * SECOND)), end


def pipeline_of(number):
    return f"f{number // (2 * TASKS):015x}"


def seconds(words, environment):
    began = time.perf_counter()
    subprocess.run([GPUWRAP, *words], env=environment, stdout=subprocess.DEVNULL, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--leases", type=int, default=100_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    print(f"Medians of {options.runs} runs; Python {platform.python_version()};", end=" ")
    print(f"{os.cpu_count()} cores; {options.leases:,} leases")

    with tempfile.TemporaryDirectory() as name:
        folder, appends = Folder(f"{name}/state", create=True), []
        for lease, end in leases(options.leases):
            began = time.perf_counter()
            measured = MEASURED._replace(last_computed=end)
            row = history.of_lease(lease, None, has_keeper=True, at=end, measured=measured)
            history.record(folder, [row])
            appends.append(time.perf_counter() - began)
        size = sum(path.stat().st_size for path in Path(folder.path).iterdir())
        print(f"{'recording one':24}{statistics.median(appends) * 1e6:6.0f} microseconds")
        print(f"{'on disk':24}{size / 2**20:6.1f} MiB")

        began = time.perf_counter()
        assert pipeline_table.render(folder.path, pipeline_of(options.leases - 1))
        print(f"{'a table of a pipeline':24}{time.perf_counter() - began:6.2f} s")

        environment = {**os.environ, "GPUWRAP_STATE_DIR": folder.path}
        for more in [], ["--totals"], ["--since", "7d"], ["--json"], ["--csv"]:
            words = ["history", *more]
            taken = statistics.median(seconds(words, environment) for _ in range(options.runs))
            print(f"{' '.join(words):24}{taken:6.2f} s")


if __name__ == "__main__":
    main()
