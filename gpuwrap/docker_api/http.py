"""HTTP on Unix sockets. Each connection carries one request, so none can slip by unread."""

import json
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

import h11

from gpuwrap.errors import OutOfTime, Refusal
from gpuwrap.settings import intervals
from gpuwrap.system import watch

LARGEST_BODY = 4 << 20
_LARGEST_HEAD = 1 << 20  # The daemon's own limit.
_CHUNK = 1 << 18
_LONGEST_HEADER = 8000  # The most that every client takes.
_OF_THE_CONNECTION = b"connection", b"content-length", b"expect", b"transfer-encoding"

Headers = list[tuple[bytes, bytes]]


class Request(NamedTuple):
    method: bytes
    target: bytes
    headers: Headers
    body: bytes = b""


class Reply(NamedTuple):
    status: int
    headers: Headers
    body: bytes


class TooLarge(Refusal):
    pass


def error(status: int, message: str) -> Reply:
    """In the daemon's own form."""
    body = json.dumps({"message": message}).encode() + b"\n"
    return Reply(status, [(b"Content-Type", b"application/json")], body)


def refused(refusal: Refusal) -> Reply:
    status = {OutOfTime: 503, TooLarge: 413}.get(type(refusal), 400)
    return error(status, f"gpuwrap: {refusal}")


def ask(daemon: str | socket.socket, request: Request) -> Reply:
    """Send a request to a path, or on a connection, and read all of the answer."""
    http, body = h11.Connection(h11.CLIENT), b""
    headers = [(b"Host", b"docker"), *(e for e in request.headers if e[0].lower() != b"host")]
    head = h11.Request(
        method=request.method, target=request.target, headers=_framed(headers, request.body)
    )
    try:
        with _connect(daemon) as connection:
            connection.sendall((http.send(head) or b"") + request.body)
            if not isinstance(answer := _next_event(http, connection), h11.Response):
                raise ConnectionError
            while isinstance(part := _next_event(http, connection), h11.Data):
                body += part.data
    except (OSError, h11.ProtocolError):
        return _unreachable(daemon)
    return Reply(answer.status_code, answer.headers.raw_items(), body)


