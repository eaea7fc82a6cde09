"""How long it takes to match a request and choose its cards, on a small node and a large one."""

import statistics
import timeit

from gpuwrap.gpus.device import LINKED, NVIDIA, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.placement.choice import choose
from gpuwrap.placement.matching import Match
from gpuwrap.settings.request import WHOLE, Criteria, parse_count
from gpuwrap.settings.units import GIB

RUNS = 50
CASES = {8: ["0.25", "1", "2", "4"], 64: ["0.25", "1", "2", "8", "32", "63"]}


def node(count: int) -> Node:
    """Linked groups of four cards, on two sockets."""
    cards = tuple(Device(f"GPU-{i}", i, "NVIDIA A100", memory=40 * GIB) for i in range(count))
    distances = {
        (one.uuid, other.uuid): LINKED if i // 4 == j // 4 else 5 + (i < count // 2 <= j)
        for j, other in enumerate(cards)
        for i, one in enumerate(cards[:j])
    }
    return Node(cards, (NVIDIA,), None, distances, {}, {})


def measure(idle: Node, spec: str) -> list[float]:
    """Milliseconds to match a request and to choose for it. An idle node has the most choice."""
    match = Match(parse_count(spec, "-n"), Criteria(), Pool(idle.devices, ""), idle)
    need = match.need()
    rooms = dict.fromkeys(range(len(idle.devices)), WHOLE)
    steps = match.need, lambda: choose(need, rooms, rooms)
    return [1000 * statistics.median(timeit.repeat(step, number=1, repeat=RUNS)) for step in steps]


if __name__ == "__main__":
    print("cards  request  matching   choice")
    for count, specs in CASES.items():
        for spec in specs:
            matching, choice = measure(node(count), spec)
            print(f"{count:5}  {spec:>7}  {matching:5.2f} ms  {choice:5.2f} ms")
