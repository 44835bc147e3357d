"""A client's request in any version of HTTP: what is checked before it is routed, and how it is refused."""

from abc import abstractmethod
from hmac import compare_digest

from berth.net.shares import namespace_of
from berth.router.downstream.base import RoutedRequest
from berth.router.errors import HttpError, as_e2b_expects
from berth.router.http.heads import RequestHead
from berth.router.request import Disposition
from berth.router.routing.sites import INTERPRETER, Answer
from berth.router.routing.table import RouteTable

_NO_SUCH_HOST = HttpError(
    404,
    "NotFound",
    "The Host header names no actor or service. Its first two labels are the name and the namespace, "
    "as in http://NAME.default.localhost:PORT/. A third, from p1 to p65535, is a port of an actor.",
)
_OVER_SHARE = HttpError(
    503,
    "TooManyConnections",
    "This namespace has all of its share of the router's interpreter calls. Try again shortly.",
)
# A 503 invites the client to try again, so it is only for a request that the program has not seen.
_STOPPING = HttpError(503, "ShuttingDown", "The router is stopping. Try again shortly.")
_STOPPED = HttpError(502, "ShuttingDown", "The router stopped before the answer came. The program may have acted.")


class ClientRequest(RoutedRequest):
    _interpreter_share = ""
    """The namespace that it counts against, while it passes through to the server."""

    def __init__(self, table: RouteTable, request: RequestHead) -> None:
        super().__init__(table, request.host)
        self.port, self.actor_only, self.origin = request.port, request.actor_only, request.origin
        self._request = request

    def submit(self) -> None:
        if self._table.sites and not self._follow_route():
            return
        if self.host:
            self._table.submit(self)
        else:
            self.refuse(_NO_SUCH_HOST)

    def _follow_route(self) -> bool:
        """False if that has ended the request."""
        try:
            backends = self._table.sites.direct(head := self._request)
        except Answer as answer:
            self._end_with(answer)
        except HttpError as error:
            self.refuse(error)
        else:
            if backends:
                host, self.call = self._table.pick(backends)
                head.route_to(host)
            self.host, self.port, self.actor_only, self.origin = head.host, head.port, head.actor_only, head.origin
            if self.host.startswith(INTERPRETER):
                self._take_interpreter_share(namespace_of(self.host))
        return not self.finished

    def _take_interpreter_share(self, namespace: str) -> None:
        if self._table.interpreter_calls.has_room(namespace, self._table.limits.interpreter_calls):
            self._table.interpreter_calls.add(namespace, 1)
            self.host, self._interpreter_share = INTERPRETER, namespace
        else:
            self.refuse(_OVER_SHARE)

    def finish(self, disposition: Disposition) -> None:
        if namespace := self._interpreter_share:
            self._interpreter_share = ""
            self._table.interpreter_calls.add(namespace, -1)
        super().finish(disposition)

    def is_local(self) -> bool:
        return self._request.is_local()

    @property
    def subscribes(self) -> bool:
        head = self._request
        return head.method == b"GET" and head.target.partition(b"?")[0] == b"/" and not (head.upgrade or head.has_body)

    def has_token(self, digest: str) -> bool:
        return any(compare_digest(digest, each) for each in self._request.token_digests)

    def shut_down(self) -> None:
        self.refuse(_STOPPED if self.delivered else _STOPPING)

    def refuse(self, error: HttpError) -> None:
        if not self.finished:
            error = as_e2b_expects(error, self.host) if self._request.port_first else error
            self._table.count_error(error)
            self._end_with(error)

    @abstractmethod
    def _end_with(self, error: HttpError) -> None:
        """Finish, and tell the client."""
