"""End the `with` block of a lease."""

import pickle
import subprocess
import sys
import threading
from collections.abc import Callable

from gpuwrap.console import Console
from gpuwrap.errors import Refusal
from gpuwrap.ledger import lifecycle
from gpuwrap.settings import intervals
from gpuwrap.system import programs
from gpuwrap.system.ending import Ending


def until_done(leave: Callable[[], None], console: Console) -> None:
    """Call `leave`. If the ledger cannot be written, as on a full disk, a thread tries again.

    The block's work is done, so the fault is not raised. If the program ends first, the keeper
    frees the cards.
    """
    try:
        leave()
    except Refusal as refusal:
        console.note_once(f"the GPUs stay held for now: {refusal.fault}")
        timer = threading.Timer(intervals.KEEPER_RETRY, until_done, [leave, console])
        timer.daemon = True
        timer.start()


def in_own_process(state: str, lease_id: str, ending: Ending, variables: dict[str, str]) -> None:
    """Leave a lease that has containers.

    That asks Docker about them, and the program may have a `docker` package that is not the SDK.
    """
    result = subprocess.run(
        programs.own_python(__name__),
        input=pickle.dumps((state, lease_id, ending)),
        stdout=subprocess.PIPE,
        env=variables,
        check=False,  # If it crashes, the cards stay held until the program ends.
        start_new_session=True,
    )
    if result.stdout:
        raise Refusal(pickle.loads(result.stdout))


def main() -> None:
    try:
        lifecycle.leave(*pickle.load(sys.stdin.buffer))
    except Refusal as refusal:
        pickle.dump(refusal.fault, sys.stdout.buffer)
