"""Which attempts serve each host, who waits for one, and what is in flight.

A request is in one place at a time: in its host's line, or in flight on a route. Until its first byte is
sent it can move from a route back to the line.

The observer may call back into the table from any of its methods. So the table is put in order before each
such call, and nothing read before the call is trusted after it.
"""

import asyncio
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from time import CLOCK_BOOTTIME, clock_gettime, monotonic
from typing import Protocol

from berth.model.attempts import Address, Guard
from berth.model.link.messages import Endpoint
from berth.model.link.metrics import Histogram, Tier, Traffic
from berth.router.errors import Refusal, no_other_ports, token_needed
from berth.router.limits import Limits
from berth.router.peer.outgoing import Peers
from berth.router.routing.guests import CallGuest, GuestPool, no_guests
from berth.router.routing.request import Request
from berth.router.routing.routes import Activity, LocalRoute, RemoteRoute, Route, Routes
from berth.router.routing.upstream import Pool

__all__ = ["Limits", "Observer", "RouteTable"]

_PUBLIC = Guard()


class Observer(Protocol):
    """Hears of demand. For one host or attempt, the calls of each pair strictly alternate."""

    def wanted(self, host: str) -> None:
        """A request now waits for the host, and none did before."""

    def vouched(self, host: str) -> None:
        """From now until it is unwanted, all who wait for the host have passed its guard."""

    def unwanted(self, host: str) -> None:
        """None waits any longer: they were served, were refused, timed out or left."""

    def busy(self, attempt: str) -> None:
        """A first request is in flight on an attempt of this node. No byte of it has been sent yet."""

    def idle(self, attempt: str) -> None:
        """The last request in flight has ended. Tunnels and streams count until they close."""


@dataclass(slots=True)
class _Line:
    requests: dict[Request, None] = field(default_factory=dict)
    explanation: Refusal | None = None
    vouched: bool = False
    digest: str | None = None


