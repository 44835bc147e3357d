"""An exchange whose client speaks HTTP/2."""

from time import monotonic

from berth.router.downstream.exchange import Exchange
from berth.router.downstream.http2.stream import Stream
from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import as_chunk
from berth.router.http.heads import RequestHead, ResponseHead
from berth.router.http.versions import response_as_fields, trailers_as_fields, trailers_as_text
from berth.router.request import Channel, Disposition
from berth.router.routing.table import RouteTable


class Http2Exchange(Exchange):
    def __init__(self, stream: Stream, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request)
        self._stream = stream
        self._uploading = request.has_body
        self._length_left = request.length or 0

    # From the client to the program.

    def deliver(self, channel: Channel) -> None:
        self._sent_at = monotonic()
        channel.write(self._request.forwarded)
        if self._uploading:
            # Answered here, because an HTTP/1.0 program never would.
            if self._request.expects_continue:
                self._stream.inform([(b":status", b"100")])
            self._stream.widen(self._table.limits.window_bytes)
            self.advance()

    @property
    def _awaits_body(self) -> bool:
        return self._uploading and self.channel is not None and not self.channel.write_paused

    def advance(self) -> None:
        """Pass on what the client has sent, if the program has room."""
        if not (self.channel and self._awaits_body):
            return
        try:
            data = self._next_chunks() if self._request.chunked else self._next_bytes()
        except ParseError as error:
            self.refuse(HttpError(400, "BadRequest", f"The request is not sound HTTP/2: {error}."))
            return
        if data:
            self._sent_at = monotonic()
            self.channel.write(data)

    def _next_chunks(self) -> bytes:
        chunk = as_chunk(self._stream.take())
        if not self._stream.input_ended:
            return chunk
        trailers, self._uploading = trailers_as_text(self._stream.trailers), False
        return b"%b0\r\n%b\r\n" % (chunk, trailers)

    def _next_bytes(self) -> bytes:
        data = self._stream.take()
        self._length_left -= len(data)
        if self._length_left < 0 or (self._length_left and self._stream.input_ended):
            raise ParseError("the body's length is not its Content-Length")
        self._uploading = self._length_left > 0
        return data

    def drained(self) -> None:
        self._sent_at = monotonic()
        self.advance()

    # From the program to the client.

    def _inform(self, response: ResponseHead) -> None:
        self._stream.inform(response_as_fields(response.forwarded()))

    def _respond_at_once(self, head: bytes, body: bytes) -> bool:
        self.finish(Disposition.CLOSE if self._uploading else Disposition.REUSE)
        self._stream.answer(response_as_fields(head), body)
        return True

    def _respond(self, response: ResponseHead, data: bytes) -> None:
        if response.status == 101:
            raise ParseError("it switched protocols unasked")
        fields = response_as_fields(response.forwarded())
        body = response.body(self._request.method)
        payload, excess = body.read(data)  # If this fails, the client can still be told why.
        if body.done and not body.trailers:
            self._release(excess)
            self._stream.answer(fields, payload)
        else:
            self._download = body
            self._stream.begin(fields)
            self._pass_on(payload, excess)

    def _relay(self, data: bytes) -> None:
        assert self._download
        self._pass_on(*self._download.read(data))

    def _pass_on(self, payload: bytes, excess: bytes) -> None:
        assert self._download
        self._stream.write(payload)
        if self._download.done:
            self._release(excess)
            self._stream.end(trailers_as_fields(self._download.trailers))

    def _release(self, excess: bytes) -> None:
        reusable = self._keep_upstream and not (self._uploading or excess)
        self.finish(Disposition.REUSE if reusable else Disposition.CLOSE)

    def _end_with(self, error: HttpError) -> None:
        self.finish(Disposition.CLOSE)
        if self._download is None:
            self._stream.refuse(error, head_only=self._request.method == b"HEAD")
        else:
            self._stream.reset()
