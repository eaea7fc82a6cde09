"""Cards that can talk to each other quickly are granted together."""

from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rig.driver import card, uuid
from rig.machine import SHOW

from gpuwrap.gpus.device import LINKED
from gpuwrap.placement.choice import choose
from gpuwrap.placement.need import Candidate, Need
from gpuwrap.settings.request import WHOLE


def granted(machine, *options):
    indices = {uuid(index): index for index in range(64)}
    return [indices[each] for each in machine.output(*options, "exec", *SHOW).split(",")]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("-n2", [2, 5]),
        ("-n2 --pool=0,1,3,4", [1, 3]),
        ("-n2 --pool=0,1,4", [0, 4]),
        ("-n3 --pool=0,1,3,4,5", [1, 3, 5]),
        ("-n2 --pool=5,0,2", [5, 2]),
    ],
    ids=["NVLink", "a switch", "a socket", "three on a socket", "in the pool's order"],
)
def test_links_come_first_and_then_the_nearest_ancestor(machine, options, expected):
    links, switches = {2: 1, 5: 1}, {1: 1, 3: 1}
    machine.cards(
        [card(i, nvlink=links.get(i), switch=switches.get(i), socket=i % 2) for i in range(6)]
    )
    assert granted(machine, *options.split()) == expected


def test_single_cards_leave_linked_pairs_whole(machine):
    machine.cards([card(i, nvlink=link) for i, link in enumerate([1, 2, 1, 2, None])])
    assert [machine.hold().granted for _ in range(3)] == [uuid(4), uuid(0), uuid(2)]
    assert granted(machine, "-n2") == [1, 3]


def test_on_64_cards(machine):
    machine.cards([card(i, nvlink=i % 8, switch=i % 4, socket=i % 2) for i in range(64)])
    assert machine.hold().granted == uuid(0)
    assert granted(machine, "-n7") == list(range(8, 64, 8))
    assert granted(machine, "-n8") == list(range(1, 64, 8))
    assert granted(machine, "-n16") == list(range(1, 64, 4))
    assert len(granted(machine, "-n1-64")) == 63


@settings(max_examples=40)
@given(st.lists(st.integers(0, 7), min_size=2, max_size=64), st.data())
def test_a_fully_linked_set_is_found_wherever_one_is_free(islands, data):
    def distances(one):
        return "".join(str(LINKED if one == other else 5) for other in islands)

    cards = tuple(Candidate(str(at), distances=distances(one)) for at, one in enumerate(islands))
    free = sorted(data.draw(st.sets(st.sampled_from(range(len(islands))), min_size=2)))
    size = data.draw(st.integers(2, len(free)))
    rooms = dict.fromkeys(free, WHOLE)
    chosen = choose(Need(size, size, cards), rooms, rooms)
    assert len(set(chosen)) == size and set(chosen) <= set(free)
    largest = max(map([islands[at] for at in free].count, islands))
    assert all(islands[a] == islands[b] for a, b in combinations(chosen, 2)) == (largest >= size)