class RouteTable:
    def __init__(self, observer: Observer, limits: Limits = Limits()) -> None:  # noqa: B008 (it is frozen)
        self.limits = limits
        self.lease_until = math.inf
        """In CLOCK_BOOTTIME, which counts the machine's sleep. From then on exclusive routes are as if held."""
        self.waiting = 0
        """Requests in all lines together."""
        self.exposed = False
        """Whether clients reach this router off loopback. To be set before there is a route."""
        self.call_guest: CallGuest = no_guests
        self.peers = Peers(limits)
        self.traffic = Traffic()
        self._observer = observer
        self._routes: dict[str, Routes] = {}
        self._lines: dict[str, _Line] = {}

    # What the agent calls.

    def renew(self, until: float) -> None:
        """Move the end of the lease, and release those who waited only for that."""
        self.lease_until = until
        for host in list(self._lines):
            self._release(host)

    def open(
        self,
        host: str,
        attempt: str,
        address: Address,
        exclusive: bool = True,
        guard: Guard = _PUBLIC,
        woken_from: Tier | None = None,
        booting: bool = False,
    ) -> None:
        """Route the host to this attempt: alone, or else as one replica. Its waiters are in flight on return."""
        routes = self._routes.setdefault(host, Routes())
        rivals = [r for r in routes.local.values() if r.attempt != attempt and (exclusive or r.exclusive)]
        for rival in rivals:
            del routes.local[rival.attempt]
        if not (route := routes.local.get(attempt)):
            inside = partial(GuestPool, attempt, call_guest=self.call_guest, limits=self.limits)
            pool = Pool(address, self.limits, booting=booting)
            route = routes.local[attempt] = LocalRoute(attempt, pool, new_guest_pool=inside)
        route.exclusive, route.held, route.digest = exclusive, False, self._demanded(guard)
        if woken_from:
            route.woken[woken_from] = monotonic()
        route.pool.start(address)
        routes.exclusive = route if exclusive else None

        for rival in rivals:
            self._cut(rival)
        if exclusive:
            for outranked in list(routes.remote.values()):
                self._recall(outranked)
        self._readmit(route)
        self._release(host)

    def thawed(self, host: str, attempt: str) -> None:
        if route := self._local(host, attempt):
            route.woken[Tier.FROZEN] = monotonic()

    def hold(self, host: str, attempt: str) -> None:
        """New requests wait or, if the route is not exclusive, go to other replicas. Those already delivered go on."""
        if route := self._local(host, attempt):
            route.held = True
            route.stop()
            self._recall(route)

    def close(self, host: str, attempt: str) -> None:
        """Forget the route. Requests already delivered are cut; the others go to another, or wait for one."""
        if route := self._local(host, attempt):
            routes = self._routes[host]
            del routes.local[attempt]
            routes.exclusive = None  # Either this was it, or there was none.
            self._forget_if_empty(host)
            self._cut(route)

    def set_remote(self, host: str, endpoints: Iterable[Endpoint]) -> None:
        """Replace the host's routes on other nodes. Requests already delivered go on while their peer lives."""
        remote = self._routes.setdefault(host, Routes()).remote
        named = {endpoint: endpoint.peer for endpoint in endpoints if endpoint.peer}
        for endpoint, address in named.items():
            if endpoint not in remote:
                peer = self.peers.get(endpoint.node, address)
                remote[endpoint] = RemoteRoute(endpoint.attempt, peer, digest=self._demanded(endpoint.guard))
        for endpoint, route in remote.items():
            route.listed = endpoint in named
        # One that is held has bounced a request, and is kept to the end of its rest.
        removed = [remote.pop(endpoint) for endpoint, route in list(remote.items()) if not (route.listed or route.held)]
        for route in removed:
            route.held = True
        self._forget_if_empty(host)

        for route in removed:
            self._recall(route)
        self._release(host)

    def refuse(self, host: str, status: int, reason: str, message: str) -> None:
        """Answer all who wait for the host."""
        if line := self._lines.get(host):
            refusal = Refusal(status, reason, message)
            for request in list(line.requests):
                request.refuse(refusal)

    def explain(self, host: str, reason: str, message: str) -> None:
        """Set what waiters are told if their time runs out. It is forgotten once none waits."""
        if line := self._lines.get(host):
            line.explanation = Refusal(503, reason, message)

    def guard(self, host: str, guard: Guard) -> None:
        """Refuse those who wait for the host without its token, now and while any waits. Vouch for the others."""
        if not (line := self._lines.get(host)):
            return
        digest = line.digest = self._demanded(guard)
        for request in list(line.requests):
            if digest is not None and not request.bears(digest):
                request.refuse(token_needed(host))
        if line.requests and not line.vouched:
            line.vouched = True
            self._observer.vouched(host)

    def take_activity(self, host: str | None = None) -> dict[str, Activity]:
        """By attempt, for each actor of this node that has had any, or for one host alone."""
        all_routes = self._routes.values() if host is None else filter(None, [self._routes.get(host)])
        actors = (routes.exclusive for routes in all_routes if routes.exclusive)
        used = (route for route in actors if route.in_flight or route.pool.heard or route.pool.asked)
        return {route.attempt: route.take_activity() for route in used}

    # What requests call.

    @property
    def leased(self) -> bool:
        return clock_gettime(CLOCK_BOOTTIME) < self.lease_until

    def submit(self, request: Request) -> None:
        if route := self._choose(request.host):
            self._dispatch(request, route)
        elif crowd := self._crowd(request.host):
            request.refuse(Refusal(503, "TooManyWaiting", f"{crowd}. Try again shortly."))
        else:
            self._enqueue(request)

    def admit(self, visit: Request) -> None:
        """Serve a peer's visit from the very attempt that it names, or not at all."""
        route = self._local(visit.host, visit.attempt)
        if not route or (not self.leased if route.exclusive else route.held):
            visit.bounced()
        elif not route.held:
            self._dispatch(visit, route)
        elif len(route.visits) < self.limits.waiting_per_host:
            route.visits[visit] = None
        else:
            message = f'{len(route.visits)} requests already wait for "{visit.host}". Try again shortly.'
            visit.refuse(Refusal(503, "TooManyWaiting", message))

    def resubmit(self, request: Request) -> None:
        """Find a route anew for an undelivered request. It was admitted once, so no bound applies."""
        request.refused_since = None
        self._move(request)

    def reconnect(self, request: Request) -> None:
        """Find another connection for an undelivered request, on its own route if that is still open."""
        if request.route and not request.route.held:
            request.routed_at = monotonic()
            request.route.lender(request.port).lend(request)
        else:
            self.resubmit(request)

    def pass_over(self, request: Request) -> None:
        """Its route gives it no connection. Shun that for a while, and move the request if another is better."""
        assert request.route
        now = monotonic()
        request.route.shunned_until = now + self.limits.shunned_s
        if (other := self._choose(request.host)) and other.shunned_until <= now:
            self._move(request)

    def bounce(self, request: Request) -> None:
        """Drop its route, which the peer has disowned. The rest keeps a stale endpoint from making a hot loop."""
        route = request.route
        assert isinstance(route, RemoteRoute)
        if not route.held:
            route.held, route.listed = True, False
            asyncio.get_running_loop().call_later(self.limits.bounced_s, self._end_rest, request.host, route)
        self._recall(route)

    def withdraw(self, request: Request) -> None:
        """Forget a request, wherever it is."""
        if route := request.route:
            request.route = None
            if not request.delivered:
                route.cancel(request)
            del route.in_flight[request]
            if not route.in_flight and isinstance(route, LocalRoute):
                self._observer.idle(route.attempt)
        elif awaited := self._local(request.host, request.attempt):
            awaited.visits.pop(request, None)
        elif (line := self._lines.get(request.host)) and request in line.requests:
            del line.requests[request]
            self.waiting -= 1
            self._drop_if_empty(request.host)

    def expire(self, request: Request) -> None:
        """Refuse a request that was not delivered in time."""
        line = self._lines.get(request.host)
        if explanation := request.obstacle or (line and line.explanation):
            request.refuse(explanation)
            return
        what = "took no connection" if request.route else "was not ready"
        message = f'"{request.host}" {what} within {self.limits.wait_s:g}s. Try again, or ask `berth why`.'
        request.refuse(Refusal(503, "WaitTimeout", message))

    def count_wake(self, route: Route, first: Request) -> None:
        """A wake takes as long as its first request has waited. One that no request waited for is not counted."""
        woken, route.woken = route.woken, {}
        if tier := next((tier for tier, at in woken.items() if first.arrived_at <= at), None):
            self.traffic.wakes.setdefault(tier, Histogram()).observe(monotonic() - first.arrived_at)

    def count_refusal(self, refusal: Refusal) -> None:
        """Where the request entered, so that one that was passed on counts once."""
        refusals, cause = self.traffic.refusals, (refusal.status.value, str(refusal.reason))
        refusals[cause] = refusals.get(cause, 0) + 1

    def close_idle_connections(self) -> None:
        for routes in self._routes.values():
            for route in routes.local.values():
                route.close_idle()

    # Routes.

    def _local(self, host: str, attempt: str | None) -> LocalRoute | None:
        routes = self._routes.get(host)
        return routes.local.get(attempt) if routes and attempt is not None else None

    def _demanded(self, guard: Guard) -> str | None:
        return guard.digest if guard.applies(exposed=self.exposed) else None

    def _choose(self, host: str) -> Route | None:
        """The route that should take a request for the host now."""
        if not (routes := self._routes.get(host)):
            return None
        if route := routes.exclusive:
            return route if not route.held and self.leased else None
        return routes.least_busy()

    def _dispatch(self, request: Request, route: Route) -> None:
        # Before it counts as in flight, which would thaw the actor.
        if route.digest is not None and not request.bears(route.digest):
            request.refuse(token_needed(request.host))
            return
        if request.port is not None and isinstance(route, LocalRoute) and not route.exclusive:
            request.refuse(no_other_ports(request.host))
            return
        request.route = route
        request.routed_at = route.chosen_at = monotonic()
        route.in_flight[request] = None
        if len(route.in_flight) == 1 and isinstance(route, LocalRoute):
            self._observer.busy(route.attempt)
        if request.route is route and not request.delivered:
            (route.pool if request.port is None else route.lender(request.port)).lend(request)

    def _move(self, request: Request) -> None:
        self.withdraw(request)
        request.obstacle = None
        if request.attempt is not None:
            self.admit(request)
        elif route := self._choose(request.host):
            self._dispatch(request, route)
        else:
            self._enqueue(request)

    def _recall(self, route: Route) -> None:
        """Take back the requests that the route has not delivered."""
        for request in list(route.in_flight):
            if request.route is route and not request.delivered:
                self.resubmit(request)

    def _readmit(self, route: LocalRoute) -> None:
        visits, route.visits = route.visits, {}
        for visit in visits:
            self.admit(visit)

    def _cut(self, route: LocalRoute) -> None:
        route.stop()
        requests, route.in_flight = route.in_flight, {}
        for request in requests:
            request.route = None
            route.cancel(request)
        if requests:
            self._observer.idle(route.attempt)
        for request in requests:
            if request.delivered:
                message = f'"{request.host}" stopped before it answered. It may have acted on the request.'
                request.refuse(Refusal(502, "Stopped", message))
            else:
                self.resubmit(request)
        self._readmit(route)

    def _end_rest(self, host: str, route: RemoteRoute) -> None:
        if route.listed:
            route.held = False
            self._release(host)
        else:
            routes = self._routes[host]
            routes.remote = {endpoint: other for endpoint, other in routes.remote.items() if other is not route}
            self._forget_if_empty(host)

    def _forget_if_empty(self, host: str) -> None:
        if not (self._routes[host].local or self._routes[host].remote):
            del self._routes[host]

    # Lines.

    def _crowd(self, host: str) -> str | None:
        """Why no more may wait for the host, if so. Other hosts' full lines are never the reason why an actor
        that is here, or one that nobody has asked for yet, goes unserved."""
        line, limits = self._lines.get(host), self.limits
        if line and len(line.requests) >= limits.waiting_per_host:
            return f'{limits.waiting_per_host} requests already wait for "{host}"'
        if (routes := self._routes.get(host)) and routes.local:
            return None
        if not line and len(self._lines) >= limits.waiting_hosts:
            return f"Requests already wait for {limits.waiting_hosts} other hosts"
        if line and self.waiting >= limits.waiting:
            return f"{limits.waiting} requests already wait at this router"
        return None

    def _enqueue(self, request: Request) -> None:
        first = request.host not in self._lines
        line = self._lines.setdefault(request.host, _Line())
        if line.digest is not None and not request.bears(line.digest):
            request.refuse(token_needed(request.host))
            return
        line.requests[request] = None
        self.waiting += 1
        if first:
            self._observer.wanted(request.host)

    def _release(self, host: str) -> None:
        while (line := self._lines.get(host)) and line.requests and (route := self._choose(host)):
            request = next(iter(line.requests))
            del line.requests[request]
            self.waiting -= 1
            self._dispatch(request, route)
        self._drop_if_empty(host)

    def _drop_if_empty(self, host: str) -> None:
        if (line := self._lines.get(host)) and not line.requests:
            del self._lines[host]
            self._observer.unwanted(host)
