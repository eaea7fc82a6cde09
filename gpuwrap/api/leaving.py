"""End the `with` block of a lease that has containers, in a process of gpuwrap's own.

That asks Docker about them, and the program may have a `docker` package that is not the SDK.
"""

import pickle
import subprocess
import sys

from gpuwrap.ledger import lifecycle
from gpuwrap.system import programs
from gpuwrap.system.ending import Ending


def leave(state: str, lease_id: str, ending: Ending, variables: dict[str, str]) -> None:
    subprocess.run(
        programs.own_python(__name__),
        input=pickle.dumps((state, lease_id, ending)),
        env=variables,
        check=False,  # If it fails, the cards stay held until the program ends.
        start_new_session=True,
    )


def main() -> None:
    lifecycle.leave(*pickle.load(sys.stdin.buffer))
