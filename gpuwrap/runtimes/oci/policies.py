"""Restart policies, and the label from which one that gpuwrap has changed is put back."""

from collections.abc import Mapping
from typing import Any

LABEL = "gpuwrap.restart"


def name_of(policy: str) -> str:
    """A policy without its count of retries."""
    return policy.partition(":")[0]


def restarts(policy: str) -> bool:
    return policy.lower() not in ("", "no", "never")


def from_json(fields: Mapping[str, Any] | None) -> str:
    """A `RestartPolicy` of the API or of `inspect`, as --restart takes it."""
    name, most = (fields or {}).get("Name") or "", (fields or {}).get("MaximumRetryCount")
    return f"{name}:{most}" if name == "on-failure" and most else str(name)


def retries(policy: str) -> int:
    """How often `on-failure` restarts a container. 0 sets no limit."""
    count = policy.partition(":")[2]
    return int(count) if count.isdecimal() else 0


def label_for(policy: str, mark: str) -> dict[str, str]:
    """The label that records a policy. It has the mark too, since `commit` copies labels."""
    return {LABEL: f"{policy}@{mark}"} if mark and restarts(policy) else {}


def labelled(labels: Mapping[str, str], mark: str) -> str:
    """The policy that the container with this mark was made with, if it had one."""
    policy, _, its_mark = labels.get(LABEL, "").rpartition("@")
    return policy if its_mark == mark else ""
