"""TLS on a connection that is already being read: a transport to the protocol above, a protocol to the socket below.

The event loop's own TLS cannot be given the bytes that showed a connection to be TLS, cannot wait for a certificate in
the middle of a handshake, and has no half-close. So this feeds `ssl` itself.
"""

import asyncio
import ssl
from contextlib import suppress
from typing import Any, Protocol

from berth.router.tls.certificates import Certificates, Session

RECORD_BYTES = 16 * 1024
MAX_HANDSHAKE_BYTES = 64 * 1024
"""No more is read until the handshake is over."""


class Reader(Protocol):
    """The protocol above."""

    def data_received(self, data: bytes) -> None: ...
    def eof_received(self) -> bool: ...
    def pause_writing(self) -> None: ...
    def resume_writing(self) -> None: ...
    def connection_lost(self, exc: Exception | None) -> None: ...


class Handshake:
    """Is given what the client sends, until `run` returns."""

    def __init__(self, socket: asyncio.Transport, certificates: Certificates) -> None:
        self.socket = socket
        self.input_ended = False
        self._certificates = certificates
        self._received = bytearray()
        self._arrived = asyncio.Event()
        self._begin(may_wait=True)

    def feed(self, data: bytes) -> None:
        self._received += data
        self.incoming.write(data)
        self._arrived.set()
        if len(self._received) > MAX_HANDSHAKE_BYTES:
            self.socket.pause_reading()

    def feed_eof(self) -> None:
        self.input_ended = True
        self._arrived.set()

    async def run(self, turns: asyncio.Semaphore) -> None:
        """Raises `ssl.SSLError`. Each step takes one of `turns` for a pass of the event loop, as signing is slow."""
        while True:
            await self._arrived.wait()
            async with turns:
                await asyncio.sleep(0)
            self._arrived.clear()
            try:
                self.session.do_handshake()
                return
            except ssl.SSLWantReadError:
                if self.input_ended:
                    raise
            except ssl.SSLError:
                if not self.session.waits:
                    raise
                await self._begin_again()
            finally:
                if not self.socket.is_closing():
                    self.socket.write(self.outgoing.read())

    def _begin(self, *, may_wait: bool) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session: Session = self._certificates.new_session(self.incoming, self.outgoing, may_wait=may_wait)

    async def _begin_again(self) -> None:
        """`ssl` cannot pause for a certificate. Nothing has been sent, so a new session can read the same hello."""
        host = self.session.server_name
        self._begin(may_wait=False)
        self.incoming.write(self._received)
        await self._certificates.obtain(host)
        self._arrived.set()


class TlsTransport(asyncio.Transport, asyncio.BufferedProtocol):
    def __init__(self, handshake: Handshake, scratch: memoryview, reader: Reader) -> None:
        self._socket, self._session = handshake.socket, handshake.session
        self._incoming, self._outgoing = handshake.incoming, handshake.outgoing
        self._scratch = scratch
        self._reader = reader
        self._input_ended = False
        self._output_ended = False

    # What the event loop calls.

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._scratch

    def buffer_updated(self, nbytes: int) -> None:
        if self._input_ended or self._output_ended:
            return
        incoming, session, data, closed = self._incoming, self._session, b"", False
        incoming.write(self._scratch[:nbytes])
        try:
            # Reading until there is no more would cost an exception, and asking for too much an allocation.
            while size := incoming.pending or session.pending():
                if not (record := session.read(min(size, RECORD_BYTES))):
                    closed = True
                    break
                data += record
        except ssl.SSLWantReadError:
            pass
        except ssl.SSLError:
            self._socket.abort()
            return
        if data:
            self._reader.data_received(data)
        if closed:
            self.eof_received()

    def eof_received(self) -> bool:
        """At the client's `close_notify` or its FIN, whichever comes first."""
        if not self._input_ended:
            self._input_ended = True
            if not self._reader.eof_received():
                self.close()
        return not self._output_ended

    def pause_writing(self) -> None:
        self._reader.pause_writing()

    def resume_writing(self) -> None:
        self._reader.resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        self._reader.connection_lost(exc)
        del self._reader  # It refers back to this, and a session's buffers should not wait for the collector.

    # What the protocol above calls.

    def write(self, data: bytes | bytearray | memoryview) -> None:
        try:
            self._session.write(data)
        except ssl.SSLError:  # The session has failed, and the protocol is about to hear of it.
            self._socket.abort()
        else:
            self._socket.write(self._outgoing.read())

    def write_eof(self) -> None:
        """Input is discarded from here on."""
        self._notify()
        self._socket.write_eof()

    def close(self) -> None:
        self._notify()
        self._socket.close()

    def _notify(self) -> None:
        if not (self._output_ended or self._socket.is_closing()):
            self._output_ended = True
            with suppress(ssl.SSLError):  # It would like the client's notice too, which nobody needs.
                self._session.unwrap()
            self._socket.write(self._outgoing.read())

    def abort(self) -> None:
        self._socket.abort()

    def is_closing(self) -> bool:
        return self._socket.is_closing()

    def get_write_buffer_size(self) -> int:
        return self._socket.get_write_buffer_size()

    def pause_reading(self) -> None:
        self._socket.pause_reading()

    def resume_reading(self) -> None:
        self._socket.resume_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        return self._socket.get_extra_info(name, default)
