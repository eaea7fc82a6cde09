"""The Python API: `with gpuwrap.lease(gpus=2) as grant`.

Finding cards takes a fork, which is not safe beside threads. So a fresh process, the agent, queues
on the program's behalf, and leaves the lease an ordinary keeper.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from decimal import Decimal
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from gpuwrap.acquire import auto
from gpuwrap.acquire.waiting import new_caller
from gpuwrap.api import agent, leaving
from gpuwrap.console import Console
from gpuwrap.errors import Refusal
from gpuwrap.flags import Option
from gpuwrap.gpus.device import NVIDIA, NVIDIA_LIST
from gpuwrap.gpus.grant import GrantedCards
from gpuwrap.ledger import folder, lifecycle
from gpuwrap.ledger.caller import Caller
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.runtimes import limits
from gpuwrap.runtimes.container import LABEL, Container, labels_for
from gpuwrap.runtimes.docker import settings as docker
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.settings.request import WHOLE
from gpuwrap.settings.sources import Sources
from gpuwrap.settings.values import Settings
from gpuwrap.system import descendants, programs
from gpuwrap.system.ending import FAILED, FINISHED, Ending

if TYPE_CHECKING:
    from docker.types import DeviceRequest

# Another thread's fork would keep the agent's ends of the pipes, and reading them would never end.
_starting = threading.RLock()
_held: set[str] = set()
_after_fork = ExitStack()


def _before_fork() -> None:
    """Tag a fork as part of the lease. /proc shows only the variables that it was started with.

    It must be born with the tag: this process could end before the fork had set one itself.
    """
    _starting.acquire()
    if (key := os.environ.get("GPUWRAP_LEASE", "")) in _held:
        _after_fork.callback(descendants.put_back, descendants.own_tag())
        descendants.tag(key)


def _after_fork_in_parent() -> None:
    _after_fork.close()
    _starting.release()


def _after_fork_in_child() -> None:
    _after_fork.pop_all()
    _starting.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=_after_fork_in_parent, after_in_child=_after_fork_in_child
)


class Card(NamedTuple):
    uuid: str
    label: str
    """What `gpuwrap status` calls it: usually nvidia-smi's index."""
    model: str
    memory: int | None
    """In bytes, if the driver says."""


class Grant:
    """The cards of a lease, and the ways to hand them on."""

    def __init__(self, grant: GrantedCards, state: str, variables: dict[str, str]) -> None:
        self._grant = grant
        self._state = state
        self._variables = variables
        self._has_ended = False
        self._has_containers = False
        self.id = grant.lease
        self.cards = tuple(Card(c.uuid, c.label, c.model, c.memory) for c in grant.cards)
        self.share = grant.share / WHOLE

    @property
    def environment(self) -> dict[str, str]:
        """The variables to add for a program on the host."""
        self._check_held()
        limited = limits.for_share(self._grant.share, self._variables)
        # These are added to the program's own, so a list that it has cannot be removed.
        masking = self._grant.masking(
            same_view=True, unremovable=os.environ.keys() | self._variables
        )
        return masking | self._grant.variables() | limited

    @property
    def container_environment(self) -> dict[str, str]:
        """The variables for a container that has `device_request`."""
        self._check_held()
        toolkit = {NVIDIA_LIST: self._grant.reachable().uuids}
        limited = limits.for_share(self._grant.share, {})
        is_masked = self._grant.is_masked
        selection = self._grant.masking(same_view=False) if is_masked else self._grant.attached()
        return selection | toolkit | self._grant.variables() | limited

    @property
    def device_request(self) -> "DeviceRequest":
        from docker.types import DeviceRequest

        self._check_held()
        if self._grant.vendor != NVIDIA:
            raise Refusal("a DeviceRequest attaches only NVIDIA's GPUs", "Run `gpuwrap docker`.")
        attached = [card.uuid for card in self._grant.reachable().cards]
        return DeviceRequest(device_ids=attached, capabilities=[["gpu"]])

    @property
    def labels(self) -> dict[str, str]:
        """A container with these keeps the cards while it lives, even past the `with` block."""
        self._check_held()
        return labels_for(self._grant) | {LABEL: self._followed}

    def _check_held(self) -> None:
        if self._has_ended:
            raise Refusal("the lease has ended", "Start its work inside the `with` block.")

    @cached_property
    def _followed(self) -> str:
        """The lease's id, once its record names the daemon that `docker.from_env()` would use."""
        socket = docker.find_socket([], self._variables | {"DOCKER_CONTEXT": "default"})
        if Daemon(socket).is_down() or not os.access(socket, os.W_OK):
            raise Refusal(f"cannot reach a Docker daemon at {socket}", "Set DOCKER_HOST.")
        if not lifecycle.attach_container(self._state, self.id, Container("docker", socket)):
            raise Refusal("the lease has ended", "Start its work inside the `with` block.")
        self._has_containers = True
        return self.id


