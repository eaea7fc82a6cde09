"""The label on each container that a detached job starts, by which `gpuwrap kill` finds it.

A container with no GPU has no lease, and its runtime's daemon, not the job, is its parent.
"""

import os

VARIABLE = "GPUWRAP_JOB"
"""A detached job's id, which all that it starts inherits."""
NAME = "gpuwrap.job"
RUNTIMES = "docker", "podman"
"""Any other runtime's containers descend from the job."""


def value(job_id: str, uid: int) -> str:
    return f"{job_id}:{uid}"


def of_caller(environment: dict[str, str]) -> str:
    """Empty outside a detached job."""
    job_id = environment.get(VARIABLE, "")
    return value(job_id, os.geteuid()) if job_id.isalnum() else ""
