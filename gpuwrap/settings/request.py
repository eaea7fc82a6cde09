"""What a launch asks for, and how people write it."""

import re
from collections.abc import Iterable
from typing import Annotated, NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.settings import units
from gpuwrap.settings.units import Version

Share = Annotated[int, range(1, 10**15 + 1)]
"""A part of one card, as an integer: WHOLE is all of it."""

# So large that rounding down the share for --memory loses less than one byte.
WHOLE: Share = 10**15
PRIORITIES = "low", "normal", "high"
NORMAL_PRIORITY = PRIORITIES.index("normal")
MONITOR = "monitor"
LONGEST_NAME = 200
_SMALLEST = WHOLE // 1000
_LONGEST = 500

_COUNT_HINT = (
    "Give a count (2), a range (1-4), a share (0.25 or 250m), a model and count (p100:1),"
    " all, monitor, or 0 for none."
)


class Part(NamedTuple):
    """What one container of a project asks for, once its request has been matched to the pool."""

    least: int
    most: int
    shares: dict[str, Share]
    """By UUID, what it would take of each card that could serve it."""
    preferred: tuple[str, ...] = ()

    def is_met_by(self, cards: dict[str, Share]) -> bool:
        return self.least <= len(cards) <= self.most and cards.items() <= self.shares.items()


class Request(NamedTuple):
    """How much is asked for."""

    origin: str
    """How the user wrote the request, to quote in messages."""
    size: int | None = 1
    """The fewest cards that will do. None asks for the whole pool."""
    most: int = 0
    """The top of a range such as 1-4, or 0 if this is no range."""
    share: Share | None = WHOLE
    """The part of each card. None is a whole card, or all of an enclosing lease's share."""
    named: tuple[str, ...] = ()
    """Cards that the command demands, as it spelled them. They replace the size."""
    model: str = ""
    """The model named in Slurm's spelling of a request: p100 in gpu:p100:1."""
    shares: tuple[tuple[str, Share], ...] = ()
    """The share of each card by UUID, to start a container whose cards were fixed at creation."""
    preferred: tuple[str, ...] = ()
    """Cards to take if they are free and in the pool, as the command spelled them."""
    preferred_by: str = ""
    """How the user wrote the preferred cards, to quote in messages."""
    is_monitor: bool = False
    """Whether the job is to see every card, though it holds none. Its size is 0."""


class Capability(NamedTuple):
    """A required compute capability: a minimum, or an `exact` set."""

    versions: tuple[Version, ...]
    exact: bool

    def admits(self, version: Version) -> bool:
        return version in self.versions if self.exact else version >= self.versions[0]

    def show(self) -> str:
        comma = "," if self.exact and len(self.versions) == 1 else ""
        return ",".join(map(units.show_version, self.versions)) + comma


class Criteria(NamedTuple):
    """What each card must be."""

    models: tuple[str, ...] = ()
    capability: Capability | None = None
    cuda: Version | None = None
    memory: int = 0
    vendor: str = ""
    """The vendor that the command's flags suggest. It is ignored if the pool has no such card."""


DEFAULT = Request("the default request", share=None)


def parse_count(text: str, origin: str) -> Request:
    """Read `-n`: an amount, with or without Slurm's GRES spelling around it."""
    word = re.sub(r"\s*([-:,=])\s*", r"\1", text.strip().lower())
    model, amount = _from_gres(word) if len(word) <= _LONGEST else ("", "")
    request = _amount(amount, f"{origin} {word}")
    if request is None or (model and not words_of(model)):
        several = re.fullmatch("[0-9]+(,[0-9]+)+", word)
        pool = "\nTo choose among particular GPUs, use --pool." if several else ""
        raise Refusal(f"{origin}: {quoted(text)} is not a number of GPUs", _COUNT_HINT + pool)
    return request._replace(model=model)


def parse_models(text: str, origin: str) -> tuple[str, ...]:
    models = tuple(_listed(text, origin))
    if not all(map(words_of, models)):
        raise Refusal(
            f"{origin}: {quoted(text)} is not a list of models",
            "Give words of a GPU's name, with commas between alternatives: a100,h100.",
        )
    return models


