"""One request and its response, relayed between a client and a connection to a program.

The two directions are independent: a response may begin, or end, while the request's body still arrives.
A tunnel is an exchange whose two bodies last until the connection closes.
"""

import asyncio
from time import monotonic
from typing import Protocol

from berth.router.downstream.client_request import ClientRequest
from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import NO_BODY, Body, Sized, UntilClose
from berth.router.http.heads import RequestHead, ResponseHead
from berth.router.http.syntax import head_length
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable

STALE_WITHIN_S = 1.0
"""A reused connection that closes later than this was not stale: the program was at work on the request."""


class ClientSide(Protocol):
    """What an exchange needs of the `HttpConnection` that owns it."""

    transport: asyncio.Transport

    def advance(self) -> None: ...
    def answered(self, *, keep_alive: bool) -> None: ...
    def reset(self) -> None: ...


class HttpExchange(ClientRequest):
    def __init__(self, client: ClientSide, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request)
        self._client = client
        self._sent_at = 0.0
        self._may_repeat = True

        self._upload = request.body() if request.has_body else NO_BODY
        self._download: Body | None = None  # None until the response's head has been passed on.
        self._partial_head = b""
        self._tunnel = False
        self._send_chunks = False
        self._keep_client = False
        self._keep_upstream = False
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

    def received(self, data: bytes) -> None:
        self._may_repeat = False
        try:
            if self._download is None:
                self._receive_heads(self._partial_head + data)
            else:
                self._relay(b"", data)
        except ParseError as error:
            self.refuse(HttpError(502, "BadResponse", f'"{self.host}" did not answer in HTTP/1.1: {error}.'))

    def _receive_heads(self, data: bytes) -> None:
        limit = self._table.limits.head_bytes
        while length := head_length(data, limit):
            response, data = ResponseHead(data[:length]), data[length:]
            if response.status >= 200:
                self._respond(response, data)
                return
            if response.status == 101:
                self._relay(self._begin_tunnel(response), data)
                self._client.advance()
                return
            if self._request.http11:
                self._send_head(response.forwarded())
        if len(data) >= limit:
            raise ParseError(f"the head exceeds {limit} bytes")
        self._partial_head = data

    def _respond(self, response: ResponseHead, data: bytes) -> None:
        request = self._request
        # A program that refuses a request has often left its body unread, and would take it for the next.
        self._keep_upstream = response.keep_alive and (not request.has_body or response.status < 300)
        if request.keep_alive and request.http11 and self._upload.done and response.is_whole_body(data, request.method):
            # Most responses come in one read, and leave nothing to keep track of.
            self._send_head(response.forwarded() + data)
            self.finish(Disposition.REUSE if self._keep_upstream else Disposition.CLOSE)
            self._client.answered(keep_alive=True)
        else:
            self._relay(self._begin_response(response), data)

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

    def _relay(self, head: bytes, data: bytes) -> None:
        """Pass on a piece of the response's body. The first goes in one write with the head."""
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

    # Endings.

    def output_ended(self) -> None:
        self.disconnected(clean=True)

    def disconnected(self, *, clean: bool) -> None:
        if clean and isinstance(self._download, UntilClose):
            self._download.done, self._keep_upstream = True, False
            self._relay(b"", b"")
        elif self._met_stale_connection():
            assert self.channel
            self.channel.release(Disposition.CLOSE)
            self.channel, self.delivered, self._may_repeat = None, False, False
            self.fresh = True  # The other pooled connections have idled longer still.
            self._table.reconnect(self)
        else:
            message = f'"{self.host}" closed the connection without an answer. See `berth logs`.'
            self.refuse(HttpError(502, "NoResponse", message))

    def _met_stale_connection(self) -> bool:
        assert self.channel
        prompt = monotonic() - self._sent_at < STALE_WITHIN_S
        return self.channel.reused and prompt and self._may_repeat and self._request.repeatable

    def check_deadline(self, now: float) -> None:
        limits = self._table.limits
        if not self.delivered:
            self.check_wait(now)
        elif self.wants_input and not self._tunnel and now >= self._sent_at + limits.stall_s:
            self.refuse(HttpError(408, "RequestTimeout", f"The request's body stalled for {limits.stall_s:g}s."))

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
