"""`gpuwrap status --json`. docs/formats.md promises these fields, so only add to them."""

import json
import math

from gpuwrap.ledger.liveness import State
from gpuwrap.ledger.records import Caller, Drain, Waiter
from gpuwrap.ledger.snapshot import LeaseStatus
from gpuwrap.ledger.strangers import GpuProcess
from gpuwrap.reports import plans, user_name, wait_reasons
from gpuwrap.reports.history_rows import Use
from gpuwrap.reports.plans import Planned
from gpuwrap.reports.status_data import CardStatus, NodeStatus
from gpuwrap.reports.wait_reasons import Reason
from gpuwrap.settings.request import PRIORITIES, WHOLE
from gpuwrap.settings.units import show_version

VERSION = 1

_Object = dict[str, object]


def render(now: NodeStatus, indent: int | None) -> str:
    waiting = zip(now.snapshot.queue, wait_reasons.of_queue(now), strict=True)
    document = {
        "version": VERSION,
        "host": now.host,
        "time": _seconds(now.time),
        "driver": now.node.driver or None,
        "cuda": now.node.cuda and show_version(now.node.cuda),
        "pool": now.pool.source,
        "devices": list(map(_device, now.cards)),
        "leases": [_lease(e, now) for e in now.snapshot.statuses if now.shows(e.lease.caller)],
        "queue": [
            _waiter(place, *pair)
            for place, pair in enumerate(waiting, start=1)
            if now.shows(pair[0].caller)
        ],
        "planned": list(map(_plan, plans.of(now))),
        "unleased": [
            {"runtime": e.runtime, "name": e.name, "devices": e.cards} for e in now.unleased
        ],
        "warnings": [*now.pool.warnings, *filter(None, [now.crash])],
        "errors": [fault.fault for fault in now.faults],
    }
    return json.dumps(document, indent=indent)


def _device(card: CardStatus) -> _Object:
    device = card.device
    return {
        "uuid": device.uuid or None,
        "label": device.label,
        "index": device.number,
        "parent": device.parent or None,
        "model": device.model or None,
        "in_pool": card.in_pool,
        "state": card.state,
        "held": card.held / WHOLE,
        "idle": card.idle,
        "memory_bytes": device.memory,
        "memory_used_bytes": card.memory_used,
        "utilization_percent": card.utilisation,
        "fault": device.fault or None,
        "drain": card.drain and _drain(card.drain),
        "leases": [status.lease.id for status in card.statuses],
        "strangers": list(map(_stranger, card.strangers)),
        "idle_seconds": card.idle_seconds and round(card.idle_seconds, 3),
    }


def _drain(drain: Drain) -> _Object:
    return {
        **_user(drain.uid),
        "reason": drain.reason,
        "since": _seconds(drain.since),
        "until": drain.until and _seconds(drain.until),
    }


def _plan(plan: Planned) -> _Object:
    return {
        "kind": plan.kind,
        "id": plan.id or None,
        **_user(plan.uid),
        "gid": plan.group,
        "devices": plan.cards,
        "since": _seconds(plan.since),
        "until": plan.until and _seconds(plan.until),
        "reason": plan.reason or None,
    }


def _stranger(stranger: GpuProcess) -> _Object:
    return {
        **_user(stranger.uid),
        "pid": stranger.pid or None,
        "program": stranger.name or None,
        "memory_bytes": None if math.isinf(stranger.memory) else int(stranger.memory),
    }


def _lease(status: LeaseStatus, now: NodeStatus) -> _Object:
    lease, verdict, has_keeper = status
    container = lease.container
    use = now.so_far[lease.id].use if lease.id in now.so_far else Use()
    return {
        **_caller(lease.caller),
        "name": lease.name,
        "pid": None if lease.is_reservation else status.process.pid,
        "kind": "reservation" if lease.is_reservation else "job",
        "devices": {uuid: share / WHOLE for uuid, share in lease.cards.items()},
        "container": container
        and {
            "runtime": container.runtime,
            "name": container.name or None,
            "pid": container.process and container.process.pid,
        },
        "within": lease.within,
        "since": _seconds(lease.since),
        "until": lease.until and _seconds(lease.until),
        "waited_seconds": _seconds(lease.waited),
        "expected_end": lease.summary.due and _seconds(lease.summary.due),
        "overdue": bool(lease.overdue_by(now.time)),
        "unsure": verdict.why if verdict.state is State.UNSURE else None,
        "survivor": status.survivor_name if verdict.survivor else None,
        "has_keeper": has_keeper,
        "requested_memory_bytes": lease.memory or None,
        "peak_memory_bytes": use.peak_memory,
        "mean_utilization_percent": use.utilization,
        "energy_joules": use.energy,
        "last_computed": use.last_computed and use.last_computed / 1000,
        "above_share": use.is_above_share,
        "other_devices": use.other_cards,
        "device_fault": use.card_fault or None,
        "packed": lease.is_packed,
        "gid": lease.group,
    }


def _waiter(place: int, waiter: Waiter, reason: Reason) -> _Object:
    need = waiter.need
    return {
        "place": place,
        **_caller(waiter.caller),
        "least": need.least,
        "most": need.most,
        "candidates": {each.uuid: each.share / WHOLE for each in need.candidates},
        "since": _seconds(waiter.since),
        "time_seconds": need.time and _seconds(need.time),
        "priority": PRIORITIES[need.priority],
        "expected_start": reason.start and _seconds(reason.start),
        "cause": reason.cause,
        "why": reason.text,
        "recent_use_gpu_seconds": round(reason.recent_use, 3),
        "limit": need.limit or None,
        "after": [{"job": e.job, "needs_success": e.needs_success} for e in waiter.after],
    }


def _caller(caller: Caller) -> _Object:
    return {
        "id": caller.id,
        **_user(caller.user),
        "pid": caller.process.pid,
        "program": caller.program,
        "name": caller.title(),
        "task": caller.task or None,
        "folder": caller.folder or None,
        "pipeline": caller.pipeline or None,
        "part_of": caller.part_of or None,
        "detached": caller.is_detached,
    }


def _user(uid: int | None) -> _Object:
    return {"user": None if uid is None else user_name(uid), "uid": uid}


def _seconds(nanoseconds: int) -> float:
    return nanoseconds // 10**6 / 1000
