"""Make docs/status.svg from what `gpuwrap status` prints for a stand-in node.

The jobs, the queue and the report are real. The driver is the tests' stand-in, the accounts exist
only in this script's mount namespace, and the leases are backdated. It needs root, a C compiler and
the `test` extra:

    unshare --mount --uts python tools/picture.py
"""

import io
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.text import Text

CHECKOUT = Path(__file__).parent.parent
sys.path.insert(0, str(CHECKOUT / "tests"))

from rig import driver  # noqa: E402
from rig.driver import GIB, card  # noqa: E402
from rig.machine import GPUWRAP, HOLD, Machine  # noqa: E402

ACCOUNTS = {"vision": 61001, "speech": 61002, "genomes": 61003, "admin": 61004}
# rich's own frame loads a font from the network.
FRAME = """\
<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
  font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace;
}}
.{unique_id}-title {{ font: bold 18px sans-serif; }}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})">
{backgrounds}
<g class="{unique_id}-matrix">{matrix}</g>
</g>
</svg>
"""


def isolate(folder):
    if any(
        os.readlink(f"/proc/self/ns/{n}") == os.readlink(f"/proc/{os.getppid()}/ns/{n}")
        for n in ("mnt", "uts")
    ):
        sys.exit(__doc__)
    lines = [f"{name}:x:{uid}:{uid}::/:/bin/sh\n" for name, uid in ACCOUNTS.items()]
    (folder / "passwd").write_text("".join(["root:x:0:0::/:/bin/sh\n", *lines]))
    subprocess.run(["mount", "--bind", folder / "passwd", "/etc/passwd"], check=True)
    socket.sethostname("gpu-server")


def acting_as(name):
    """The capability lets it read this Python, which may be under a private home."""
    capability = "+dac_read_search"
    ids = [f"--reuid={ACCOUNTS[name]}", f"--regid={ACCOUNTS[name]}", "--clear-groups"]
    return ["setpriv", *ids, f"--inh-caps={capability}", f"--ambient-caps={capability}"]


def populate(machine):
    def start(name, program, *options):
        path = machine.folder / program
        if not path.exists():
            path.symlink_to("/bin/sh")
        return machine.spawn([*acting_as(name), GPUWRAP, *options, "exec", path, *HOLD[1:]])

    def run(name, *words):
        machine.command([*acting_as(name), GPUWRAP, *words]).check_returncode()

    machine.cards(8)
    start("vision", "train.py", "--pool=0,1", "-n2").line()
    start("speech", "serve", "--pool=2", "-n0.5").line()
    start("genomes", "dorado", "--pool=2", "-n0.25").line()
    start("speech", "jupyter", "--pool=3").line()
    run("genomes", "--pool=4", "reserve", "--for=6h")
    run("admin", "drain", "6", "--reason=fan to be replaced on Monday")
    stranger = machine.spawn([*acting_as("vision"), "python3", "-c", "print(); input()"])
    stranger.line()

    use = {0: (37, 98), 1: (36, 96), 2: (22, 61), 3: (9, 0), 5: (14, 43)}
    cards = [card(i, used=use.get(i, (0, 0))[0] * GIB) for i in range(8)]
    for index, (_, percent) in use.items():
        cards[index]["utilisation"] = percent
    for index in 0, 1, 2, 3:
        cards[index]["processes"] = None
    cards[5]["processes"] = [(stranger.pid, 14 * GIB)]
    machine.cards(cards)

    leases = sorted(machine.leases().items(), key=lambda pair: pair[1]["since"])
    for (path, lease), minutes in zip(leases, [1634, 312, 47, 198, 121], strict=True):
        lease["since"] -= minutes * 60 * 10**9
        path.write_text(json.dumps(lease))
    start("speech", "finetune", "--pool=0,1,7", "-n2").queued()
    start("vision", "eval.py").queued()


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)
        isolate(folder)
        (folder / "build").mkdir()
        library = driver.build(folder / "build")
        machine = Machine(folder, lambda: library)
        try:
            populate(machine)
            output = machine.output("status", env={"FORCE_COLOR": "1", "TERM": "xterm"})
        finally:
            machine.close()
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(output))
    picture = console.export_svg(title="gpuwrap status", code_format=FRAME, unique_id="status")
    (CHECKOUT / "docs/status.svg").write_text(picture)
    print(output)


if __name__ == "__main__":
    main()
