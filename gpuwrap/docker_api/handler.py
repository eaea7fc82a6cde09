"""Serve one request on a private socket, in a process that does nothing else meanwhile."""

import json
import math
import re
import select
import socket
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import NamedTuple
from urllib.parse import parse_qs, unquote, urlsplit

import h11

from gpuwrap import console
from gpuwrap.acquire import cancel
from gpuwrap.acquire.job import Job
from gpuwrap.docker_api import http, reading, unstarted
from gpuwrap.docker_api.http import Client, Reply, Request
from gpuwrap.errors import Cancelled, Refusal, as_refusal
from gpuwrap.launch import run, start
from gpuwrap.launch.context import Context
from gpuwrap.launch.decide import Pass, Serve
from gpuwrap.launch.run import Prepared
from gpuwrap.launch.slots import Slot
from gpuwrap.ledger import folder
from gpuwrap.runtimes import job_label
from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.container import Phase, Targets
from gpuwrap.runtimes.docker import body, existing, replica
from gpuwrap.runtimes.docker.api import ApiCreate, ApiExec
from gpuwrap.runtimes.docker.daemon import PATIENT_SECONDS, Daemon
from gpuwrap.runtimes.docker.replica import Replica
from gpuwrap.runtimes.launch import Launch
from gpuwrap.runtimes.oci.start import is_ending_signal
from gpuwrap.settings import intervals

_VERSION = re.compile(r"/v[0-9.]+(?=/)")


class SocketConfig(NamedTuple):
    """What all the requests on one socket have in common."""

    daemon: str
    """The path of the real socket."""
    context: Context
    folder: str = ""
    """The private socket's own."""
    slots: Mapping[Replica, Slot] = MappingProxyType({})
    is_compose: bool = False
    """Whether its one client is a Compose that gpuwrap has started."""
    serves_exec_job: bool = False
    """Whether it serves a job under `exec`. It then has no terminal, and tells only the client."""
    only_creates: bool = False
    """Whether that client is known to start nothing."""
    start_within: float = math.inf
    """For how many seconds a new container holds its cards, if it is not started."""


def serve(connection: socket.socket, config: SocketConfig, server_gone: int) -> bool:
    """Serve the request, and return whether this process may serve another.

    It may not after a launch, whose lease names it, or after a fault. `server_gone` becomes
    readable when the socket's owner has ended.
    """
    client = Client(connection)
    with connection, suppress(OSError, h11.ProtocolError):
        try:
            handler = _Handler(client, config, server_gone)
            handler.route()
            return not handler.has_launched
        except (h11.RemoteProtocolError, ValueError) as error:
            refusal = Refusal(f"cannot read this request: {error}")
        except (Refusal, OSError, MemoryError) as error:
            refusal = as_refusal(error)
        # Compose shows an error itself, but any other client may keep it in a file.
        is_hang_up = isinstance(refusal.__context__, ConnectionError)
        if not (config.is_compose or isinstance(refusal, Cancelled) or is_hang_up):
            console.fail(refusal)
        client.reply(http.refused(refusal))
        client.drain()
    return False


class _ApiJob(Job):
    """While it waits, the socket's unstarted containers do not keep their cards for long."""

    def __init__(self, socket_folder: str) -> None:
        super().__init__()
        self._socket_folder = socket_folder

    def queued(self) -> None:
        unstarted.hurry_all(self._socket_folder)


