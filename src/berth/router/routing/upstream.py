"""Connections to one attempt: making them without overrunning the program, lending them, and keeping them."""

import asyncio
import socket
import struct
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import cast

from berth.model.attempts import Address
from berth.model.backoff import delays
from berth.router.errors import Refusal, cause_of
from berth.router.limits import Limits
from berth.router.routing.request import Parting, Request

# A listener whose backlog is full drops the SYN, and the kernel would wait a second before the next.
FIRST_PATIENCE_S, MAX_PATIENCE_S = 0.01, 0.25
FIRST_BACKOFF_S, MAX_BACKOFF_S = 0.002, 0.05
# A program that serves one connection at a time answers no other while an idle one stays open.
GIVE_WAY_S = 0.02


def reset(transport: asyncio.Transport) -> None:
    """End a connection at once, in a way that cannot be taken for the end of its data."""
    if not transport.is_closing():
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    transport.abort()


class Upstream(asyncio.Protocol):
    """One connection. While it is lent, it is the borrower's `Channel`."""

    transport: asyncio.Transport

    def __init__(self, pool: "Pool", sock: socket.socket) -> None:
        self.choked = False
        self.reused = False
        self.idle_since: float | None = None
        self._pool = pool
        self._socket = sock
        self._borrower: Request | None = None
        self._greeting = b""  # From a program that speaks first, in the moment before the first loan.
        self._ended = False
        self._paused = False

    @property
    def spoken(self) -> bool:
        """Whether the program has said something that nobody has heard."""
        return self._ended or bool(self._greeting)

    def lend(self, borrower: Request) -> None:
        self.idle_since, self._borrower = None, borrower
        self._pool.awaited.add(self)
        borrower.connected(self)
        if self._greeting and self._borrower:
            greeting, self._greeting = self._greeting, b""
            self.data_received(greeting)
        if self._ended and self._borrower:
            self._borrower.output_ended()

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

    def release(self, parting: Parting) -> None:
        self._borrower = None
        self._pool.awaited.discard(self)
        if parting is Parting.KEEP and not self._ended:
            self.reused = True
            if self._paused:
                self.throttle(paused=False)
            self._pool.offer(self)
            return
        self._pool.forget(self)
        if parting is Parting.FLUSH:
            self.transport.close()
        elif parting is Parting.RESET:
            reset(self.transport)
        else:
            self.transport.abort()

    def close(self) -> None:
        self.release(Parting.CLOSE)

    # What the event loop calls.

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        if self._borrower:
            pool = self._pool
            if not self.reused:
                pool.unanswered.discard(self)
            pool.awaited.discard(self)
            pool.heard, pool.asked = True, False
            self._borrower.received(data)
        elif self.idle_since is None:
            self._greeting += data
        else:
            self.close()

    def pause_writing(self) -> None:
        self.choked = True

    def resume_writing(self) -> None:
        self.choked = False
        if self._borrower:
            self._borrower.drained()

    def eof_received(self) -> bool:
        self._ended = True
        if self._borrower:
            self._borrower.output_ended()
        elif self.idle_since is not None:
            self.close()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        # When a program answers an upload early and closes, our next write fails with its answer unread.
        with suppress(OSError):
            while self._borrower and (data := self._socket.recv(64 * 1024)):
                self._borrower.received(data)
        if self._borrower:
            self._borrower.disconnected(clean=isinstance(exc, BrokenPipeError))  # The FIN came before the reset.
        self._pool.forget(self)


