"""Listen on the private socket for as long as the command lives, with a thread for each request."""

import json
import os
import re
import resource
import shutil
import socket
import tempfile
import threading
import time
from contextlib import suppress
from urllib.parse import parse_qs, quote, unquote, urlsplit

import h11

from gpuwrap.docker_api import http
from gpuwrap.docker_api.agent import Agent, Call, Context
from gpuwrap.docker_api.http import Client, Reply, Request
from gpuwrap.errors import Refusal, as_refusal
from gpuwrap.runtimes.client import labels
from gpuwrap.runtimes.container import LABEL
from gpuwrap.runtimes.docker import private
from gpuwrap.system import children, processes, programs
from gpuwrap.system.watch import Watch, wait_for_any

_SERVED = re.compile(
    r"(?P<version>/v[0-9.]+)?/(?:containers/(?P<create>create)"
    r"|containers/(?P<name>.*)/(?P<start>(?:re)?start)|services/(?:create|.*/update))"
)
_ENDING = re.compile(
    r"POST (?:/v[0-9.]+)?/containers/(?P<stopped>.+)/(?:kill|stop)"
    r"|DELETE (?:/v[0-9.]+)?/containers/(?P<removed>.+)"
)
_AGENT_DIED = http.error(500, "gpuwrap: the process that served this request has ended")


def start(context: Context, *, is_default: bool = False) -> str:
    """Fork the server, which ends when this process does. Returns the socket's address."""
    parent, prefix = os.path.split(private.PREFIX)
    folder = tempfile.mkdtemp(prefix=prefix, dir=parent)  # Only its owner can enter it.
    path = folder + (private.DEFAULT if is_default else context.daemon)
    try:
        with socket.socket(socket.AF_UNIX) as listener:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            listener.bind(path)
            os.chmod(path, 0o600)
            listener.listen(socket.SOMAXCONN)
            command, terminal = Watch.on_self(), os.dup(2)
            server = _Server(context, listener)
            keep = [listener.fileno(), terminal, *command.descriptors]
            children.detach(lambda: server.run(command, terminal, folder), keep, "gpuwrap-socket")
    except OSError as error:
        shutil.rmtree(folder)
        raise Refusal(f"cannot listen at {path}: {error.strerror or error}") from None
    return f"unix://{path}"


class _Server:
    def __init__(self, context: Context, listener: socket.socket) -> None:
        self._context, self._listener = context, listener
        self._created: dict[str, Agent] = {}
        """By container id, the agents that wait for a `start`."""
        self._starting: dict[Agent, str] = {}
        """The agents that may wait for cards to start a container, with that one's id."""

    def run(self, command: Watch, terminal: int, folder: str) -> None:
        try:
            os.dup2(terminal, 2)
            os.chdir("/")
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
            threading.Thread(target=self._accept, daemon=True).start()
            while not command.ended():
                wait_for_any([command], 60)
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _accept(self) -> None:
        while True:
            try:
                connection, _ = self._listener.accept()
                threading.Thread(target=self._serve, args=(connection,), daemon=True).start()
            except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
                time.sleep(0.1)

    def _serve(self, connection: socket.socket) -> None:
        client = Client(connection)
        with connection, suppress(OSError, h11.ProtocolError):
            try:
                self._route(client)
                return
            except (h11.RemoteProtocolError, ValueError) as error:
                refusal = Refusal(f"cannot read this request: {error}")
            except (Refusal, OSError) as error:
                refusal = as_refusal(error)
            client.reply(http.refused(refusal))
            client.drain()

    def _route(self, client: Client) -> None:
        request = client.read_head()
        url = urlsplit(request.target.decode("ascii"))
        if ending := _ENDING.fullmatch(f"{request.method.decode()} {unquote(url.path)}"):
            self._cancel(ending["stopped"] or ending["removed"])
        if not (request.method == b"POST" and (route := _SERVED.fullmatch(unquote(url.path)))):
            client.pass_on(self._context.daemon)
            return
        request = request._replace(body=client.read_body())
        context = self._context._replace(variables=self._context.variables | self._own(client))
        if route["create"]:
            name = parse_qs(url.query).get("name", [""])[0]
            self._create(client, Call(context, "create", name, request))
        elif route["start"]:
            call = Call(context, route["start"], "", request)
            client.reply(self._start(client, call, url.path.rpartition("/")[0], url.query))
        else:
            client.reply(self._through_agent(client, Call(context, "service", "", request)))

    def _cancel(self, name: str) -> None:
        """A container that is stopped or removed is no longer to be started, or held for."""
        if not (
            agents := {agent: key for key, agent in self._created.copy().items()} | self._starting
        ):
            return
        target = f"/containers/{quote(name)}/json".encode()
        found = json.loads(http.ask(self._context.daemon, Request(b"GET", target, [])).body)
        for agent in (each for each, key in agents.items() if key == found.get("Id")):
            agent.cancel()

    def _own(self, client: Client) -> dict[str, str]:
        """A pipeline's client may have options of its own, or run inside a lease."""
        if not self._context.is_pipeline:
            return {}
        pid = client.socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED)
        found = programs.parse_environment(processes.read(pid, "environ"))
        found.pop("GPUWRAP_STATE_DIR", None)
        return {name: value for name, value in found.items() if name.startswith("GPUWRAP_")}

    def _create(self, client: Client, call: Call) -> None:
        agent, key = Agent(), ""
        try:
            reply = agent.ask(call, client) or _AGENT_DIED
            if reply.status == 201:
                self._created[key := json.loads(reply.body)["Id"]] = agent
            client.reply(reply)
            client.socket.close()
            agent.wait()
        finally:
            is_taken_over = self._created.pop(key, None) is None and key  # By a `start`.
            if not is_taken_over:
                agent.dismiss()

    def _start(self, client: Client, call: Call, container: str, query: str) -> Reply:
        """`container` is the request's path, up to and including the container's name."""
        assert call.request
        if call.request.body.strip() not in (b"", b"{}", b"null"):  # The oldest API allowed that.
            raise Refusal("a container's settings cannot be changed when it is started")
        daemon = self._context.daemon
        inspected = http.ask(daemon, Request(b"GET", f"{container}/json".encode(), []))
        if inspected.status != 200:
            return inspected
        found = json.loads(inspected.body)
        # During a wait, a name can pass to another container.
        target = f"{container.partition('containers')[0]}containers/{found['Id']}/{call.action}"
        request = call.request._replace(target=f"{target}?{query}".encode())
        if LABEL not in labels(found):
            return http.ask(daemon, request)
        call = call._replace(subject=found["Id"], request=request)
        if agent := self._created.pop(found["Id"], None):
            try:
                was_waiting = not agent.has_ended()
                if was_waiting and (reply := agent.ask(call, client)):
                    return reply
            finally:
                status = agent.dismiss()
            if was_waiting and status:  # It may have started the container before it died.
                return _AGENT_DIED
        return self._through_agent(client, call)

    def _through_agent(self, client: Client, call: Call) -> Reply:
        self._starting[agent := Agent()] = call.subject
        try:
            return agent.ask(call, client) or _AGENT_DIED
        finally:
            del self._starting[agent]
            agent.dismiss()
