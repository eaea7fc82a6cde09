"""`gpuwrap status`: the cards, who holds them and who waits."""

import os
import time
from contextlib import suppress

from gpuwrap import console
from gpuwrap.cli import settings
from gpuwrap.cli.commands import Call
from gpuwrap.console import printable
from gpuwrap.devices import pool, probe
from gpuwrap.devices.model import Device
from gpuwrap.errors import Refusal
from gpuwrap.ledger import folder, recovery, strangers
from gpuwrap.ledger.book import Holding, Ledger, Page
from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Caller
from gpuwrap.ledger.strangers import Occupant
from gpuwrap.request import WHOLE, show_share
from gpuwrap.system.processes import user_name


def run(call: Call) -> None:
    environment = call.environment
    chosen = settings.gather(call.given, environment)
    node = probe.discover()
    allowed = pool.resolve(node, environment, chosen.pool)
    page = _read(folder.locate(environment), environment)

    # Leases may hold cards that this caller cannot see, or stand-ins that it has not named.
    devices = list(node.devices if node.vendors else allowed.devices)
    mentioned = {card for lease in page.leases for card in lease.cards}
    devices += map(Device, sorted(mentioned - {device.uuid for device in devices}))

    unleased = strangers.among(strangers.identify(node.uses, page.leases), page.leases)
    loads, tolerance = strangers.loads(unleased), chosen.tolerance
    busy = [each for each in unleased if tolerance is not None and loads[each.card] > tolerance]

    rows = [row for device in devices for row in _card_rows(device, allowed, page, busy)]
    lines = _table(["GPU", "MODEL", "STATE", "USER", "PID", "PROGRAM", "FOR", "LEASE"], rows)
    lines += ["", f"The pool is {allowed.source}."]
    lines += [
        f"Lease {holding.lease.caller.id} stays held because {holding.verdict.why}."
        for holding in page.holdings
        if holding.verdict.state is State.UNSURE
    ]
    lines += [f"GPU {each.label} is unusable: {each.fault}." for each in devices if each.fault]
    if page.queue:
        header = ["QUEUE", "WANTS", "STATE", "USER", "PID", "PROGRAM", "FOR"]
        lines += ["", *_table(header, _queue_rows(page))]
    console.report("\n".join(map(printable, lines)))
    if page.damage:
        raise page.damage[0]


def _read(path: str, environment: dict[str, str]) -> Page:
    if not os.path.lexists(path):
        return Page.blank()
    ledger = Ledger(folder.Folder(path, create=False))
    page = ledger.read()
    remaining = recovery.investigate(ledger, page.holdings, environment)
    if len(remaining) < len(page.holdings):
        # Perhaps nobody else can ask that runtime. The report needs neither the lock nor to write.
        with suppress(Refusal), ledger.locked(deadline=0):
            ledger.wake(ledger.sweep())
    return page._replace(holdings=remaining)


def _card_rows(
    device: Device, allowed: pool.Pool, page: Page, busy: list[Occupant]
) -> list[list[str]]:
    card = [device.label, device.model or "-"]
    holdings = [holding for holding in page.holdings if device.uuid in holding.lease.cards]
    users = [_holder(holding, device) for holding in holdings]
    users += [_stranger(each) for each in busy if each.card == device.uuid]
    if users:
        return [[*card, *user] for user in users]
    if device.fault or page.damage:
        return [[*card, "unusable" if device.fault else "unknown"]]
    return [[*card, "free" if device in allowed.devices else "not in pool"]]


def _holder(holding: Holding, device: Device) -> list[str]:
    lease = holding.lease
    state = "unsure" if holding.verdict.state is State.UNSURE else "held"
    if (share := lease.cards[device.uuid]) < WHOLE:
        state += f" {show_share(share)}"
    caller = lease.caller
    if lease.container and lease.container.process and not caller.process.life().alive:
        caller = caller._replace(process=lease.container.process)
    return [state, *_who(caller, lease.since), caller.id]


def _stranger(stranger: Occupant) -> list[str]:
    user = "?" if stranger.uid is None else user_name(stranger.uid)
    return ["stranger", user, str(stranger.pid or "?"), stranger.name or "?"]


def _queue_rows(page: Page) -> list[list[str]]:
    return [
        [
            str(place),
            waiter.need.describe(),
            "stopped" if waiter.caller.id in page.stopped else "waiting",
            *_who(waiter.caller, waiter.since),
        ]
        for place, waiter in enumerate(page.queue, start=1)
    ]


def _who(caller: Caller, since: int) -> list[str]:
    seconds = max(0, (time.time_ns() - since) // 10**9)
    return [user_name(caller.uid), str(caller.process.pid), caller.program[:24], _age(seconds)]


def _age(seconds: int) -> str:
    for unit, size, part, step in ("d", 86400, "h", 3600), ("h", 3600, "m", 60), ("m", 60, "s", 1):
        if seconds >= size:
            return f"{seconds // size}{unit}{seconds % size // step:02}{part}"
    return f"{seconds}s"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    cells = [list(map(printable, row)) for row in [header, *rows]]
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in range(len(header))]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