class _Handler:
    def __init__(self, client: Client, config: SocketConfig, server_gone: int) -> None:
        self._client, self._config, self._server_gone = client, config, server_gone
        self.has_launched = False
        self._daemon = Daemon(config.daemon, PATIENT_SECONDS)
        self._request = client.read_head()
        self._url = urlsplit(self._request.target.decode("ascii"))
        path = unquote(self._url.path)
        self._version = found[0] if (found := _VERSION.match(path)) else ""
        self._path = path.removeprefix(self._version)

    def route(self) -> None:
        line = f"{self._request.method.decode()} {self._path}"
        if line == "POST /containers/create":
            self._create()
        elif found := re.fullmatch("POST /containers/(.*)/((?:re)?start)", line):
            self._start(found[1], found[2])
        elif found := re.fullmatch("POST /containers/(.+)/exec", line):
            self._create_command(found[1])
        elif found := re.fullmatch("POST /exec/([0-9a-f]+)/start", line):
            self._start_command(found[1])
        elif re.fullmatch("POST /services/(create|.*/update)", line):
            request = self._with_body()
            reading.check_service(request.body, self._daemon)
            self._forward(request)
        else:
            if found := re.fullmatch(
                "POST /containers/(.+)/(?:kill|stop)|DELETE /containers/(.+)", line
            ):
                signal = parse_qs(self._url.query).get("signal", [""])[0]
                if not line.endswith("/kill") or is_ending_signal(signal):
                    self._cancel_start(found[1] or found[2])
            reading.refuse_podmans_own(line)
            self._client.pass_on(self._config.daemon)

    def _create(self) -> None:
        request, context = self._with_body(), self._context()
        name = parse_qs(self._url.query).get("name", [""])[0]
        environment = context.sources.environment
        if label := job_label.of_caller(environment):
            request = request._replace(body=body.with_label(request.body, job_label.NAME, label))
        launch = ApiCreate(body.parse(request.body), name, self._daemon, environment)
        launch.only_creates = self._config.only_creates
        if reading.has_lease_already(launch.labels, environment):
            self._forward(request)
            return
        decision = reading.decide_create(launch, context)
        # A client pulls the image after this answer, and should not have to queue a second time.
        if isinstance(decision, Serve) and launch.image and not self._daemon.image(launch.image):
            self._client.reply(http.error(404, f"No such image: {launch.image}"))
            return
        slot = self._config.slots.get(launch.replica) if launch.replica else None
        self._launch(launch, decision, context, request, slot, self._config.start_within)

    def _create_command(self, container: str) -> None:
        request, context = self._with_body(), self._context()
        fields = body.parse(request.body)
        launch = ApiExec(fields, container, self._daemon, context.sources.environment)
        decision = reading.decide(launch, context)
        if isinstance(decision, Serve):  # During a wait, the name can pass to another container.
            request = self._addressed(request, launch.container().id, "exec")
        self._launch(launch, decision, context, request, None, intervals.START_WITHIN)

    def _start_command(self, command_id: str) -> None:
        holder = unstarted.connect_to_start(self._config.folder, command_id)
        if not holder and unstarted.had_cards(self._config.folder, command_id):
            raise Refusal(
                "this command was not started in time, and has lost its GPUs", "Create it again."
            )
        self._client.pass_on(holder or self._config.daemon)

    def _launch(
        self,
        launch: Launch[bytes],
        decision: Pass | Serve,
        context: Context,
        request: Request,
        slot: Slot | None,
        start_within: float,
    ) -> None:
        if isinstance(decision, Pass):
            is_masked = decision is Pass.MASKED
            self._forward(request._replace(body=launch.masked()) if is_masked else request)
            return
        self.has_launched = True
        if slot:
            decision = reading.quietly(decision)  # The project's plan has said it all.
        with self._client.kept_waiting():
            prepared = run.prepare(launch, decision, context, slot=slot)
        reply = http.ask(self._daemon.socket, request._replace(body=prepared.rewritten))
        if self._config.serves_exec_job and reply.status == 201:
            reply = _with_warnings(reply, decision.notes)
        if not (prepared.held and reply.status == 201):
            self._client.reply(reply)
            return
        created_id = json.loads(reply.body)["Id"]
        holder = unstarted.Holder(self._config.folder, created_id, is_command=bool(launch.joins))
        self._client.reply(reply)
        self._hang_up.unregister(self._client.socket)
        self._client.socket.close()
        _hold_until_started(holder, prepared, start_within, self._daemon.socket)

    def _start(self, name: str, verb: str) -> None:
        request = self._with_body()
        if request.body.strip() not in (b"", b"{}", b"null"):  # The oldest API allowed that.
            raise Refusal("a container's settings cannot be changed when it is started")
        if not (found := self._daemon.inspect(name)):
            self._client.reply(http.error(404, f"No such container: {name}"))
            return
        request = self._addressed(request, found["Id"], verb)
        if holder := unstarted.connect_to_start(self._config.folder, found["Id"]):
            self._client.reply(http.ask(holder, request))
            return
        context, own = self._context(), replica.of(labels(found))
        if own:
            context = context._replace(task=context.task._replace(name=own.task))

        just_inspected = [found]  # It serves the first call, which spares the daemon a request.

        def find_targets() -> Targets:
            now = just_inspected.pop() if just_inspected else self._daemon.inspect(found["Id"])
            if not now or reading.has_lease_already(labels(now), context.sources.environment):
                return Targets(ours=[], foreign=[])
            targets = existing.targets_of(now, self._daemon, is_restart=verb == "restart")
            if own and targets.foreign:
                raise reading.made_without_gpuwrap(targets.foreign[0])
            return targets

        with self._client.kept_waiting():
            slot = self._config.slots.get(own) if own else None
            context = context._replace(sources=context.sources.for_services(as_defaults=False))
            self.has_launched = start.prepare("docker", find_targets, context, slot)
        self._forward(request)

    def _cancel_start(self, name: str) -> None:
        """A container that is stopped or removed is no longer to be started, or held for."""
        with suppress(Refusal):  # Nothing may keep a container from being stopped.
            if found := self._daemon.inspect(name):
                unstarted.drop(self._config.folder, found["Id"])
            state = folder.locate(self._config.context.sources.environment)
            cancel.cancel(state, [found["Id"] if found else name], await_arrivals=False)

    def _context(self) -> Context:
        """The socket's context, for this client and this request."""
        context = self._config.context
        self._hang_up = select.epoll()  # It is readable as soon as one of these two is.
        self._hang_up.register(self._client.socket, 0)  # With no events, this reports a hang-up.
        self._hang_up.register(self._server_gone, select.EPOLLIN)
        own = {} if self._config.is_compose else reading.clients_variables(self._client, context)
        sources = context.sources.with_variables(own)
        job = _ApiJob(self._config.folder)
        return context._replace(sources=sources, job=job, hang_up=self._hang_up.fileno())

    def _with_body(self) -> Request:
        return self._request._replace(body=self._client.read_body())

    def _addressed(self, request: Request, container_id: str, verb: str) -> Request:
        target = f"{self._version}/containers/{container_id}/{verb}?{self._url.query}"
        return request._replace(target=target.encode())

    def _forward(self, request: Request) -> None:
        self._client.reply(http.ask(self._daemon.socket, request))


def _with_warnings(reply: Reply, lines: tuple[str, ...]) -> Reply:
    """Add to the warnings of the daemon's answer, which the `docker` command prints."""
    if not lines:
        return reply
    answer = json.loads(reply.body)
    answer["Warnings"] = [*(answer.get("Warnings") or ()), *(f"gpuwrap: {line}" for line in lines)]
    return reply._replace(body=json.dumps(answer).encode())


def _hold_until_started(
    holder: unstarted.Holder, prepared: Prepared[bytes], seconds: float, daemon: str
) -> None:
    held, waiting = prepared.held, prepared.waiting
    assert held and waiting and held.lease.container and held.want.tracker
    if connection := holder.await_start(seconds, waiting.cancellation.descriptors):
        client = Client(connection)
        client.read_head()
        # The lease names this process, so it stays while the daemon may still start the work.
        client.pass_on(daemon, outlive_client=True)
        return
    # If the container was started in some other way, its keeper goes on holding the cards.
    with suppress(Refusal):
        seen = held.want.tracker.find(held.lease.id, held.lease.container)
        if seen and seen.phase is Phase.UNSTARTED:
            with waiting.ledger.change() as change:
                change.withdraw(held.lease)
