"""How the screens write figures, dates and cards. Nothing here loads `rich`."""

import re
import time
from collections.abc import Iterable

from gpuwrap import phrases
from gpuwrap.gpus.device import Device
from gpuwrap.settings.units import GIB, MIB

UNKNOWN = "?"


def memory(size: int | None) -> str:
    """A size for a table, in the form that --memory takes: 512M, 3.9G."""
    if size is None:
        return UNKNOWN
    return f"{round(size / GIB, 1):g}G" if size >= GIB else f"{round(size / MIB)}M"


def hours(figure: float | None, decimals: int = 2) -> str:
    return UNKNOWN if figure is None else f"{figure:,.{decimals}f}"


def percent(figure: float | None) -> str:
    return UNKNOWN if figure is None else f"{figure:.0f}%"


def duration(milliseconds: float) -> str:
    return phrases.duration(milliseconds / 1000)


def date(milliseconds: int, *, seconds: bool = False) -> str:
    form = "%Y-%m-%d %H:%M:%S" if seconds else "%Y-%m-%d %H:%M"
    return time.strftime(form, time.localtime(milliseconds / 1000))


def labels(devices: Iterable[Device], cards: Iterable[str]) -> dict[str, str]:
    """By UUID, the label of each of today's `devices`, and then of those `cards` that are gone."""
    present = {device.uuid: device.label for device in devices if device.uuid}
    gone = sorted(set(cards) - present.keys())
    return present | {card: re.sub("^(GPU|MIG)-(.{8}).*", r"\2", card) for card in gone}


def card_list(cards: Iterable[str], devices: Iterable[Device]) -> str:
    """These cards by their labels, in the machine's order: `0-3,6`."""
    wanted = set(cards)
    return phrases.runs(label for card, label in labels(devices, wanted).items() if card in wanted)


def grant(cards: dict[str, float], devices: Iterable[Device]) -> str:
    """A job's cards, with its share of them if that is less than all: `0.25 of 0`."""
    share, listed = min(cards.values(), default=1), card_list(cards, devices)
    return listed if share == 1 else f"{phrases.share(share)} of {listed}"
