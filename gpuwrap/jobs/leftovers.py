"""Stop the containers that killed jobs have started with no GPU, and so with no lease."""

import math
from collections.abc import Iterable
from contextlib import suppress

from gpuwrap import runtimes
from gpuwrap.errors import Refusal
from gpuwrap.jobs import ownership
from gpuwrap.jobs.known_jobs import KnownJob
from gpuwrap.runtimes import job_label
from gpuwrap.runtimes.client import ANSWER_SECONDS, Client, labels
from gpuwrap.system import private_socket, processes


def stop(jobs: Iterable[KnownJob], grace: float, environment: dict[str, str]) -> list[str]:
    """Ask the runtimes that this caller would use. Returns the ids of the jobs that had any."""
    by_label = {job_label.value(job.id, job.uid): job.id for job in jobs}
    found: list[str] = []
    for name in filter(_may_have_containers, job_label.RUNTIMES):
        running: dict[str, str] = {}
        with suppress(Refusal):  # It is absent or down, or this user may not use it.
            client = runtimes.read([name, "ps"], private_socket.bypass(environment)).client()
            running = {key: job for key, job in _labelled(client).items() if job in by_label}
        if running:
            _stop(client, set(running), math.ceil(grace))
            found += (by_label[label] for label in running.values())
    return found


def _stop(client: Client, ids: set[str], seconds: int) -> None:
    try:
        client.ask("stop", "-t", str(seconds), *ids, seconds=seconds + ANSWER_SECONDS)
    except Refusal:  # It also fails if one of them has just ended by itself, and was removed.
        if not ids.isdisjoint(_labelled(client)):
            raise


def _labelled(client: Client) -> dict[str, str]:
    """The label of each running container that has one, by its id."""
    ids = client.ids("ps", "--quiet", f"--filter=label={job_label.NAME}")
    return {each["Id"]: labels(each).get(job_label.NAME, "") for each in client.containers(*ids)}


def _may_have_containers(runtime: str) -> bool:
    """Podman would make a store for a user who has none. Each of its containers has a conmon."""
    return runtime != "podman" or any(map(ownership.is_conmon, processes.pids()))
