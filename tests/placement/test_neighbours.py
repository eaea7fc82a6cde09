"""Whose card a share goes to."""

import pytest
from rig.history import History
from rig.needs import CARDS, need

SAME_MODEL = CARDS[2:5]


def place(history, asked, user):
    job = history.arrive(asked, user)
    history.settle()
    return list(history.running[job])


@pytest.mark.parametrize("own_share", ["0.1", "0.6"])
def test_a_share_joins_its_owners_then_takes_an_empty_card_and_then_joins_another_users(own_share):
    history = History()
    assert place(history, need("0.5", SAME_MODEL[:1]), user=1) == ["p2"]
    assert place(history, need(own_share, SAME_MODEL[2:]), user=2) == ["p4"]
    placed = [place(history, need("0.4", SAME_MODEL), user=2) for _ in range(4)]
    on_own = [["p4"]] * (2 if own_share == "0.1" else 1)
    assert placed == [*on_own, ["p3"], ["p3"], ["p2"]][:4]
