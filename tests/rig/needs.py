"""Requests on a node of six cards of two models, for the tests of placement."""

from gpuwrap.gpus.device import LINKED, NVIDIA, Device, Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.placement.matching import Impossible, Match
from gpuwrap.settings.request import Criteria, parse_count
from gpuwrap.settings.units import GIB

CARDS = (
    *(Device(f"k{i}", i, "Tesla K80", memory=12 * GIB) for i in range(2)),
    *(Device(f"p{i}", i, "Tesla P100", memory=16 * GIB, shareable=i != 5) for i in range(2, 6)),
)
NODE = Node(CARDS, (NVIDIA,), None, {("p2", "p4"): LINKED, ("k0", "k1"): 1}, {}, {})
SPECS = [
    "1",
    "1",
    "2",
    "4",
    "all",
    "1-3",
    "2-6",
    "0.1",
    "0.25",
    "0.7",
    "k80:1",
    "p100:2",
    "p100:.5",
]


def need(spec, cards=CARDS, memory=0, parent=None):
    pool = Pool(tuple(cards), "")
    pool = pool.inside(parent.id, tuple(parent.cards)) if parent else pool
    match = Match(parse_count(spec, "-n"), Criteria(memory=memory), pool, NODE, parent)
    return match.need()._replace(tolerance=0)


def any_need(random, parent=None):
    """One that is possible."""
    cards = random.choice([CARDS, random.sample(CARDS, random.randint(1, 5))])
    try:
        return need(
            random.choice(SPECS), cards, random.choice([0, 0, 0, 4 * GIB, 13 * GIB]), parent
        )
    except Impossible:
        return any_need(random, parent)
