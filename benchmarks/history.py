"""How long `gpuwrap history` takes over 100,000 leases, and what recording one adds to a sweep.

The leases are written by gpuwrap's own code: a year of 20 users on 8 cards, half of them a
pipeline's tasks with a name and a folder. Run it with the Python that gpuwrap is installed for.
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
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.request import WHOLE

GPUWRAP = str(Path(sys.executable).with_name("gpuwrap"))
SECOND = 10**9
YEAR = 365 * 86400 * SECOND


def leases(count):
    dice = random.Random(1)
    cards = [f"GPU-{uuid.UUID(int=dice.getrandbits(128))}" for _ in range(8)]
    model, first = new_caller("docker"), time.time_ns() - YEAR
    for number in range(count):
        caller = model._replace(id=f"{number:016x}", uid=1000 + dice.randrange(20))
        if number % 2:
            work = f"/data/work/{dice.getrandbits(128):032x}"
            caller = caller._replace(task=f"ALIGN (sample_{number})", folder=work)
        held = dict.fromkeys(dice.sample(cards, dice.choice([1, 1, 1, 2, 4])), WHOLE)
        end = first + YEAR * number // count
        start = end - int(dice.expovariate(1 / 900) * SECOND)
        # A reservation is the one lease whose end can be given.
        yield Lease(caller, held, (), 0, start, None, dice.randrange(600 * SECOND), until=end)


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
        for lease in leases(options.leases):
            began = time.perf_counter()
            history.record(folder, [history.of_lease(lease, None, has_keeper=True)])
            appends.append(time.perf_counter() - began)
        size = sum(path.stat().st_size for path in Path(folder.path).iterdir())
        print(f"{'recording one':24}{statistics.median(appends) * 1e6:6.0f} microseconds")
        print(f"{'on disk':24}{size / 2**20:6.1f} MiB")

        environment = {**os.environ, "GPUWRAP_STATE_DIR": folder.path}
        for more in [], ["--since", "7d"], ["--json"], ["--csv"]:
            words = ["history", *more]
            taken = statistics.median(seconds(words, environment) for _ in range(options.runs))
            print(f"{' '.join(words):24}{taken:6.2f} s")


if __name__ == "__main__":
    main()