@contextmanager
def lease(
    gpus: int | float | str | None = None,
    *,
    model: str | Sequence[str] | None = None,
    memory: str | None = None,
    compute_capability: str | None = None,
    cuda_version: str | None = None,
    pool: str | Sequence[int | str] | None = None,
    timeout: float | str | None = None,
    time: float | str | None = None,
    priority: str | None = None,
    limit: int | None = None,
    after: str | Sequence[str] | None = None,
    after_any: str | Sequence[str] | None = None,
    mask: bool | None = None,
    quiet: bool | None = None,
    name: str = "",
) -> Iterator[Grant]:
    """Wait for GPUs, and hold them until the block ends. The arguments are the command's options.

    Raises `OutOfTime` after `timeout`, and `Refusal` for a request that is bad or cannot be met.
    """
    if isinstance(cuda_version, float):
        raise Refusal("cuda_version must be a string, since as a float 12.10 is 12.1")
    options = {
        "gpus": gpus,
        "model": model,
        "memory": memory,
        "compute-capability": compute_capability,
        "cuda-version": cuda_version,
        "pool": pool,
        "timeout": timeout,
        "time": time,
        "priority": priority,
        "limit": limit,
        "after": after,
        "after-any": after_any,
        "mask": mask,
        "quiet": quiet,
    }
    given = [
        Option(key, _text(value), [], []) for key, value in options.items() if value is not None
    ]
    variables = dict(os.environ)
    settings = Sources(variables, given).settings()
    if settings.dry_run:
        raise Refusal("`gpuwrap.lease` has no dry run", "Leave GPUWRAP_DRY_RUN out.")
    if (asked := settings.request or settings.fallback).size == 0:
        raise Refusal(f"{asked.origin} leaves nothing to lease")
    state = folder.locate(variables)
    caller = new_caller(
        os.path.basename(sys.argv[0]).lstrip("-") or "python",
        name=name or settings.name,
        task=name,
        by_variable=True,  # A tag would be on all the program's threads.
    )
    caller = auto.with_kind(caller, settings, "", sys.argv)
    grant, ending = None, Ending(FAILED)
    try:
        _held.add(caller.id)
        cards = _ask_agent(caller, settings)
        grant = Grant(cards.with_mask() if settings.mask else cards, state, variables)
        try:
            yield grant
            ending = Ending(FINISHED)
        except SystemExit as exiting:
            ending = Ending(FAILED if exiting.code else FINISHED)
            raise
        finally:
            grant._has_ended = True
    finally:
        _held.discard(caller.id)
        is_parent = os.getpid() == caller.process.pid  # A forked child leaves the lease alone.
        if is_parent and (grant or _was_granted(state, caller.id)):
            leave = partial(lifecycle.leave, state, caller.id, ending)
            if grant and grant._has_containers:
                leave = partial(leaving.in_own_process, state, caller.id, ending, variables)
            leaving.until_done(leave, Console(settings.verbosity, live=False))


def _ask_agent(caller: Caller, settings: Settings) -> GrantedCards:
    with _starting:
        process = subprocess.Popen(
            programs.own_python(agent.__name__),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=settings.environment,
            bufsize=0,
            start_new_session=True,  # This keeps the program's Ctrl-C from it.
        )
    assert process.stdin and process.stdout
    with process:
        try:
            pickle.dump((caller, settings), process.stdin)
            message = process.stdout.read()
        finally:
            with suppress(BrokenPipeError):
                process.stdin.write(b"!")  # Closing is not enough: a child may have a copy.
            process.wait()
    if not message:
        raise Refusal("gpuwrap's own process ended while it waited for the GPUs")
    answer: GrantedCards | agent.Failure = pickle.loads(message)
    if isinstance(answer, agent.Failure):
        raise answer.kind(answer.fault, answer.remedy, answer.details)
    return answer


def _was_granted(state: str, lease_id: str) -> bool:
    """Whether the agent had got the lease when it was killed, or when the wait was interrupted."""
    with suppress(Refusal):
        return any(each.id == lease_id for each in read_snapshot(state, queue=False).leases)
    return False


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{Decimal(repr(value)):f}"  # Python's own form may have an exponent.
    if isinstance(value, Sequence) and not isinstance(value, str):
        return ",".join(map(str, value))
    return str(value)
