"""What sampling costs with 32 jobs: `PYTHONPATH=tests python benchmarks/sampling.py`.

The jobs are loads on the stand-in driver, whose calls take far less time than a real driver's.
Run it with the Python that has gpuwrap. It takes about a minute and a half, and needs a C compiler.
"""

import platform
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

from rig import driver
from rig.loads import HOLD
from rig.machine import SAMPLER, Machine, set_intervals
from rig.processes import eventually

JOBS_BY_CARD = 1, 1, 2, 2, 4, 4, 8, 10
SECONDS = 20


def start_jobs(machine):
    """Returns once every card has a sampler that is past its start."""
    words = machine.load.command(1024, 8, HOLD)
    for card, count in enumerate(JOBS_BY_CARD):
        for _ in range(count - 1):
            machine.start(f"--pool={card}", "--memory=2G", "exec", *words).line()
    for card in range(len(JOBS_BY_CARD)):  # These come last, so that every card has a young job.
        machine.start(f"--pool={card}", "--memory=2G", "exec", *words).line()
    eventually(lambda: len(list(machine.state.glob("*.use"))) == len(JOBS_BY_CARD))
    time.sleep(2)


def processor_seconds(pids):
    """The time that these processes have had on a core."""
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def percent_of_a_core(pids):
    before = processor_seconds(pids)
    time.sleep(SECONDS)
    return (processor_seconds(pids) - before) / SECONDS * 100


def print_calls(folder):
    driver.sampled(folder)
    time.sleep(4)
    calls = driver.sampled(folder)
    print("jobs on the card  calls of a sample")
    for card, count in enumerate(JOBS_BY_CARD):
        kinds = " ".join(kind for index, kind in calls if index == card)
        one_sample = kinds.split("memory")[-2].split()  # Each sample asks for the memory first.
        print(f"{count:16}  {1 + len(one_sample)}")


@contextmanager
def busy_machine(**intervals):
    with tempfile.TemporaryDirectory(prefix="gw-", dir="/tmp") as name:
        folder = Path(name)
        with closing(Machine(folder, lambda: driver.build(folder))) as machine:
            machine.cards(len(JOBS_BY_CARD))
            set_intervals(machine, **intervals)
            start_jobs(machine)
            yield machine


def main():
    print(f"{sum(JOBS_BY_CARD)} jobs on {len(JOBS_BY_CARD)} cards, {platform.platform()}")
    with busy_machine() as machine:
        samplers = machine.keepers(SAMPLER)
        so_far = processor_seconds(samplers) / len(samplers) * 1000
        print(f"a sampler's start and first samples: {so_far:.0f} ms")
        print(f"the jobs' next {SECONDS} s: {percent_of_a_core(samplers):.2f}% of a core")
        print(f"after that: {percent_of_a_core(samplers):.2f}% of a core")
    with busy_machine(SAMPLE=1) as machine:
        percent = percent_of_a_core(machine.keepers(SAMPLER))
        print(f"every card sampled every second: {percent:.2f}% of a core")
        print_calls(machine.folder / "driver")


if __name__ == "__main__":
    main()
