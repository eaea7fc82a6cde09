"""The timeline of `gpuwrap history`: a row for each card, with a letter for the user who had it."""

import string
import time
from collections import defaultdict
from itertools import cycle

from rich.text import Text

from gpuwrap.phrases import duration
from gpuwrap.reports import user_name
from gpuwrap.reports.history_data import History
from gpuwrap.reports.history_rows import PastLease
from gpuwrap.reports.terminal import Screen, text

_COLOURS = "cyan", "yellow", "magenta", "green", "blue", "red"
_MOST_USERS = 12  # Any further users share the mark +.
_LONGEST_LABEL = 12
_SHORTEST_COLUMN_MS = 1000

_Held = dict[str, dict[int, list[float]]]
"""By card and by user, the part of each column's time for which that user held that card."""


def draw(screen: Screen, history: History, labels: dict[str, str], uids: list[int]) -> None:
    """`labels` has the cards to show, by UUID. `uids` has the users, the heaviest first."""
    margin = min(max(map(len, ["GPU", *labels.values()])), _LONGEST_LABEL) + 2
    columns, leases = screen.width - margin, history.leases
    start = history.since or min(lease.started for lease in leases)
    end = history.now if history.until is None else min(history.until, history.now)
    start = min(start, end - columns * _SHORTEST_COLUMN_MS)
    step = (end - start) / columns
    held, marks = _held(leases, start, step, columns), _marks(uids)

    screen.say("GPU".ljust(margin) + _axis(start, step, columns), "bold")
    for card, label in labels.items():
        row = text(label)
        row.truncate(margin - 2, overflow="ellipsis", pad=True)
        row.append("  ")
        for column in range(columns):
            if parts := {uid: times[column] for uid, times in held[card].items() if times[column]}:
                letter, colour = marks.get(max(parts, key=parts.__getitem__), ("+", ""))
                row.append(letter if sum(parts.values()) >= 0.5 else letter.lower(), colour)
            else:
                row.append("·" if screen.unicode else ".", "dim")
        screen.say(row)

    key = [text(f"{letter}={user_name(uid)}", colour) for uid, (letter, colour) in marks.items()]
    if any(uid not in marks for by_user in held.values() for uid in by_user):
        key.append(text("+=others"))
    screen.say(Text("  ").join(key), indent=margin)
    length = duration(step / 1000)
    screen.say(f"A column is {length}; lower case is less than half used.", "dim", margin)


def _marks(uids: list[int]) -> dict[int, tuple[str, str]]:
    """A letter and a colour for each user. The letter is from the user's name, if one is free."""
    marks: dict[int, tuple[str, str]] = {}
    for uid, colour in zip(list(dict.fromkeys(uids))[:_MOST_USERS], cycle(_COLOURS)):
        free = set(string.ascii_uppercase) - {letter for letter, _ in marks.values()}
        letters = user_name(uid).removeprefix("uid ").upper() + string.ascii_uppercase
        marks[uid] = next(each for each in letters if each in free), colour
    return marks


def _held(leases: list[PastLease], start: int, step: float, columns: int) -> _Held:
    held: _Held = defaultdict(lambda: defaultdict(lambda: [0.0] * columns))
    for lease in leases:
        left = (lease.started - start) / step if lease.started > start else 0.0
        right = (lease.ended - start + 1) / step
        column = int(left)
        while column < right and column < columns:
            edge = column + 1
            part = (right if right < edge else edge) - left
            for card, share in lease.cards.items():
                held[card][lease.uid][column] += part * share
            left = column = edge
    return held


def _axis(start: int, step: float, columns: int) -> str:
    days = step * columns / 86_400_000
    form = "%Y-%m-%d" if days > 180 else "%b %d %H:%M" if days > 1 else "%H:%M:%S"
    axis = ""
    for column in range(0, columns - 12, 16):
        moment = time.localtime((start + column * step) / 1000)
        axis = axis.ljust(column) + "|" + time.strftime(form, moment)
    return axis
