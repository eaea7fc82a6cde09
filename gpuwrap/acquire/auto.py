"""The caller's side of `--memory auto`. The snapshot applies the estimates, for every planner."""

import os
import time
from collections.abc import Sequence
from zlib import crc32

from gpuwrap import phrases
from gpuwrap.acquire.waiting import booked_user
from gpuwrap.console import Console
from gpuwrap.ledger import estimates, files, recovery
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.files import Kind
from gpuwrap.ledger.ledger import Ledger
from gpuwrap.ledger.records import Lease
from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.values import Settings

_KEEPER_SECONDS = 2


def with_kind(caller: Caller, settings: Settings, image: str, words: Sequence[str]) -> Caller:
    """Have a call learn from its user's jobs of the same name and image, if it asks for that."""
    if settings.memory != "auto":
        return caller
    name = phrases.process_name(caller.task) if caller.task else caller.title()
    kind = crc32(ascii([booked_user(settings.environment), name, image]).encode())
    # Everyone can read this, so it has too few bits to give away a secret among the words.
    key = crc32(ascii(caller.task or [*words, os.path.realpath("/proc/self/cwd")]).encode()) >> 16
    return caller._replace(kind=f"{kind:08x}", retry_key=f"{key:04x}")


def await_earlier_try(ledger: Ledger, caller: Caller) -> None:
    """If this may be the retry of a job that has only just ended, let its keeper record how."""
    with ledger.folder.explained():
        listed = files.parse(ledger.folder.names())
        leases = [ledger.find(e.id, e.kind) for e in listed if e.kind in (Kind.LEASE, Kind.ENDED)]
        ending = [
            lease.id
            for lease in leases
            if lease
            and lease.is_packed
            and (lease.caller.kind, lease.caller.retry_key) == (caller.kind, caller.retry_key)
            and (not lease.container or lease.container.is_attached)
            and not lease.caller.life().alive
        ]
        recovery.await_keepers(ledger, ending, time.monotonic() + _KEEPER_SECONDS)


def describe(ledger: Ledger, lease: Lease, console: Console) -> None:
    """Say so if a job is packed, or if it is not because packing may have failed it before."""
    estimate = estimates.read(ledger.folder).of(lease.caller.kind)
    if lease.is_packed:
        share = phrases.share(min(lease.cards.values()) / WHOLE)
        console.note(
            f"--memory auto gives this job {share} of a GPU, by what earlier ones used;"
            " if it fails, packing may be the cause, and its retry gets a whole GPU"
        )
    elif lease.cards and estimates.retried(estimate, lease.caller, lease.since - lease.waited):
        line = "this retry gets a whole GPU, since packing may be the cause of its earlier failure"
        console.note(line)
        console.relay(line)
