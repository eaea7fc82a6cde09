"""`gpuwrap status --prometheus`, for node_exporter's textfile collector.

No label holds a PID, a lease or a task: Prometheus would keep a time series for each new value.
Only the few jobs that go beyond their grants are named.
"""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric, generate_latest

from gpuwrap import phrases
from gpuwrap.console import printable
from gpuwrap.ledger.liveness import State
from gpuwrap.reports import user_name, wait_reasons
from gpuwrap.reports.status_data import STATES, NodeStatus, held_part
from gpuwrap.settings.request import WHOLE

GAUGES = {
    "driver_up": "1 if the GPU driver answered, or the machine has none.",
    "damaged_leases": "Lease records that cannot be read. Even one stops every launch.",
    "unsure_leases": "Leases that stay held because nothing shows that their work has ended.",
    "keeperless_leases": "Leases of jobs whose keeper has been killed, or has crashed.",
    "gpu_info": "Always 1. The labels describe the GPU.",
    "gpu_state": "1 for the state that the GPU is in, and 0 for the others.",
    "gpu_held_ratio": "The part of the GPU that leases and reservations hold.",
    "gpu_idle": "1 if the GPU is held but idle.",
    "gpu_idle_seconds": "How long the GPU has been held without computing.",
    "gpu_user_held_ratio": "The part of the GPU that a user holds.",
    "gpu_jobs_above_share": "Jobs on the GPU that have used more memory than their share.",
    "gpu_jobs_without_grant": "Jobs that have computed on the GPU, which they were not granted.",
    "gpu_strangers": "Processes without a lease that make the GPU busy.",
    "gpu_memory_bytes": "The GPU's total memory.",
    "gpu_memory_used_bytes": "The GPU's memory that is in use.",
    "gpu_utilization_ratio": "The part of the driver's last sample in which the GPU computed.",
    "user_held_gpus": "The GPUs that a user holds, with shares as fractions.",
    "user_waiters": "A user's launches in the queue.",
    "waiters": "Launches in the queue, by the main cause of their wait.",
    "longest_wait_seconds": "How long the oldest launch in the queue has waited.",
}

_Sample = tuple[str, dict[str, str], float | None]


class _Metrics(CollectorRegistry):
    """The library's `Gauge` will not do: it writes files if PROMETHEUS_MULTIPROC_DIR is set."""

    def __init__(self, now: NodeStatus) -> None:
        super().__init__()
        self._samples = [*_node(now), *_cards(now), *_users(now), *_incidents(now)]

    def collect(self) -> Iterator[Metric]:
        # Keyed by labels, since node_exporter drops a whole file that has one series twice.
        series: dict[str, dict[tuple[tuple[str, str], ...], float]] = {name: {} for name in GAUGES}
        for name, labels, value in self._samples:
            if value is not None:  # `printable` also spells out bytes that are not UTF-8.
                series[name][tuple((key, printable(labels[key])) for key in labels)] = value
        for name in filter(series.get, GAUGES):
            metric = Metric(f"gpuwrap_{name}", GAUGES[name], "gauge")
            for pairs, value in series[name].items():
                metric.add_sample(metric.name, dict(pairs), value)
            yield metric


def render(now: NodeStatus) -> str:
    return generate_latest(_Metrics(now)).decode().removesuffix("\n")


def _node(now: NodeStatus) -> Iterator[_Sample]:
    snapshot = now.snapshot
    yield "driver_up", {}, not now.driver_fault
    yield "damaged_leases", {}, len(snapshot.damage)
    yield "unsure_leases", {}, sum(each.verdict.state is State.UNSURE for each in snapshot.statuses)
    yield "keeperless_leases", {}, sum(each.lacks_keeper for each in snapshot.statuses)
    causes = Counter(reason.cause for reason in wait_reasons.of_queue(now))
    for cause in wait_reasons.CAUSES:
        yield "waiters", {"cause": cause}, causes[cause]
    waits = (now.seconds_since(waiter.since) for waiter in snapshot.queue)
    yield "longest_wait_seconds", {}, round(max(waits, default=0), 3)


def _cards(now: NodeStatus) -> Iterator[_Sample]:
    for card in now.cards:
        labels = {"gpu": card.device.label, "uuid": card.device.uuid}
        yield "gpu_info", labels | {"model": card.device.model}, 1
        for state in STATES:
            yield "gpu_state", labels | {"state": state}, state == card.state
        yield "gpu_held_ratio", labels, card.held / WHOLE
        yield "gpu_idle", labels, card.idle
        yield "gpu_idle_seconds", labels, card.idle_seconds and round(card.idle_seconds, 3)
        yield "gpu_strangers", labels, len(card.strangers)
        yield "gpu_memory_bytes", labels, card.device.memory
        yield "gpu_memory_used_bytes", labels, card.memory_used
        yield "gpu_utilization_ratio", labels, card.utilisation and card.utilisation / 100


def _users(now: NodeStatus) -> Iterator[_Sample]:
    held: Counter[str] = Counter()
    for card in now.cards:
        leases = [status.lease for status in card.statuses]
        for uid in dict.fromkeys(lease.caller.user for lease in leases):
            part = held_part((e for e in leases if e.caller.user == uid), card.device.uuid)
            held[user_name(uid)] += part
            labels = {"gpu": card.device.label, "uuid": card.device.uuid, "user": user_name(uid)}
            yield "gpu_user_held_ratio", labels, part / WHOLE
    for user, shares in held.items():
        yield "user_held_gpus", {"user": user}, shares / WHOLE
    for user, waiting in Counter(user_name(e.caller.user) for e in now.snapshot.queue).items():
        yield "user_waiters", {"user": user}, waiting


def _incidents(now: NodeStatus) -> Iterator[_Sample]:
    found: Counter[tuple[str, str, str, str]] = Counter()
    for job in now.so_far.values():
        who = user_name(job.uid), phrases.process_name(job.name) if job.task else job.name
        for card in job.cards if job.use.is_above_share else ():
            found["gpu_jobs_above_share", card, *who] += 1
        for card in job.use.other_cards:
            found["gpu_jobs_without_grant", card, *who] += 1
    labels = {device.uuid: device.label for device in now.devices}
    for (metric, card, user, name), jobs in found.items():
        about = {"gpu": labels.get(card, card), "uuid": card, "user": user, "name": name}
        yield metric, about, jobs
