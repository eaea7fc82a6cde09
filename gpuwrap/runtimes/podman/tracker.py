"""Ask Podman whether a lease's container has ended, attached or detached.

Podman has no daemon, so it is asked through its command line. `ledger.liveness` makes the verdict.
"""

import json
import os
from contextlib import suppress
from types import MappingProxyType

from gpuwrap.runtimes.client import Client, Inspection, documents
from gpuwrap.runtimes.container import LABEL, Container, Made, Phase, label
from gpuwrap.runtimes.errors import Unreachable
from gpuwrap.runtimes.oci import policies
from gpuwrap.runtimes.oci.inspection import name_of, ownership, policy_of
from gpuwrap.runtimes.oci.tracker import OciTracker, has_retries_left, has_started, runs
from gpuwrap.runtimes.podman import settings
from gpuwrap.system import processes, programs
from gpuwrap.system.processes import Process

_ANSWER_SECONDS = 30
_HELPERS = "conmon", "podman"
# gpuwrap's questions use part of an id, or `_has_helper` would mistake them for a restart.
_SHORT_ID = 32
_STOPPING = {"restart", "stop"}

_STORE_OPTIONS = "db-backend", "module", "root", "runroot", "tmpdir", "transient-store"
_STORE_VARIABLES = (
    *("CONTAINERS_CONF", "CONTAINERS_CONF_OVERRIDE", "CONTAINERS_STORAGE_CONF"),
    *("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"),
)


class PodmanTracker(OciTracker):
    runtime = "podman"
    safe_policies = MappingProxyType({"always": "unless-stopped"})

    def __init__(self, client: Client) -> None:
        self._client = client
        self.place = _store_digest(client)

    def remove(self, container_id: str) -> None:
        self._client.ask("rm", container_id, seconds=self._seconds)

    def stop(self, container_id: str, grace: int) -> None:
        short = container_id[:_SHORT_ID]
        if (found := self.inspect(container_id)) and found["State"]["Status"] == "paused":
            self._client.ask("unpause", short, seconds=self._seconds)  # Or `stop` would refuse.
        self._client.ask("stop", f"--time={grace}", short, seconds=grace + _ANSWER_SECONDS)

    def set_policy(self, container_id: str, policy: str) -> None:
        if _is_shutting_down(self._client.environment):
            # podman-restart.service has stopped it, and will start it on the cards that it keeps.
            raise Unreachable("the machine is shutting down")
        words = "update", f"--restart={policy}", container_id[:_SHORT_ID]
        self._client.ask(*words, seconds=self._seconds)

    def last_exit_code(self, lease: str) -> int | None:
        deaths = [event for event in self._events(lease) if event.get("Status") == "died"]
        return deaths[-1].get("ContainerExitCode") if deaths else None

    def was_stopped(self, lease: str, container: Container) -> bool:
        events = [each for each in self._events(lease) if container.id in ("", each["ID"])]
        ended = [run for run in runs([each.get("Status", "") for each in events]) if "died" in run]
        if not ended:
            return False
        run = ended[-1]
        if "stop" in run or "restart" in run[: run.index("died")]:  # A later one is its policy's.
            return True
        # A `stop` that had to kill the container leaves no event. `kill` sets this flag too.
        found = self.inspect(container.id) if container.id and "kill" not in run else None
        return bool(found and found["State"].get("StoppedByUser"))

    def is_being_stopped(self, container: Container) -> bool:
        """With --rm, nothing is left to show a `stop` that had to kill the container."""
        for pid in processes.pids():
            if processes.read(pid, "comm").startswith(b"podman"):
                words = os.fsdecode(processes.read(pid, "cmdline")).split("\0")
                if not _STOPPING.isdisjoint(words) and any(_selects(w, container) for w in words):
                    return True
        return False

    def _events(self, lease: str) -> list[Inspection]:
        words = "events", "--stream=false", "--format=json", f"--filter=label={label(lease)}"
        printed = self._client.ask(*words, seconds=self._seconds)
        return [event for event, _ in documents(printed) if "ID" in event]

    def made(self) -> list[Made]:
        words = "ps", "--all", "--format=json", f"--filter=label={LABEL}"
        for listed, _ in documents(self._client.ask(*words, seconds=self._seconds)):
            with suppress(LookupError, TypeError):
                return self._made(listed)
        raise self._client.unreadable(*words)

    def commands(self, found: Inspection) -> dict[int, bytes]:
        """A user can read the variables in their own containers, whoever has them in there."""
        inside = processes.namespace(found["State"]["Pid"], "mnt")
        pids = (pid for pid in processes.pids() if processes.namespace(pid, "mnt") == inside != "")
        variables = {pid: processes.read(pid, "environ") for pid in pids}
        return {pid: text for pid, text in variables.items() if Process.find(pid)}

    def _variables_of_a_command(self, found: Inspection) -> set[str]:
        """Podman sets HOSTNAME only for a container's first process."""
        return super()._variables_of_a_command(found) - {"HOSTNAME"}

    def named(self, name: str) -> Container | None:
        """The container of exactly that name, unless another active one has the same lease."""
        for found in self._client.inspect("container", name):
            if name_of(found) == name and (owned := ownership(found, self)):
                copies = self._labelled(owned.mark, but=found["Id"])
                if not any(self._phase(each) is Phase.ACTIVE for each in copies):
                    return Container("podman", self.place, id=found["Id"], mark=owned.mark)
        return None

    def _marked(self, mark: str) -> list[str]:
        words = "ps", "-aq", "--sort=created", f"--filter=label={label(mark)}"
        return self._client.ids(*words, seconds=self._seconds)[::-1]  # It has the oldest first.

    def inspect(self, container_id: str) -> Inspection | None:
        found = self._client.inspect("container", container_id[:_SHORT_ID], seconds=self._seconds)
        return found[0] if found else None

    def image_labels(self, image_id: str) -> dict[str, str]:
        return self._client.image_labels(image_id, self._seconds)

    def _phase(self, found: Inspection) -> Phase:
        if found["State"]["Status"] in ("running", "paused", "stopping"):
            return Phase.ACTIVE
        if not self._should_restart(found):
            return self._idle_phase(found)
        if _has_helper(found["Id"]):
            return Phase.ACTIVE
        is_on_failure = policies.name_of(policy_of(found)) == "on-failure"
        return Phase.OVER if is_on_failure else Phase.STRANDED

    def _should_restart(self, found: Inspection) -> bool:
        """Podman has no "restarting" state, so repeat its decision about an exited container."""
        policy = policy_of(found)
        if found["State"].get("StoppedByUser") or not has_started(found):
            return False
        if policies.name_of(policy) == "on-failure":
            return has_retries_left(found, policy)
        return policy in ("always", "unless-stopped")

    def _safe_policy(self, found: Inspection, policy: str) -> str:
        # At boot, podman-restart.service starts `always`, and since 5.8 `unless-stopped` too.
        if policy not in ("always", "unless-stopped"):
            return ""
        return self.safe_policies.get(policy, "") if found["State"].get("StoppedByUser") else "no"

    def _process(self, found: Inspection) -> Process | None:
        return Process.find(found["State"].get("Pid", 0))

    @property
    def _seconds(self) -> float:
        return self._timeout(_ANSWER_SECONDS)