def parse_capability(text: str, origin: str) -> Capability:
    """As in CWL, one value is a minimum and a list is the exact set. `8.0,` is a list."""
    exact = "," in text
    entries = _listed(text, origin)
    # Refuse `8,6`, which may have a decimal comma, and `80`, which probably means sm_80.
    parsed = [units.parse_version(entry) for entry in entries if "." in entry or not exact]
    versions = tuple(each for each in parsed if each and 0 < each[0] < 20 and each[1] < 10)
    if len(versions) != len(entries):
        raise Refusal(
            f"{origin}: {quoted(text)} is not a compute capability",
            "Give a minimum such as 8.0, or the exact set, such as 7.0,8.6.",
        )
    return Capability(versions, exact)


def parse_cuda_version(text: str, origin: str) -> Version:
    if version := units.parse_version(text):
        return version
    raise Refusal(f"{origin}: {quoted(text)} is not a CUDA version", "Give one such as 12.2.")


def parse_time(text: str, origin: str) -> float:
    """The seconds that a job expects to run. As in Slurm and CWL, 0 states no time."""
    if (seconds := units.parse_duration(text, origin)) > units.YEAR:
        raise Refusal(f"{origin}: {quoted(text)} is more than a year", "For no end, give 0.")
    return seconds


def parse_name(text: str, origin: str) -> str:
    if len(name := text.strip()) > LONGEST_NAME:
        raise Refusal(f"{origin} is longer than {LONGEST_NAME} characters", "Shorten it.")
    return name


def parse_priority(text: str, origin: str) -> int:
    if (word := text.strip().lower()) not in PRIORITIES:
        raise Refusal(f"{origin}: {quoted(text)} is not a priority", "Give low, normal or high.")
    return PRIORITIES.index(word)


def total(grants: Iterable[dict[str, Share]]) -> dict[str, Share]:
    """What several grants take of each card, together."""
    found: dict[str, Share] = {}
    for cards in grants:
        found |= {card: found.get(card, 0) + share for card, share in cards.items()}
    return found


def words_of(name: str) -> list[str]:
    """The words of a model's name. A MIG profile such as 3g.40gb is one word."""
    return re.findall(r"[a-z0-9]+(?:\.[a-z0-9]+)*", name.lower())


def show_share(share: Share) -> str:
    """Rounded down to six places, so that a job that keeps to it stays within its share."""
    return f"{share // (WHOLE // 10**6) / 10**6:.6f}".rstrip("0").rstrip(".")


def _listed(text: str, origin: str) -> list[str]:
    if len(text := text.strip(", \r\n")) > _LONGEST:
        raise Refusal(f"{origin} is longer than {_LONGEST} characters", "Name fewer.")
    return [entry.strip() for entry in text.split(",")]


def _from_gres(word: str) -> tuple[str, str]:
    """The model and amount in `2`, `p100:2`, `gpu:p100:2` or `gres/gpu=2,lscratch:50`."""
    # Slurm's own output adds such remarks as (IDX:0,2).
    entries = re.sub(r"\([^()]*\)", "", word).strip(",").split(",")
    fields = [re.split("[:=]", re.sub("^gres[:/]", "", entry)) for entry in entries]
    gpus = [each[1:] for each in fields if each[0] == "gpu"]
    # Slurm's accounting gives the total as well: gres/gpu=2,gres/gpu:p100=2.
    totals = [each[1:] for each in gpus if len(each) == 2]
    match [each for each in gpus if not each or each not in totals], fields:
        case [[]], _:
            return "", "1"
        case [[one]], _:
            is_amount = re.fullmatch(r"[0-9.+-]*m?|all", one)
            return ("", one) if is_amount else (one, "1")
        case ([[model, amount]], _) | ([], [[model, amount]]) if model and not _is_index(model):
            return model, amount
        case [], [[amount]]:
            return "", amount
    return "", ""


def _is_index(word: str) -> bool:
    """In `0:1` the user means a MIG slice, but in `2080:1` a model."""
    return word.isdigit() and len(word) < 3


def _amount(word: str, origin: str) -> Request | None:
    if word == "all":
        return Request(origin, None, share=None)
    if word in ("none", MONITOR):
        return Request(origin, 0, is_monitor=word == MONITOR)
    if found := re.fullmatch("([0-9]{1,9})-([0-9]{1,9})", word):
        least, most = map(int, found.groups())
        return Request(origin, least, most) if 0 < least <= most else None
    if not (found := re.fullmatch(rf"\+?({units.NUMBER}) ?(m?)", word)):
        return None
    parts = units.scale(found[1], WHOLE // 1000 if found[2] else WHOLE)
    if parts >= WHOLE or not found[1].strip("0."):
        return Request(origin, -(-parts // WHOLE))  # Rounded up to whole cards.
    return Request(origin, share=parts) if parts >= _SMALLEST else None