class Client:
    """The connection of one client. Its methods raise `h11.ProtocolError` and `OSError`."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self._http = h11.Connection(h11.SERVER, max_incomplete_event_size=_LARGEST_HEAD)
        self._interim_bytes = 0

    def read_head(self) -> Request:
        if not isinstance(head := _next_event(self._http, self.socket), h11.Request):
            raise ConnectionError
        if head.http_version not in (b"1.0", b"1.1"):
            # The daemon serves its whole API over HTTP/2, on the same connection as a build's gRPC.
            raise Refusal(
                "this socket takes only HTTP/1, since over HTTP/2 a client could create containers"
                " unseen",
                "Build images first, outside gpuwrap.",
            )
        self._head = head
        return Request(head.method, head.target, head.headers.raw_items())

    def read_body(self) -> bytes:
        body = bytearray()
        declared = int(dict(self._head.headers).get(b"content-length", 0))
        if self._http.they_are_waiting_for_100_continue and declared <= LARGEST_BODY:
            self.socket.sendall(b"HTTP/1.1 100 Continue\r\n\r\n")
        while max(declared, len(body)) <= LARGEST_BODY:
            if not isinstance(part := _next_event(self._http, self.socket), h11.Data):
                return bytes(body)
            body += part.data
        raise TooLarge(f"this request is larger than {LARGEST_BODY >> 20} MiB")

    def pass_on(self, daemon: str | socket.socket, *, outlive_client: bool = False) -> None:
        """Forward the request's head, and then copy bytes both ways until both sides have ended.

        The daemon may never end its side, as after an attach to a container that is never started.
        So this also returns once the client is gone and the daemon has taken all that it sent.
        With `outlive_client` it goes on until the daemon ends, and discards what nobody reads.
        """
        head = self._head
        others = [each for each in head.headers.raw_items() if each[0].lower() != b"connection"]
        # The daemon then reads no further request, even if it declines to upgrade.
        ending = b"Upgrade, close" if b"upgrade" in dict(head.headers) else b"close"
        lines = [b"%s %s HTTP/%s" % (head.method, head.target, head.http_version)]
        lines += [b"%s: %s" % each for each in (*others, (b"Connection", ending))]
        try:
            upstream = _connect(daemon)
        except OSError:
            self.reply(_unreachable(daemon))
            return

        def copy_to_daemon() -> None:
            _copy(self.socket, upstream)
            if not outlive_client and watch.has_no_reader(self.socket.fileno(), wait=True):
                with suppress(OSError):
                    upstream.shutdown(socket.SHUT_RD)

        with upstream:
            upstream.sendall(b"\r\n".join([*lines, b"", self._http.trailing_data[0]]))
            upload = threading.Thread(target=copy_to_daemon, daemon=True)
            upload.start()
            _copy(upstream, self.socket, drain=outlive_client)
            upload.join()

    @contextmanager
    def kept_waiting(self) -> Iterator[None]:
        """Keep the client's read timeout from running out during the block."""
        signal.signal(signal.SIGALRM, lambda *_: self._keep_waiting())
        signal.setitimer(signal.ITIMER_REAL, intervals.KEEP_WAITING, intervals.KEEP_WAITING)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)

    def _keep_waiting(self) -> None:
        """Send one more byte of a `100 Continue`, which restarts the client's read timeout.

        A whole one each time would not do: Python's client takes 100 of them, and older Go's five.
        """
        agent = dict(self._head.headers).get(b"user-agent", b"")
        has_no_timeout = agent.startswith((b"Docker-Client", b"compose", b"Go-http-client"))
        if has_no_timeout or self._head.http_version == b"1.0":
            return
        with suppress(OSError):  # A hang-up is noticed elsewhere.
            if self._interim_bytes == _LONGEST_HEADER:
                self._end_interim()
            start = b"" if self._interim_bytes else b"HTTP/1.1 100 Continue\r\nWaiting: "
            self.socket.sendall(start + b".")
            self._interim_bytes += 1

    def reply(self, reply: Reply) -> None:
        self._end_interim()
        head = h11.Response(status_code=reply.status, headers=_framed(reply.headers, reply.body))
        self.socket.sendall((self._http.send(head) or b"") + reply.body)
        self.socket.shutdown(socket.SHUT_WR)

    def drain(self) -> None:
        """Most clients read no reply until they have sent all their request."""
        self.socket.settimeout(5)
        _drain(self.socket)

    def _end_interim(self) -> None:
        if self._interim_bytes:
            self.socket.sendall(b"\r\n\r\n")
        self._interim_bytes = 0


def _unreachable(daemon: str | socket.socket) -> Reply:
    if isinstance(daemon, socket.socket):
        return error(500, "gpuwrap: the process that served this request has ended")
    return error(502, f"gpuwrap: the Docker daemon at {daemon} does not answer")


def _connect(path: str | socket.socket) -> socket.socket:
    if isinstance(path, socket.socket):
        return path
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.connect(path)
    except OSError:
        connection.close()
        raise
    return connection


def _framed(headers: Headers, body: bytes) -> Headers:
    kept = [each for each in headers if each[0].lower() not in _OF_THE_CONNECTION]
    return [*kept, (b"Content-Length", b"%d" % len(body)), (b"Connection", b"close")]


def _next_event(http: h11.Connection, connection: socket.socket) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(connection.recv(_CHUNK))
    return event


def _drain(connection: socket.socket) -> None:
    """Read to the end, and discard what comes."""
    while connection.recv(_CHUNK):
        pass


def _copy(source: socket.socket, sink: socket.socket, *, drain: bool = False) -> None:
    """Copy until either side ends. With `drain`, read the source to its end in any case."""
    with suppress(OSError):
        while data := source.recv(_CHUNK):
            sink.sendall(data)
    if drain:
        with suppress(OSError):
            _drain(source)
    # Pass on either end: of the source's output, or of the sink's readiness to take more.
    for connection, how in (sink, socket.SHUT_WR), (source, socket.SHUT_RD):
        with suppress(OSError):
            connection.shutdown(how)
