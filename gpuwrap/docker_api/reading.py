"""What a request of Docker's API means for GPUs, beyond what `launch.decide` says of any launch."""

import re
import socket
from collections.abc import Mapping
from typing import Any

from gpuwrap.console import QUIET, quoted
from gpuwrap.docker_api.http import Client
from gpuwrap.errors import Refusal
from gpuwrap.launch import decide as any_launch
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Pass, Serve, without_cards
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import read_snapshot
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, labelled_cards
from gpuwrap.runtimes.docker import body, replica, settings
from gpuwrap.runtimes.docker.api import ApiCreate
from gpuwrap.runtimes.docker.daemon import Daemon
from gpuwrap.runtimes.launch import Launch
from gpuwrap.system import processes, programs

_PODMANS_STARTS = re.compile(
    r"POST /libpod/((containers|pods)/(create|.+/(start|restart|restore))|play/kube|kube/play)"
)


def decide(launch: Launch[Any], context: Context) -> Pass | Serve:
    decision = any_launch.decide(launch, context)
    if isinstance(decision, Serve) and decision.want.settings.dry_run:
        raise Refusal("Docker's API has no dry run", "Leave GPUWRAP_DRY_RUN out.")
    return decision


def decide_create(launch: ApiCreate, context: Context) -> Pass | Serve:
    """A Compose service gets cards only if it asks, whatever the daemon's runtime would add."""
    if replica.is_hook(launch.labels):  # It has its service's variables, but none of its devices.
        return without_cards(launch, context, "a service's hook")
    if not (own := launch.replica):
        return decide(launch, context)
    context = context._replace(task=context.task._replace(name=own.task))
    decision = decide(launch, context)
    if decision is Pass.UNCHANGED and (cause := launch.unasked_cards()):
        note = f"{own.service}: it gets no GPU, though {cause}; for one, give it `gpus: all`"
        return without_cards(launch, context, "a service with no request", note)
    if isinstance(decision, Serve):
        project = own.project_on(launch.tracker().place)
        return decision._replace(want=decision.want._replace(project=project))
    return decision


def quietly(decision: Serve) -> Serve:
    quiet = decision.want.settings._replace(verbosity=QUIET)
    return decision._replace(want=decision.want._replace(settings=quiet))


def has_lease_already(labels: Mapping[str, Any], environment: dict[str, str]) -> bool:
    """Whether the client is itself a launch of gpuwrap's, or has `Grant.labels` from Python."""
    if LABEL not in labels:
        return False
    cards = labelled_cards(str(labels.get(CARDS_LABEL)))
    for lease in read_snapshot(folder.locate(environment), queue=False).leases:
        if lease.container and (lease.id, lease.cards) == (labels[LABEL], cards):
            is_of_a_socket = lease.container.may_start_later and not lease.shares_label
            return lease.caller.life().alive and not is_of_a_socket
    return False


def clients_variables(client: Client, context: Context) -> dict[str, str]:
    """A client may have options of its own, run inside a lease, or have narrowed a job's list."""
    pid = client.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
    found = programs.parse_environment(processes.read(pid, "environ"))
    found.pop("GPUWRAP_STATE_DIR", None)
    return {
        name: value
        for name, value in found.items()
        if name.startswith("GPUWRAP_") or (context.borrows and name.endswith("_VISIBLE_DEVICES"))
    }


def made_without_gpuwrap(container: str) -> Refusal:
    """The error for a service's container that a bare Compose has given cards."""
    return Refusal(
        f"{quoted(container)} was made without gpuwrap, and has GPUs without a lease",
        "Make it anew: gpuwrap docker compose up --force-recreate",
    )


def check_service(data: bytes, daemon: Daemon) -> None:
    """Refuse a Swarm service with GPUs: the daemon starts its containers where nothing can wait."""
    resources: object = body.parse(data)
    for key in "TaskTemplate", "Resources", "Reservations", "GenericResources":
        resources = body.named(resources, key).get(key)
    asks = resources or b"_VISIBLE_DEVICES" in data
    if asks or settings.DEFAULT_RUNTIME in settings.vendors_by_runtime(daemon.info):
        raise Refusal(
            "this Swarm service could use GPUs that it does not hold",
            "Run its work as plain containers, or create it outside gpuwrap.",
        )


def refuse_podmans_own(request_line: str) -> None:
    """Podman's socket has a second API, whose requests gpuwrap cannot read."""
    if _PODMANS_STARTS.fullmatch(request_line):
        raise Refusal(
            "this socket starts no container through Podman's own API, which could give it any GPU",
            "Use Docker's API, or the `podman` command.",
        )
