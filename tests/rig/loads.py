"""Jobs that really use the stand-in driver's cards. load.c says how they behave.

    load = machine.load
    machine.run("exec", *load.command(4096, 20, 3))     # 4 GiB, 20% busy, 3 seconds of work
    machine.start(*docker.launch(*load.mount(docker)), *load.command(4096, 20, HOLD)).line()
    pipeline.process("A", script=load.script(4096, 20, 3))

Under an engine, add `shlex.join(load.mount(runtime))` to the runtime's options.
"""

import shlex
import shutil
import subprocess
from pathlib import Path

from rig import require

HOLD = "hold"
"""In place of the seconds: until a line of input, or the input's end."""


class Load:
    def __init__(self, driver_folder):
        """Build the program in the folder in which `driver.install` has put a stand-in driver."""
        self.folder = Path(driver_folder)
        self.program = self.folder / "load"
        if not self.program.exists():
            require(shutil.which("cc"), "the stand-in's loads need a C compiler")
            source = Path(__file__).with_name("load.c")
            command = ["cc", "-static", "-Wall", "-Werror", source, "-o", self.program]
            subprocess.run(command, check=True)
            (self.folder / "loads").touch()
            (self.folder / "loads").chmod(0o666)

    def command(self, *phases, card=None):
        """`phases` are MiB, percent busy and seconds of work, once or more. `card` is a UUID."""
        return [str(self.program), *(["--card", card] if card else []), *map(str, phases)]

    def script(self, *phases, card=None):
        return shlex.join(self.command(*phases, card=card))

    def mount(self, runtime):
        """The options with which a container of that runtime can run the command."""
        option = "-v" if runtime.name in ("docker", "podman") else "-B"
        return [option, f"{self.folder}:{self.folder}"]
