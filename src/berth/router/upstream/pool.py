"""The connections to one attempt: making them without overrunning the program, and keeping them for reuse."""

import asyncio
import socket
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import cast

from berth.model.attempts import Address
from berth.model.backoff import delays
from berth.net.sockets import cause_of, hang_up, reset
from berth.router.errors import HttpError
from berth.router.limits import Limits
from berth.router.request import Disposition, ProxyRequest

# A listener whose backlog is full drops the SYN, and the kernel would wait a second before the next.
FIRST_TIMEOUT_S, MAX_TIMEOUT_S = 0.01, 0.25
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.002, 0.05
# A program that serves one connection at a time answers no other while an idle one stays open.
YIELD_AFTER_S = 0.02


class Upstream(asyncio.Protocol):
    """One connection. While it is in use, it is a request's `Channel`."""

    transport: asyncio.Transport

    def __init__(self, pool: "Pool", sock: socket.socket) -> None:
        self.write_paused = False
        self.reused = False
        self.idle_since: float | None = None
        self._pool = pool
        self._socket = sock
        self._request: ProxyRequest | None = None
        self._early_output = b""  # From a program that speaks first, in the moment before the first request.
        self._ended = False
        self._paused = False

    @property
    def has_output(self) -> bool:
        """Whether the program has sent something that no request has received."""
        return self._ended or bool(self._early_output)

    def assign(self, request: ProxyRequest) -> None:
        self.idle_since, self._request = None, request
        self._pool.awaiting_response.add(self)
        request.connected(self)
        if self._early_output and self._request:
            output, self._early_output = self._early_output, b""
            self.data_received(output)
        if self._ended and self._request:
            self._request.output_ended()

    def write(self, data: bytes) -> None:
        self.transport.write(data)

    def write_eof(self) -> None:
        self.transport.write_eof()

    def throttle(self, *, paused: bool) -> None:
        self._paused = paused
        if paused:
            self.transport.pause_reading()
        elif not self._ended:
            self.transport.resume_reading()

    def release(self, disposition: Disposition) -> None:
        self._request = None
        self._pool.awaiting_response.discard(self)
        if disposition is Disposition.REUSE and not self._ended:
            self.reused = True
            if self._paused:
                self.throttle(paused=False)
            self._pool.offer(self)
            return
        self._pool.forget(self)
        if disposition is Disposition.FLUSH:
            self.transport.close()
        elif disposition is Disposition.RESET:
            reset(self.transport)
        elif disposition is Disposition.HANG_UP:
            hang_up(self.transport)
        else:
            self.transport.abort()

    def close(self) -> None:
        self.release(Disposition.CLOSE)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._request:
            pool = self._pool
            if not self.reused:
                pool.unanswered.discard(self)
            pool.awaiting_response.discard(self)
            pool.responded, pool.requested = True, False
            self._request.received(data)
        elif self.idle_since is None:
            self._early_output += data
        else:
            self.close()

    def pause_writing(self) -> None:
        self.write_paused = True

    def resume_writing(self) -> None:
        self.write_paused = False
        if self._request:
            self._request.drained()

    def eof_received(self) -> bool:
        self._ended = True
        if self._request:
            self._request.output_ended()
        elif self.idle_since is not None:
            self.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        # When a program answers an upload early and closes, our next write fails with its answer unread.
        with suppress(OSError):
            while self._request and (data := self._socket.recv(64 * 1024)):
                self._request.received(data)
        if self._request:
            self._request.disconnected(clean=isinstance(exc, BrokenPipeError))  # The FIN came before the reset.
        self._pool.forget(self)


