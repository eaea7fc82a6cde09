"""One program for three tasks of any engine, of which one runs out of memory when it is packed."""

import shlex

from rig.runtimes import script

# A task's part depends on the order in which they get their card. The first is small, and is
# measured. The second is small too, and stays until the third has failed beside it. All later calls
# are the third's retries.
_PROGRAM = """
cd {folder}
await() {{ until test "$@" || ! [ -e task ]; do sleep 0.1; done; }}  # Or until the test is over.
if mkdir first 2>/dev/null; then
    {load} 4096 20 3
elif mkdir second 2>/dev/null; then
    await -e failed | {load} 4096 20 hold >holding
elif mkdir third 2>/dev/null; then
    await -s holding
    echo "$1" >>attempts
    {load} 39000 20 1 || {{ touch failed; exit 1; }}
else
    echo "$1" >>attempts
    {load} 39000 20 1 && [ "$(wc -l <attempts)" -gt {failures} ]
fi
"""


class Crowding:
    def __init__(self, machine, failures=1):
        """The large task fails this many times: first for want of memory, and then of itself."""
        self.folder = machine.folder / "crowding"
        self.program = self.folder / "task"
        """Its argument is the number of the attempt."""
        load, folder = shlex.quote(str(machine.load.program)), shlex.quote(str(self.folder))
        script(self.program, _PROGRAM.format(folder=folder, load=load, failures=failures))

    def attempts(self):
        """The large task's attempts. The first of them must have run out of memory."""
        assert (self.folder / "failed").exists()
        return (self.folder / "attempts").read_text().split()