class Pool:
    """Borrowers are served in order, each by whichever comes first: a returned connection or a new one."""

    def __init__(self, address: Address, limits: Limits, *, booting: bool = False) -> None:
        self.unanswered: set[Upstream] = set()
        """Connections on which the program has never spoken."""
        self.awaited: set[Upstream] = set()
        """Those on which it has not spoken to the present borrower."""
        self.heard = False
        self.asked = False
        """It has had a request since it last spoke."""
        self._address = address
        self._limits = limits
        self._booting_until = monotonic() + limits.booting_s if booting else 0.0
        """Until then, or until its first connection, a refusal only means that the program is not up yet."""
        self._stopped = False
        self._queue: dict[Request, None] = {}
        self._idle: deque[Upstream] = deque()
        self._dialer: asyncio.Task[None] | None = None
        self._trimmer: asyncio.TimerHandle | None = None

    def start(self, address: Address) -> None:
        self._address, self._stopped = address, False

    def stop(self) -> None:
        """Abort the connect in progress, and close connections: the idle now, the lent as they come back."""
        self._stopped = True
        self._stop_dialing()
        self.close_idle()

    def take_signs(self) -> tuple[bool, bool]:
        """Since the last call: whether the program has spoken, and whether it has left a request unanswered."""
        signs = self.heard, self.asked or bool(self.awaited or self._queue)
        self.heard = self.asked = False
        return signs

    def lend(self, borrower: Request) -> None:
        self.asked = True
        if self._idle and not borrower.fresh:
            self._idle.pop().lend(borrower)
            return
        self._queue[borrower] = None
        if not self._dialer:
            self._dialer = asyncio.create_task(self._dial())

    def cancel(self, borrower: Request) -> None:
        """Take a borrower out of the queue. The last to leave aborts the connect in progress."""
        if borrower in self._queue:
            del self._queue[borrower]
            if not self._queue:
                self._stop_dialing()

    def offer(self, upstream: Upstream) -> None:
        if self._stopped or upstream.transport.is_closing():
            upstream.close()
        elif self._queue and (borrower := self._next(upstream)):
            upstream.lend(borrower)
        elif len(self._idle) >= self._limits.pooled or (not upstream.reused and upstream.spoken):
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

    def _next(self, upstream: Upstream) -> Request | None:
        for borrower in self._queue:
            if not (borrower.fresh and upstream.reused):
                del self._queue[borrower]
                return borrower
        return None

    def _trim(self) -> None:
        """Close the connections that have idled too long, and come back for the next."""
        if self._trimmer:
            self._trimmer.cancel()
            self._trimmer = None
        limit_s = GIVE_WAY_S if self.unanswered else self._limits.pooled_s
        while self._idle:
            left_s = (self._idle[0].idle_since or 0) + limit_s - monotonic()
            if left_s > 0:
                self._trimmer = asyncio.get_running_loop().call_later(max(left_s, GIVE_WAY_S), self._trim)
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
        timeouts, pauses = delays(FIRST_PATIENCE_S, MAX_PATIENCE_S), delays(FIRST_BACKOFF_S, MAX_BACKOFF_S)
        patience_s = next(timeouts)
        while self._queue:
            try:
                upstream = await self._connect(patience_s)
            except TimeoutError:
                patience_s = next(timeouts)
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

    async def _connect(self, patience_s: float) -> Upstream:
        loop = asyncio.get_running_loop()
        sock = socket.socket(socket.AF_INET6 if ":" in self._address.host else socket.AF_INET)
        try:
            sock.setblocking(False)
            await _handshake(sock, self._address, patience_s)
        except BaseException:
            sock.close()
            raise
        _, upstream = await loop.create_connection(lambda: Upstream(self, sock), sock=sock)
        return upstream

    def _obstacle(self, error: OSError) -> Refusal:
        advice = "Check that it listens on $PORT, on all addresses. If it is slow to start, give it a `ready` probe."
        return Refusal(502, "ConnectFailed", f"The program takes no connection ({cause_of(error)}). {advice}")

    def _report(self, error: OSError) -> None:
        obstacle = self._obstacle(error)
        for borrower in list(self._queue):
            if borrower in self._queue:
                borrower.thwarted(obstacle)


async def _handshake(sock: socket.socket, address: Address, patience_s: float) -> None:
    try:
        async with asyncio.timeout(patience_s):
            await asyncio.get_running_loop().sock_connect(sock, (address.host, address.port))
    except TimeoutError:
        # A busy loop runs its timers before it polls. The program must not see a good connection thrown away.
        with suppress(OSError):
            sock.getpeername()
            return
        raise