class Pool:
    """Requests are served in order, each by whichever comes first: a returned connection or a new one."""

    def __init__(self, address: Address, limits: Limits, *, booting: bool = False) -> None:
        self.unanswered: set[Upstream] = set()
        """Connections on which the program has never sent anything."""
        self.awaiting_response: set[Upstream] = set()
        """Those on which it has sent nothing for the present request."""
        self.responded = False
        self.requested = False
        """It has had a request since it last sent anything."""
        self._address = address
        self._limits = limits
        self._booting_until = monotonic() + limits.booting_s if booting else 0.0
        """Until then, or until its first connection, a refused connection only means that the program is not up yet."""
        self._stopped = False
        self._queue: dict[ProxyRequest, None] = {}
        self._idle: deque[Upstream] = deque()
        self._dialer: asyncio.Task[None] | None = None
        self._trimmer: asyncio.TimerHandle | None = None

    @property
    def unused(self) -> bool:
        return not (self._queue or self._idle)

    def start(self, address: Address) -> None:
        self._address, self._stopped = address, False

    def stop(self) -> None:
        """Abort the connect in progress, and close connections: the idle now, the others as they are released."""
        self._stopped = True
        self._stop_dialing()
        self.close_idle()

    def take_activity(self) -> tuple[bool, bool]:
        """Since the last call: whether the program has responded, and whether it has left a request unanswered."""
        activity = self.responded, self.requested or bool(self.awaiting_response or self._queue)
        self.responded = self.requested = False
        return activity

    def acquire(self, request: ProxyRequest) -> None:
        self.requested = True
        if self._idle and not request.fresh:
            self._idle.pop().assign(request)
            return
        self._queue[request] = None
        if not self._dialer:
            self._dialer = asyncio.create_task(self._dial())

    def cancel(self, request: ProxyRequest) -> None:
        """Take a request out of the queue. The last to leave aborts the connect in progress."""
        if request in self._queue:
            del self._queue[request]
            if not self._queue:
                self._stop_dialing()

    def offer(self, upstream: Upstream) -> None:
        if self._stopped or upstream.transport.is_closing():
            upstream.close()
        elif self._queue and (request := self._next(upstream)):
            upstream.assign(request)
        elif len(self._idle) >= self._limits.pooled or (not upstream.reused and upstream.has_output):
            upstream.close()
        else:
            upstream.idle_since = monotonic()
            self._idle.append(upstream)
            if not self._trimmer:
                self._trim()

    def forget(self, upstream: Upstream) -> None:
        self.unanswered.discard(upstream)
        if upstream.idle_since is not None:
            upstream.idle_since = None
            self._idle.remove(upstream)

    def close_idle(self) -> None:
        while self._idle:
            self._idle[0].close()
        self._trim()

    def _next(self, upstream: Upstream) -> ProxyRequest | None:
        for request in self._queue:
            if not (request.fresh and upstream.reused):
                del self._queue[request]
                return request
        return None

    def _trim(self) -> None:
        """Close the connections that have idled too long, and come back for the next."""
        if self._trimmer:
            self._trimmer.cancel()
            self._trimmer = None
        limit_s = YIELD_AFTER_S if self.unanswered else self._limits.pooled_s
        while self._idle:
            left_s = (self._idle[0].idle_since or 0) + limit_s - monotonic()
            if left_s > 0:
                self._trimmer = asyncio.get_running_loop().call_later(max(left_s, YIELD_AFTER_S), self._trim)
                return
            self._idle[0].close()

    def _stop_dialing(self) -> None:
        if self._dialer:
            self._dialer.cancel()
            self._dialer = None

    async def _dial(self) -> None:
        """Connect for the queue, one handshake at a time.

        Several at once could overflow a short backlog after they had succeeded on our side, and a request
        that was sent on such a connection cannot be taken back.
        """
        try:
            while self._queue:
                await self._add_connection()
        finally:
            if self._dialer is asyncio.current_task():
                self._dialer = None

    async def _add_connection(self) -> None:
        timeouts, pauses = delays(FIRST_TIMEOUT_S, MAX_TIMEOUT_S), delays(FIRST_BACKOFF_S, MAX_BACKOFF_S)
        timeout_s = next(timeouts)
        while self._queue:
            try:
                upstream = await self._connect(timeout_s)
            except TimeoutError:
                timeout_s = next(timeouts)
            except OSError as error:
                if monotonic() >= self._booting_until:
                    self._report(error)
                await asyncio.sleep(next(pauses))
            else:
                self._booting_until = 0.0
                self.unanswered.add(upstream)
                self._trim()
                self.offer(upstream)
                return

    async def _connect(self, timeout_s: float) -> Upstream:
        sock = socket.socket(socket.AF_INET6 if ":" in self._address.host else socket.AF_INET)
        return await self._connect_by(sock, self._address, timeout_s)

    async def _connect_by(self, sock: socket.socket, address: Address, timeout_s: float) -> Upstream:
        loop = asyncio.get_running_loop()
        try:
            sock.setblocking(False)
            await _handshake(sock, address, timeout_s)
        except BaseException:
            sock.close()
            raise
        _, upstream = await loop.create_connection(lambda: Upstream(self, sock), sock=sock)
        return upstream

    def _connect_error(self, error: OSError) -> HttpError:
        advice = "Check that it listens on $PORT, on all addresses. If it is slow to start, give it a `ready` probe."
        return HttpError(502, "ConnectFailed", f"The program takes no connection ({cause_of(error)}). {advice}")

    def _report(self, cause: OSError) -> None:
        error = self._connect_error(cause)
        for request in list(self._queue):
            if request in self._queue:
                request.connect_failed(error)


async def _handshake(sock: socket.socket, address: Address, timeout_s: float) -> None:
    try:
        async with asyncio.timeout(timeout_s):
            await asyncio.get_running_loop().sock_connect(sock, (address.host, address.port))
    except TimeoutError:
        # A busy loop runs its timers before it polls. The program must not see a good connection thrown away.
        with suppress(OSError):
            sock.getpeername()
            return
        raise