def callers_own(container: Container, environment: dict[str, str]) -> PodmanTracker | None:
    """This caller's Podman, if it has the same store as the one that made the container."""
    if not (path := programs.locate("podman", environment)) or settings.is_remote([], environment):
        return None
    tracker = PodmanTracker(Client(path, [], environment))
    return tracker if tracker.place == container.place else None


def may_run(client: Process, uid: int) -> bool:
    """Each container has a conmon beside it, or a podman between its exit and its restart."""
    if not client.in_view or not processes.sees_processes_of(uid):
        return True
    return any(
        (found := processes.stat(pid))
        and found.name.startswith(_HELPERS)
        and found.life.alive
        and found.start >= client.start
        and processes.real_uid(pid) == uid
        for pid in processes.pids()
    )


def _selects(word: str, container: Container) -> bool:
    """Whether a word of `podman stop` means this container."""
    is_id = len(word) > 2 and container.id.startswith(word)  # A shorter one may be a time.
    return is_id or bool(word and word in (container.name, "-a", "--all"))


def _store_digest(client: Client) -> str:
    """Equal for two callers only if they see the same containers."""
    from hashlib import sha256

    selectors = [
        os.geteuid(),
        [(each.name, each.value) for each in client.options if each.name in _STORE_OPTIONS],
        [client.environment.get(name) for name in _STORE_VARIABLES],
    ]
    return sha256(json.dumps(selectors).encode()).hexdigest()[:32]


def _is_shutting_down(environment: dict[str, str]) -> bool:
    import subprocess

    with suppress(OSError, subprocess.TimeoutExpired):  # Without systemd, no such service runs.
        words = ["systemctl", "is-system-running"]
        said = subprocess.run(words, env=environment, capture_output=True, timeout=5, check=False)
        return said.stdout.strip() == b"stopping"
    return False


def _has_helper(container_id: str) -> bool:
    """Whether its conmon lives, or the `podman container cleanup` that carries out a restart."""
    word = b"\0%s\0" % container_id.encode()
    return any(
        word in processes.read(pid, "cmdline")
        and (found := processes.stat(pid))
        and found.name.startswith(_HELPERS)
        for pid in processes.pids()
    )
