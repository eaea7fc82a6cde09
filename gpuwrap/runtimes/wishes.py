"""Settle a launch's request from gpuwrap's settings, its GPU flags and its wish.

A line can name cards without demanding them: by the container's own lists, by device nodes, or by a
GPU flag beside a count. That is a *wish*. The job gets those cards if they are free, else others.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import takewhile
from typing import NamedTuple

from gpuwrap.console import quoted
from gpuwrap.errors import Refusal
from gpuwrap.gpus import vendors, visibility
from gpuwrap.gpus.device import CUDA_LIST, label_prefix
from gpuwrap.runtimes import env_files, gpu_flags
from gpuwrap.runtimes.gpu_flags import GpuFlag
from gpuwrap.runtimes.spec import LISTS, GpuSpec
from gpuwrap.settings.request import DEFAULT, Request


class Settled(NamedTuple):
    request: Request
    is_wished: bool = False
    """Whether the size comes from a wish. If so, a smaller pool reduces it."""
    note: str = ""
    """A line for the user, if the grant will not follow one of the container's lists."""


class _List(NamedTuple):
    """One step in the container's choice of cards. Its indices count the previous step's cards."""

    words: str
    names: tuple[str, ...]
    is_own: bool = True
    """False for a copy of one of the caller's lists, which only passes the pool along."""
    index_prefix: str = ""
    """Put before one of its indices, this makes a card's label, such as amd:0."""


def settle(
    spec: GpuSpec, given: Request | None, default: Request, callers: Iterable[Mapping[str, str]]
) -> Settled:
    """Choose among `given`, from -n or an engine, the spec's GPU flags, its wish and `default`.

    `callers` are the environments that may hold the pool.
    """
    pools = {_entries(each[name]) for each in callers for name in LISTS if name in each}
    selecting = _selecting(spec, pools)
    flags = spec.request
    if flags and flags.named:
        wish = GpuFlag(flags.origin, names=flags.named) if given else None
    else:
        wish = _wish(spec, selecting, pools)

    request = given or flags or default
    if wish and request.size != 0 and not request.named:
        if len(wish.names) > visibility.MOST_ENTRIES:
            raise Refusal(f"{wish.words} has more than {visibility.MOST_ENTRIES} entries")
        request = request._replace(preferred=wish.names, preferred_by=wish.words)
        if given or flags:
            return Settled(request)
        return Settled(request._replace(origin=wish.words, size=len(wish.names), most=0), True)
    if given or not selecting or not (last := selecting[-1]).is_own:
        return Settled(request)
    if not last.names:
        return Settled(request, note=f"{last.words} gives way; for no GPU, use gpuwrap -n 0")
    if flags and not _selects_all(last.names, flags):
        return Settled(request, note=f"{last.words} gives way to {flags.origin}")
    return Settled(request)


def within_grant(spec: GpuSpec, environment: Mapping[str, str]) -> GpuSpec:
    """For a container that borrows its job's cards, turn any wish into its request.

    A wish for as many cards as the job holds means all of them, whichever cards it names.
    """
    granted = _entries(environment.get("GPUWRAP_GRANTED", ""))
    request, _, note = settle(spec, None, DEFAULT, [environment])
    names, words = request.preferred, request.preferred_by
    if note:  # Its list takes some of the cards of a GPU flag.
        last, cards = _selecting(spec, set())[-1], request.named or granted
        if _are_positions(last.names, len(cards)):
            names, words = tuple(cards[int(at)] for at in last.names), last.words
    if names and len(names) != len(granted):
        spec = spec._replace(request=Request(words, share=None, named=names))
    return spec._replace(nodes=None, lists={})


def hides_every_card(spec: GpuSpec) -> bool:
    """Whether the container's own lists leave its programs no card."""
    return any(not each.names for each in _selecting(spec, set()))


def _wish(spec: GpuSpec, selecting: list[_List], pools: set[tuple[str, ...]]) -> GpuFlag | None:
    """Follow the lists from the cards that are attached to those that the program would use."""
    attached = _attached(spec, pools, is_selected=bool(selecting))
    steps = [attached, *selecting] if attached else selecting
    if not any(step.is_own for step in steps) or not all(step.names for step in steps):
        return None
    count = spec.request.size if spec.request else None
    if count and not attached and _are_positions(steps[0].names, count):
        return None  # They count the cards of `--gpus 2`, whichever those are.

    first, *later = steps
    chosen = [first.index_prefix + each if each.isdecimal() else each for each in first.names]
    for step in later:
        if _are_positions(step.names, len(chosen)):
            chosen = [chosen[int(each)] for each in step.names]
    words = " and ".join(step.words for step in steps if step.is_own)
    return GpuFlag(words, names=tuple(chosen))


def _attached(spec: GpuSpec, pools: set[tuple[str, ...]], *, is_selected: bool) -> _List | None:
    """The cards that a toolkit's list or device nodes would put in the container."""
    name = vendors.get(spec.vendor).toolkit_list
    text = env_files.bare(spec.lists.get(name, ""))
    if (listed := gpu_flags.from_variable(name, text)) and listed.names:
        names = (each for entry in listed.names for each in gpu_flags.spelled_out(entry))
        return _List(listed.words, tuple(dict.fromkeys(names)), _entries(text) not in pools)
    # Beside `--gpus all`, a list counts every card and not just the nodes.
    if spec.nodes and not (spec.for_all and is_selected):
        return _List(spec.nodes.words, spec.nodes.names)
    return None


def _selecting(spec: GpuSpec, pools: set[tuple[str, ...]]) -> list[_List]:
    """The lists that programs in the container obey, in the order in which they apply."""
    found = {name: _entries(text) for name, text in spec.lists.items()}
    vendor = vendors.get(spec.vendor or _vendor_of(found))
    return [
        _List(
            f"{name}={quoted(spec.lists[name])}",
            found[name],
            found[name] not in pools,
            label_prefix(vendor.name),
        )
        for name in vendor.obeyed_lists(found)
        if name in found and found[name] != ("all",)
    ]


def _vendor_of(lists: dict[str, tuple[str, ...]]) -> str:
    """The vendor on this machine whose list the container has. CUDA's list does not count."""
    for name in vendors.possible():
        if any(lists.get(each) for each in vendors.get(name).lists if each != CUDA_LIST):
            return name
    return ""


def _entries(text: str) -> tuple[str, ...]:
    """A list's cards, once each. As in CUDA, it ends at an entry such as -1."""
    entries = visibility.entries(env_files.bare(text))
    if [each.lower() for each in entries] == ["all"]:
        return ("all",)
    names = takewhile(lambda each: not re.fullmatch("(?i)|-[0-9]+|none|void", each), entries)
    return tuple(dict.fromkeys(str(int(n)) if visibility.INDEX.fullmatch(n) else n for n in names))


def _are_positions(names: tuple[str, ...], count: int) -> bool:
    return set(names) <= set(map(str, range(min(count, visibility.MOST_ENTRIES))))


def _selects_all(names: tuple[str, ...], flags: Request) -> bool:
    """Whether a list takes every card of the GPU flags, by position or by repeating their names."""
    count = len(flags.named) or flags.size or 0
    return all(str(at) in names for at in range(count)) or set(names) == set(flags.named)
