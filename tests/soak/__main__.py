"""Run the soak, as root: `PYTHONPATH=tests python -m soak --leases 10000 --kills 2000`."""

import argparse
import math
import sys
import time

from soak import isolation, plan
from soak.node import Node
from soak.run import Soak

PROGRESS_SECONDS = 15
ODDS = "runtimes", "groups", "actions", "moments"


def parse():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    add = parser.add_argument
    add("--seed", type=int, default=1)
    add("--leases", type=int, default=300, help="go on until this many jobs have run")
    add("--kills", type=int, default=60, help="and until this many kills have hit")
    add("--minutes", type=float, default=math.inf, help="but submit no job after this long")
    add(
        "--node-fault-every",
        type=int,
        default=100,
        metavar="LEASES",
        help="or 0 for none",
    )
    add(
        "--job-faults",
        type=float,
        default=plan.Mix().job_faults,
        help="the odds for each job",
    )
    add("--submitters", type=int, default=16, help="how many submit one job after another")
    add("--forked", type=float, default=0, help="the odds that forker.py starts a job")
    add("--card-milliseconds", type=int, default=0, help="how slow the driver is")
    for name in ODDS:
        known = getattr(plan.Mix(), name)
        add(f"--{name}", nargs="+", choices=known, default=list(known), help="only these")
    add("--sabotage", default="", metavar="PYTHON", help="run this first in each call of gpuwrap")
    return parser.parse_args()


def soak(options, folder):
    odds = {
        name: {kind: getattr(plan.Mix(), name)[kind] for kind in getattr(options, name)}
        for name in ODDS
    }
    node = Node(folder, options.runtimes, options.sabotage, options.card_milliseconds)
    mix = plan.Mix(**odds, job_faults=options.job_faults, forked=options.forked)
    run = Soak(node, mix, options)
    due = time.monotonic() + PROGRESS_SECONDS

    def show_progress():
        nonlocal due
        if time.monotonic() > due:
            due += PROGRESS_SECONDS
            print(run.tally.progress(), file=sys.stderr)

    run.run(show_progress)
    failures = list(run.tally.failures)
    print(f"Seed {options.seed}\n\n{run.tally.summary()}", *failures, sep="\n\n", flush=True)
    if failures:
        print(node.ask("status"), flush=True)
    node.close()
    return bool(failures)


if __name__ == "__main__":
    options = parse()
    sys.exit(soak(options, isolation.enter("soak")))
