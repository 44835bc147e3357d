"""One request and its response, as a program that speaks HTTP/1.1 has them. Subclasses face the client.

The two directions are independent: a response may begin, or end, while the request's body still arrives.
"""

from abc import abstractmethod
from time import monotonic

from berth.router.downstream.client_request import ClientRequest
from berth.router.errors import HttpError, ParseError
from berth.router.http.bodies import Body, UntilClose
from berth.router.http.heads import ResponseHead, whole_response
from berth.router.http.syntax import head_length
from berth.router.request import Disposition

STALE_WITHIN_S = 1.0
"""A reused connection that closes later than this was not stale: the program was at work on the request."""


class Exchange(ClientRequest):
    _download: Body | None = None  # None until the response's head has been passed on.
    _partial_head = b""
    _sent_at = 0.0
    _may_repeat = True
    _keep_upstream = False

    @property
    @abstractmethod
    def _awaits_body(self) -> bool:
        """Whether the client is the one who keeps the request's body from moving."""

    @abstractmethod
    def _respond_at_once(self, head: bytes, body: bytes) -> bool:
        """Pass on a whole response and finish, if that leaves nothing to keep track of. Otherwise return False."""

    @abstractmethod
    def _respond(self, response: ResponseHead, data: bytes) -> None:
        """Pass on the final head, or a 101, and what has come after it."""

    @abstractmethod
    def _inform(self, response: ResponseHead) -> None:
        """Pass on any other 1xx."""

    @abstractmethod
    def _relay(self, data: bytes) -> None:
        """Pass on a piece of the response's body."""

    def received(self, data: bytes) -> None:
        if self._may_repeat:  # These are the first bytes.
            self._may_repeat = False
            whole = whole_response(data, self._table.limits.head_bytes)
            if whole and self._request.method != b"HEAD" and self._respond_at_once(whole[0], whole[1]):
                return
        try:
            if self._download is None:
                self._receive_heads(self._partial_head + data)
            else:
                self._relay(data)
        except ParseError as error:
            self.refuse(HttpError(502, "BadResponse", f'"{self.host}" did not answer in HTTP/1.1: {error}.'))

    def _receive_heads(self, data: bytes) -> None:
        limit = self._table.limits.head_bytes
        while length := head_length(data, limit):
            response, data = ResponseHead(data[:length]), data[length:]
            if response.status >= 200 or response.status == 101:
                # A program that refuses a request has often left its body unread, and would take it for the next.
                self._keep_upstream = response.keep_alive and (not self._request.has_body or response.status < 300)
                self._respond(response, data)
                return
            self._inform(response)
        if len(data) >= limit:
            raise ParseError(f"the head exceeds {limit} bytes")
        self._partial_head = data

    def output_ended(self) -> None:
        self.disconnected(clean=True)

    def disconnected(self, *, clean: bool) -> None:
        if clean and isinstance(self._download, UntilClose):
            self._download.done, self._keep_upstream = True, False
            self._relay(b"")
        elif self._met_stale_connection():
            assert self.channel
            self.channel.release(Disposition.CLOSE)
            self.channel, self.delivered, self._may_repeat = None, False, False
            self.fresh = True  # The other pooled connections have idled longer still.
            self._table.reconnect(self)
        else:
            message = f'"{self.host}" closed the connection without an answer. See `berth logs`.'
            self.refuse(self.suspension() or HttpError(502, "NoResponse", message))

    def _met_stale_connection(self) -> bool:
        assert self.channel
        prompt = monotonic() - self._sent_at < STALE_WITHIN_S
        return self.channel.reused and prompt and self._may_repeat and self._request.repeatable

    def check_deadline(self, now: float) -> None:
        limits = self._table.limits
        if not self.delivered:
            self.check_wait(now)
        elif self._awaits_body and now >= self._sent_at + limits.stall_s:
            self.refuse(HttpError(408, "RequestTimeout", f"The request's body stalled for {limits.stall_s:g}s."))
