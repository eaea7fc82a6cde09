"""An agent of the private socket: it serves a call of Docker's API as a shim serves a command."""

from contextlib import suppress
from multiprocessing.connection import Connection

from gpuwrap import console
from gpuwrap.cli import settings, shim_launch
from gpuwrap.console import QUIET, Console
from gpuwrap.docker_api import http
from gpuwrap.docker_api.agent import Call, Context
from gpuwrap.docker_api.http import Reply
from gpuwrap.errors import Cancelled, Refusal, as_refusal
from gpuwrap.launch import project, start
from gpuwrap.launch.run import Run
from gpuwrap.launch.task import Task
from gpuwrap.ledger import folder
from gpuwrap.ledger.ledger import open_ledger, read_snapshot
from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.container import CARDS_LABEL, LABEL, Target, labelled_cards
from gpuwrap.runtimes.docker import body, replica
from gpuwrap.runtimes.docker import settings as docker
from gpuwrap.runtimes.docker.api import ApiCreate
from gpuwrap.runtimes.docker.daemon import PATIENT_SECONDS, Daemon
from gpuwrap.runtimes.docker.existing import targets_of
from gpuwrap.settings.request import Request
from gpuwrap.settings.values import Settings
from gpuwrap.shims import call as shim
from gpuwrap.system import children

_STDIN = 0


def main() -> None:
    children.rename("gpuwrap-agent")
    server, agent = Connection(_STDIN), _Agent()
    with suppress(EOFError, OSError):  # The server has gone, or has dismissed us.
        call: Call = server.recv()
        server.send(reply := agent.serve(call))
        if agent.lease and reply.status == 201 and server.poll(call.context.start_within):
            server.send(agent.serve(server.recv()))


def settle(job: ApiCreate, task: Task, context: Context) -> Settings | bytes:
    """The settings of a container that needs cards, or else the line with which it runs at once."""
    if own := job.replica:
        task.name = own.task
    chosen = shim_launch.settle(job, task, context.stored, context.variables)
    if isinstance(chosen, Settings) and chosen.dry_run:
        raise Refusal("Docker's API has no dry run", "Leave GPUWRAP_DRY_RUN out.")
    return chosen


class _Agent:
    def __init__(self) -> None:
        self.lease = ""
        """The lease that this process has taken for the container that it created."""
        self._task = Task({})
        self._task.caller = _STDIN

    def serve(self, call: Call) -> Reply:
        self._context, self._daemon = call.context, Daemon(call.context.daemon, PATIENT_SECONDS)
        step = {"create": self._create, "service": self._check_service}.get(call.action)
        try:
            return (step or self._start)(call)
        except (Refusal, OSError, MemoryError) as error:
            # Compose shows the error itself, but a pipeline's client may keep it in a file.
            if call.context.is_pipeline and not isinstance(error, Cancelled):
                console.fail(error)
            return http.refused(as_refusal(error))

    def _create(self, call: Call) -> Reply:
        assert call.request
        fields = body.parse(call.request.body)
        job = ApiCreate(fields, call.subject, self._daemon, self._context.variables)
        if self._is_served(job.labels):
            return self._forward(call)
        # A client pulls the image after this answer, and should not have to queue a second time.
        if job.image and not self._daemon.image(job.image):
            return http.error(404, f"No such image: {job.image}")
        job.only_creates = self._context.only_creates
        if (data := self._line(job)) == job.unchanged():
            return self._forward(call)
        return http.ask(self._daemon.socket, call.request._replace(body=data))

    def _line(self, job: ApiCreate) -> bytes:
        chosen, own = settle(job, self._task, self._context), job.replica
        if isinstance(chosen, bytes):
            if not (own and not job.spec.has_gpu_flag and (cause := job.unasked_cards())):
                return chosen
            chosen = self._settings()._replace(request=Request("a service with no request", 0))
            Console(chosen.verbosity).note(
                f"{own.service}: it gets no GPU, though {cause}; for one, give it `gpus: all`"
            )
        if slot := self._context.slots.get(own) if own else None:
            chosen = chosen._replace(verbosity=QUIET)  # The project's plan has said it all.
        launch = Run(job, chosen, self._task, slot)
        line = launch.invocation()
        self.lease = launch.lease
        return line

    def _start(self, call: Call) -> Reply:
        variables = self._context.variables
        keys = [self.lease] if self.lease else self._lease_again(call)
        with open_ledger(folder.locate(variables)) as ledger:
            if ledger and keys:
                project.await_replaced(ledger, keys[0], variables)
        return self._forward(call)

    def _lease_again(self, call: Call) -> list[str]:
        def targets() -> list[Target]:
            found = self._daemon.inspect(call.subject)
            if not found or self._is_served(labels(found)):
                return []
            return targets_of(found, self._daemon, is_restart=call.action == "restart").ours

        own = replica.of(labels(self._daemon.inspect(call.subject) or {}))
        self._task.name = own.task if own else ""
        slot = self._context.slots.get(own) if own else None
        return start.Start("docker", targets, self._settings(), self._task, slot).run()

    def _check_service(self, call: Call) -> Reply:
        """The daemon starts a Swarm service's containers by itself, where nothing can step in."""
        assert call.request
        resources: object = body.parse(call.request.body)
        for key in "TaskTemplate", "Resources", "Reservations", "GenericResources":
            resources = body.named(resources, key).get(key)
        asks = resources or b"_VISIBLE_DEVICES" in call.request.body
        if asks or docker.DEFAULT_RUNTIME in docker.vendors_by_runtime(self._daemon.info):
            raise Refusal(
                "this Swarm service could use GPUs that it does not hold",
                "Run its work as plain containers, or outside `gpuwrap pipeline`.",
            )
        return self._forward(call)

    def _is_served(self, given: dict[str, str]) -> bool:
        """Whether the client is itself a launch of gpuwrap's, or has `Grant.labels`."""
        if LABEL not in given:
            return False
        cards = labelled_cards(str(given.get(CARDS_LABEL)))
        return any(
            (lease.caller.id, lease.cards) == (given[LABEL], cards)
            and lease.container
            and not lease.container.may_start_later
            and lease.caller.process.life().alive
            for lease in read_snapshot(folder.locate(self._context.variables), queue=False).leases
        )

    def _settings(self) -> Settings:
        stored, variables = self._context.stored, self._context.variables
        chosen = settings.gather([], variables, shim=shim.options(stored, variables))
        return shim.explain_pool(chosen._replace(dry_run=False), stored)

    def _forward(self, call: Call) -> Reply:
        return http.ask(self._daemon.socket, call.request) if call.request else Reply(204, [], b"")
