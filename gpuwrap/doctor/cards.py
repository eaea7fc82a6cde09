"""Check the driver, the pool and the request. Each vendor adds its own checks, in `diagnose`."""

from collections import Counter
from collections.abc import Iterator

from gpuwrap import phrases
from gpuwrap.acquire.node_view import NodeView
from gpuwrap.acquire.waiting import Waiting, new_caller
from gpuwrap.acquire.want import from_settings
from gpuwrap.console import QUIET, Console
from gpuwrap.errors import Refusal
from gpuwrap.finding import Finding, error, ok, refused, warning
from gpuwrap.gpus.device import Node
from gpuwrap.gpus.pool import Pool
from gpuwrap.gpus.table import VENDORS
from gpuwrap.ledger.snapshot import Snapshot
from gpuwrap.phrases import gpus
from gpuwrap.placement.matching import Impossible
from gpuwrap.settings.units import show_version
from gpuwrap.settings.values import Settings


def driver(node: Node) -> Iterator[Finding]:
    if not node.vendors:
        yield warning(
            "this machine has no GPU driver, so the pool's entries are only names",
            f"To use real GPUs, install the driver of {' or '.join(VENDORS)}.",
        )
        return
    models = Counter(device.model or "unnamed" for device in node.devices if not device.fault)
    facts = [
        " ".join([" and ".join(node.vendors), node.driver]).strip(),
        *([f"CUDA {show_version(node.cuda)}"] if node.cuda else []),
        *(f"{count} x {model}" for model, count in models.items()),
    ]
    yield ok(", ".join(facts))
    for device in node.devices:
        if device.fault:
            yield warning(
                f"GPU {device.label} is skipped: {device.fault}",
                "See `nvidia-smi -q` and the kernel's log. A lost GPU needs a reset or a reboot.",
            )


def pool(allowed: Pool, snapshot: Snapshot, settings: Settings) -> Iterator[Finding]:
    if allowed.cut:
        yield warning(allowed.cut, "Correct the list, or name the GPUs with --pool.")
    if not allowed.usable:
        can_do_without = settings.optional or (settings.request or settings.fallback).size == 0
        kind = warning if can_do_without else error
        yield kind(f"no usable GPU: the pool is {allowed.source}", allowed.remedy)
        return
    labels = phrases.runs(device.label for device in allowed.usable)
    yield ok(f"{gpus(len(allowed.usable))} ({labels}), from {allowed.source}")
    for device in allowed.usable:
        if drain := snapshot.drains.get(device.uuid):
            yield warning(
                f"GPU {device.label} is drained: {drain.reason or 'no reason was given'}",
                f"When it is fit for use: gpuwrap resume {device.label}",
            )


def request(settings: Settings) -> Iterator[Finding]:
    """Whether a launch with these settings could ever be served, by a launch's own reasoning."""
    asked = settings.request or settings.fallback
    if asked.size == 0:
        yield ok(f"{asked.origin} runs jobs without a GPU")
        return
    try:
        trial = settings._replace(dry_run=True)
        waiting = Waiting(new_caller("doctor"), trial, Console(QUIET))
        need = NodeView([from_settings(trial)], waiting).need
    except Refusal as refusal:
        finding = refused(refusal, "Ask for less.")
        runs_anyway = settings.optional and isinstance(refusal, Impossible)
        yield finding.excused() if runs_anyway else finding
    else:
        yield ok(f"a launch asks for {need.describe()}, which the pool can give")
