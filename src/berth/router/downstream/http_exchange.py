"""An exchange whose client speaks HTTP/1.1. A tunnel is one whose two bodies last until the connection closes."""

import asyncio
from time import monotonic
from typing import Protocol

from berth.router.downstream.exchange import Exchange
from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import NO_BODY, Sized, UntilClose
from berth.router.http.heads import RequestHead, ResponseHead
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable


class ClientSide(Protocol):
    """What an exchange needs of the `HttpConnection` that owns it."""

    transport: asyncio.Transport

    def advance(self) -> None: ...
    def answered(self, *, keep_alive: bool) -> None: ...
    def reset(self) -> None: ...


class HttpExchange(Exchange):
    def __init__(self, client: ClientSide, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request)
        self._client = client
        self._upload = request.body() if request.has_body else NO_BODY
        self._tunnel = False
        self._send_chunks = False
        self._keep_client = False
        self._probed = False
        self._sent_ahead = 0

    # From the client to the program.

    def deliver(self, channel: Channel) -> None:
        self._sent_at = monotonic()
        channel.write(self._request.forwarded)
        if self._upload is not NO_BODY:
            # Answered here, because an HTTP/1.0 program never would.
            if self._request.expects_continue:
                self._send_head(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._client.advance()

    @property
    def wants_input(self) -> bool:
        return not self._upload.done and self.channel is not None and not self.channel.write_paused

    @property
    def _awaits_body(self) -> bool:
        return self.wants_input and not self._tunnel

    def upload(self, data: bytes) -> bytes:
        """Pass on the part of `data` that is this request's, and return the rest. Only if `wants_input`."""
        assert self.channel
        payload, rest = self._upload.read(data)
        chunked = self._request.chunked and not self._tunnel
        self.channel.write(self._upload.as_chunks(payload) if chunked else payload)
        self._sent_at = monotonic()
        return rest

    def input_ended(self) -> None:
        """The client has sent all that it ever will, although the exchange `wants_input`."""
        assert self.channel
        if not self._tunnel:
            raise ParseError("the connection was closed before the body's end")
        self._upload.done = True
        self.channel.write_eof()

    def drained(self) -> None:
        self._sent_at = monotonic()
        self._client.advance()

    # From the program to the client.

    def _inform(self, response: ResponseHead) -> None:
        if self._request.http11:
            self._send_head(response.forwarded())

    def _respond_at_once(self, head: bytes, body: bytes) -> bool:
        if not (self._request.keep_alive and self._request.http11 and self._upload.done) or self._sent_ahead:
            return False
        self._client.transport.write(head + body)
        self.finish(Disposition.REUSE)
        self._client.answered(keep_alive=True)
        return True

    def _respond(self, response: ResponseHead, data: bytes) -> None:
        if response.status == 101:
            self._relay(data, self._begin_tunnel(response))
            self._client.advance()
        else:
            self._relay(data, self._begin_response(response))

    def _begin_response(self, response: ResponseHead) -> bytes:
        request = self._request
        self._download = response.body(request.method)
        sized = isinstance(self._download, Sized)
        self._send_chunks = not sized and request.http11
        self._keep_client = request.keep_alive and self._upload.done and (sized or request.http11)
        connection = request.connection_field(keep_alive=self._keep_client)
        return response.forwarded(chunked=self._send_chunks, connection=connection)

    def _begin_tunnel(self, response: ResponseHead) -> bytes:
        if not (self._request.upgrade and self._upload.done):
            raise ParseError("it switched protocols unasked, or before the request's end")
        self._tunnel, self._upload, self._download = True, UntilClose(), UntilClose()
        return response.forwarded()

    def _relay(self, data: bytes, head: bytes = b"") -> None:
        """The first piece goes in one write with the head."""
        body = self._download
        assert body
        try:
            payload, excess = body.read(data)
        except ParseError:
            if head:
                self._download = None  # Nothing has gone out, so the client can still be told why.
            raise
        if self._send_chunks:
            payload = body.as_chunks(payload)
        if head:
            self._send_head(head + payload)
        else:
            self._client.transport.write(payload)
        if body.done:
            reusable = self._keep_upstream and self._upload.done and not excess
            self.finish(Disposition.REUSE if reusable else Disposition.CLOSE)
            self._client.answered(keep_alive=self._keep_client)

    def _send_head(self, data: bytes) -> None:
        self._client.transport.write(data[self._sent_ahead :])
        self._sent_ahead = 0

    def probe(self) -> None:
        """Send the client one byte ahead of time, where one is certain to come.

        A client that has left and one that has only finished sending look alike, until they are sent
        something: the first then resets the connection.
        """
        if self._probed:
            return
        self._probed = True
        if self._download is None:
            self._client.transport.write(b"H")  # Of "HTTP/1.1".
            self._sent_ahead = 1
        elif self._send_chunks:
            self._client.transport.write(b"0")  # A leading zero for the next chunk's size.

    def _end_with(self, error: HttpError) -> None:
        """If the response has begun, all that can be done is to cut it visibly short."""
        if self._download is not None:
            self.finish(Disposition.CLOSE)
            self._client.reset()
            return
        keep_alive = self._request.keep_alive and self._upload.done
        connection = self._request.connection_field(keep_alive=keep_alive)
        self._send_head(error.response(connection=connection, head_only=self._request.method == b"HEAD"))
        self.finish(Disposition.CLOSE)
        self._client.answered(keep_alive=keep_alive)
