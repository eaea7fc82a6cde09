"""Start the named kernel as Jupyter does, and have it print its cards.

Each line of input restarts the kernel and prints them again. The input's end shuts it down.
"""

import sys

from jupyter_client import KernelManager

CELL = "import os; print(os.environ['GPUWRAP_GRANTED'])"


def run_cell(manager):
    client = manager.client()
    client.start_channels()
    client.wait_for_ready(timeout=60)
    client.execute_interactive(CELL, timeout=60)
    sys.stdout.flush()
    client.stop_channels()


manager = KernelManager(kernel_name=sys.argv[1])
manager.start_kernel()
try:
    run_cell(manager)
    for _ in sys.stdin:
        manager.restart_kernel()
        run_cell(manager)
finally:
    manager.shutdown_kernel()
