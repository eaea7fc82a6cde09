"""Make the pictures in docs/ from what `gpuwrap status` and `history` print for a stand-in node.

The jobs, the queue and the reports are real. The driver is the tests' stand-in, the accounts exist
only in this script's mount namespace, the leases are backdated, and the finished ones are made up.
It needs root, a C compiler and the `test` extra:

    unshare --mount --uts python tools/picture.py
"""

import io
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rich.console import Console
from rich.text import Text

from gpuwrap.acquire.waiting import new_caller
from gpuwrap.ledger import files, history
from gpuwrap.ledger.measurements import Measured
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.request import WHOLE

CHECKOUT = Path(__file__).parent.parent
sys.path.insert(0, str(CHECKOUT / "tests"))

from rig import driver  # noqa: E402
from rig.driver import GIB, card, uuid  # noqa: E402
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
    start("vision", "train.py", "--pool=0,1", "-n2", "--time=3h").line()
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
    for _ in range(6):
        start("vision", "eval.py", "--pool=0,1", "--name=sweep").queued()


def remember(machine):
    """Record a week of finished leases on the first four cards."""
    dice, hour, now = random.Random(4), 3600 * 10**9, time.time_ns()
    # Each has its longest run in hours, and its utilisation.
    jobs = [
        ("vision", "train.py", 30, 93),
        ("speech", "finetune", 12, 55),
        ("genomes", "dorado", 6, 20),
    ]
    lines = []
    for cards in [0, 1], [2], [3]:
        start = now - 166 * hour
        while start < now:
            name, program, longest, percent = dice.choice(jobs)
            end = start + int(dice.uniform(1, longest) * hour)
            caller = new_caller(program)._replace(uid=ACCOUNTS[name])
            shares = {uuid(index): WHOLE for index in cards}
            waited = int(dice.expovariate(6) * hour)
            lease = Lease(caller, shares, (), 0, start, None, waited)
            measured = Measured(utilization=percent)
            if end < now:
                lines += [history.of_lease(lease, None, has_keeper=True, at=end, measured=measured)]
            start = end + int(dice.expovariate(1 / 5) * hour)
    lines.sort(key=lambda line: line["ended_ms"])
    text = "".join(json.dumps(line) + "\n" for line in lines)
    machine.state.mkdir()
    machine.state.chmod(0o777)
    (machine.state / files.HISTORY).write_text(text)


def draw(machine, *words):
    output = machine.output(*words, env={"FORCE_COLOR": "1", "TERM": "xterm"})
    console = Console(record=True, width=80, file=io.StringIO())
    console.print(Text.from_ansi(output))
    title = " ".join(["gpuwrap", *words])
    picture = console.export_svg(title=title, code_format=FRAME, unique_id=words[0])
    (CHECKOUT / f"docs/{words[0]}.svg").write_text(picture)
    print(output)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        folder.chmod(0o1777)
        isolate(folder)
        (folder / "build").mkdir()
        library = driver.build(folder / "build")
        machine = Machine(folder, lambda: library)
        try:
            machine.cards(4)
            remember(machine)
            draw(machine, "history", "--totals", "--since", "7d")
            populate(machine)
            draw(machine, "status")
        finally:
            machine.close()


if __name__ == "__main__":
    main()
