"""Which attempts serve each host, who waits for one, and what is in flight.

A request is in one place at a time: in its host's queue, or in flight on a route. Until its first byte is
sent it can move from a route back to the queue.

The observer may call back into the table from any of its methods. So the table is put in order before each
such call, and nothing read before the call is trusted after it.
"""

import asyncio
import math
import random
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import CLOCK_BOOTTIME, clock_gettime, monotonic
from typing import Protocol

from berth.model.attempts import Address
from berth.model.directory import Backend, FailedCall, is_member_host
from berth.model.guards import Access, Guard
from berth.model.link.messages import Endpoint
from berth.model.link.metrics import Histogram, Tier, Traffic
from berth.net.shares import Shares, namespace_of
from berth.router.errors import HttpError, reason_alone, suspended, token_needed
from berth.router.http.sender import Network
from berth.router.limits import Limits
from berth.router.request import ProxyRequest
from berth.router.routing.access import objection
from berth.router.routing.routes import Activity, LocalRoute, RemoteRoute, Route, Routes
from berth.router.routing.sites import Sites
from berth.router.upstream.calls import Callees, CallPool, NoCallees
from berth.router.upstream.guest import CallGuest, GuestPool, no_guests
from berth.router.upstream.peer import PeerPools
from berth.router.upstream.pool import Pool

_PUBLIC = Guard()
_OVER_SHARE = HttpError(
    503, "TooManyConnections", "This namespace has all of its share of the router's connections. Try again shortly."
)


class Observer(Protocol):
    """Is told of demand. For one host or attempt, the calls of each pair strictly alternate."""

    def wanted(self, host: str) -> None:
        """A request now waits for the host, and none did before."""

    def authorized(self, host: str) -> None:
        """From now until it is unwanted, all who wait for the host have passed its guard."""

    def unwanted(self, host: str) -> None:
        """None waits any longer: they were served, were refused, timed out or left."""

    def busy(self, attempt: str) -> None:
        """A first request is in flight on an attempt of this node. No byte of it has been sent yet."""

    def idle(self, attempt: str) -> None:
        """The last request in flight has ended. Tunnels and streams count until they close."""


@dataclass(slots=True)
class _Queue:
    requests: dict[ProxyRequest, None] = field(default_factory=dict)
    explanation: HttpError | None = None
    authorized: bool = False
    guard: Guard = _PUBLIC


class RouteTable:
    def __init__(self, observer: Observer, limits: Limits = Limits()) -> None:  # noqa: B008 (it is frozen)
        self.limits = limits
        self.lease_until = math.inf
        """In CLOCK_BOOTTIME, which counts the machine's sleep. From then on exclusive routes are as if held."""
        self.waiting = 0
        """Requests in all queues together."""
        self.exposed = False
        """Whether clients reach this router off loopback, or through a listed proxy."""
        self.proxies: Sequence[Network] = ()
        """Those whose forwarded headers are believed."""
        self.behind_nat = False
        self.call_guest: CallGuest = no_guests
        self.callees: Callees = NoCallees()
        self.note_failed_call: Callable[[FailedCall], None] = lambda _: None
        self.peers = PeerPools(limits)
        self.sites = Sites()
        self.interpreter_calls = Shares()
        self.traffic = Traffic()
        self.route_of: dict[ProxyRequest, Route] = {}
        """Of each request that is in flight."""
        self._observer = observer
        self._routes: dict[str, Routes] = {}
        self._queues: dict[str, _Queue] = {}
        self._in_hand, self._waiting_hosts, self._followers = Shares(), Shares(), Shares()
        """The requests that wait or are in flight, the queues, and those who wait behind another for the same host."""

    # What the agent calls.

    def renew(self, until: float) -> None:
        """Move the end of the lease, and release those who waited only for that."""
        self.lease_until = until
        for host in list(self._queues):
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
        replaced = [r for r in routes.local.values() if r.attempt != attempt and (exclusive or r.exclusive)]
        for old in replaced:
            del routes.local[old.attempt]
        if not (route := routes.local.get(attempt)):
            inside = partial(self._new_port_pool, attempt, exclusive)
            pool = Pool(address, self.limits, booting=booting)
            route = routes.local[attempt] = LocalRoute(attempt, pool, new_port_pool=inside)
        route.exclusive, route.held, route.suspended, route.guard = exclusive, False, False, guard
        if woken_from:
            route.woken[woken_from] = monotonic()
        route.pool.start(address)
        routes.exclusive = route if exclusive else None

        for old in replaced:
            self._cut(old)
        if exclusive:
            for outranked in list(routes.remote.values()):
                self._reroute(outranked)
        self._readmit(route)
        self._release(host)

    def thawed(self, host: str, attempt: str) -> None:
        if route := self._local(host, attempt):
            route.woken[Tier.FROZEN] = monotonic()

    def hold(self, host: str, attempt: str, suspending: bool = False) -> None:
        """Give the attempt no new requests, and keep no idle connection. Requests already delivered go on."""
        if route := self._local(host, attempt):
            route.held = True
            route.suspended |= suspending
            route.stop()
            self._reroute(route)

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
                remote[endpoint] = RemoteRoute(endpoint.attempt, peer, guard=endpoint.guard)
        for endpoint, route in remote.items():
            route.listed = endpoint in named
        # One that is held has had a request misdirected, and is kept to the end of its cooldown.
        removed = [remote.pop(endpoint) for endpoint, route in list(remote.items()) if not (route.listed or route.held)]
        for route in removed:
            route.held = True
        self._forget_if_empty(host)

        for route in removed:
            self._reroute(route)
        self._release(host)

    def refuse(self, host: str, status: int, reason: str, message: str) -> None:
        """Answer all who wait for the host."""
        if queue := self._queues.get(host):
            error = HttpError(404, reason, message) if status == 404 else reason_alone(host, status, reason, message)
            for request in list(queue.requests):
                request.refuse(error)

    def explain(self, host: str, reason: str, message: str) -> None:
        """Set what waiters are told if their time runs out. It is forgotten once none waits."""
        if queue := self._queues.get(host):
            queue.explanation = reason_alone(host, 503, reason, message)

    def guard(self, host: str, guard: Guard) -> None:
        """Refuse those who wait for the host without its token, now and while any waits. The others are authorized."""
        if not (queue := self._queues.get(host)):
            return
        queue.guard = guard
        for request in list(queue.requests):
            if not self._passes(request, guard):
                request.refuse(token_needed(host))
        if queue.requests and not queue.authorized:
            queue.authorized = True
            self._observer.authorized(host)

    def wanted_by_stranger(self, host: str) -> bool:
        """Whether the first who waits for the host would need a token under `access: auto`."""
        queue = self._queues.get(host)
        return bool(queue and queue.requests and not next(iter(queue.requests)).is_local())

    def take_activity(self, host: str | None = None) -> dict[str, Activity]:
        """By attempt, for each actor of this node that has had any, or for one host alone."""
        all_routes = self._routes.values() if host is None else filter(None, [self._routes.get(host)])
        actors = (routes.exclusive for routes in all_routes if routes.exclusive)
        used = (route for route in actors if route.in_flight or route.pool.responded or route.pool.requested)
        return {route.attempt: route.take_activity() for route in used}

    def namespaces(self) -> set[str]:
        return {namespace_of(host) for host in self._routes}

    # What requests call.

    @property
    def leased(self) -> bool:
        return clock_gettime(CLOCK_BOOTTIME) < self.lease_until

    def pick(self, backends: Sequence[Backend]) -> Backend:
        """Hosts share the load by their numbers of ready replicas. If none has any, the first is waited for."""
        if len(backends) > 1 and any(ready := [self._ready_count(host) for host, _ in backends]):
            return random.choices(backends, ready)[0]
        return backends[0]

    def submit(self, request: ProxyRequest) -> None:
        if not self._in_hand.has_room(namespace_of(request.host), self.limits.connections):
            request.refuse(_OVER_SHARE)
        elif route := self._choose(request.host):
            self._dispatch(request, route)
        elif overflow := self._overflow(request.host):
            request.refuse(HttpError(503, "TooManyWaiting", f"{overflow}. Try again shortly."))
        else:
            self._enqueue(request)

    def admit(self, request: ProxyRequest) -> None:
        """Serve a peer's request from the very attempt that it names, or not at all."""
        route = self._local(request.host, request.attempt)
        if not route or (not self.leased if route.exclusive else route.held):
            request.misdirected()
        elif not self._in_hand.has_room(namespace_of(request.host), self.limits.connections):
            request.refuse(_OVER_SHARE)
        elif not route.held:
            self._dispatch(request, route)
        elif len(route.peer_requests) < self.limits.waiting_per_host:
            route.peer_requests[request] = None
        else:
            message = f'{len(route.peer_requests)} requests already wait for "{request.host}". Try again shortly.'
            request.refuse(HttpError(503, "TooManyWaiting", message))

    def resubmit(self, request: ProxyRequest) -> None:
        """Find a route anew for an undelivered request. It was admitted once, so no bound applies."""
        request.refused_since = None
        self._move(request)

    def reconnect(self, request: ProxyRequest) -> None:
        """Find another connection for an undelivered request, on its own route if that is still open."""
        if (route := self.route_of.get(request)) and not route.held:
            request.routed_at = monotonic()
            route.pool_for(request.port).acquire(request)
        else:
            self.resubmit(request)

    def fail_over(self, request: ProxyRequest) -> None:
        """Its route gives it no connection. Eject that for a while, and move the request if another is better."""
        now = monotonic()
        self.route_of[request].ejected_until = now + self.limits.ejected_s
        if (other := self._choose(request.host)) and other.ejected_until <= now:
            self._move(request)

    def misdirect(self, request: ProxyRequest) -> None:
        """Drop its route, which the peer does not serve. The cooldown keeps a stale endpoint from making a hot loop."""
        route = self.route_of[request]
        assert isinstance(route, RemoteRoute)
        if not route.held:
            # A member is named once, as soon as it is placed, and so before its node serves it.
            route.held, route.listed = True, route.listed and is_member_host(request.host)
            asyncio.get_running_loop().call_later(self.limits.misdirected_s, self._end_cooldown, request.host, route)
        self._reroute(route)

    def withdraw(self, request: ProxyRequest) -> None:
        """Forget a request, wherever it is."""
        if route := self.route_of.pop(request, None):
            if not request.delivered:
                route.cancel(request)
            del route.in_flight[request]
            self._in_hand.add(namespace_of(request.host), -1)
            if not route.in_flight and isinstance(route, LocalRoute):
                self._observer.idle(route.attempt)
        elif request.pinned and (held := self._local(request.host, request.attempt)):
            held.peer_requests.pop(request, None)
        elif (queue := self._queues.get(request.host)) and request in queue.requests:
            self._dequeue(queue, request)
            self._drop_if_empty(request.host)

    def expire(self, request: ProxyRequest) -> None:
        """Refuse a request that was not delivered in time."""
        queue = self._queues.get(request.host)
        if explanation := request.connect_error or (queue and queue.explanation):
            request.refuse(explanation)
            return
        what = "took no connection" if request in self.route_of else "was not ready"
        message = f'"{request.host}" {what} within {self.limits.wait_s:g}s. Try again, or ask `berth why`.'
        request.refuse(HttpError(503, "WaitTimeout", message))

    def count_wake(self, route: Route, first: ProxyRequest) -> None:
        """A wake takes as long as its first request has waited. One that no request waited for is not counted."""
        woken, route.woken = route.woken, {}
        if tier := next((tier for tier, at in woken.items() if first.arrived_at <= at), None):
            self.traffic.wakes.setdefault(tier, Histogram()).observe(monotonic() - first.arrived_at)

    def count_error(self, error: HttpError) -> None:
        """Where the request entered, so that one that was passed on counts once."""
        refusals, cause = self.traffic.refusals, (error.status.value, str(error.reason))
        refusals[cause] = refusals.get(cause, 0) + 1

    def close_idle_connections(self) -> None:
        for routes in self._routes.values():
            for route in routes.local.values():
                route.close_idle()

    # Routes.

    def _local(self, host: str, attempt: str) -> LocalRoute | None:
        routes = self._routes.get(host)
        return routes.local.get(attempt) if routes else None

    def _ready_count(self, host: str) -> int:
        routes = self._routes.get(host)
        return sum(not each.held for each in (*routes.local.values(), *routes.remote.values())) if routes else 0

    def _new_port_pool(self, attempt: str, is_actor: bool, port: int) -> Pool:
        if is_actor:
            return GuestPool(attempt, port, self.call_guest, self.limits)
        return CallPool(attempt, port, self.callees, self.limits)

    def _passes(self, request: ProxyRequest, guard: Guard) -> bool:
        if guard.access is Access.AUTO and not self.exposed and request.is_local():
            return True
        return guard.access is Access.PUBLIC or request.has_token(guard.digest)

    def _turn_away(self, request: ProxyRequest) -> bool:
        """Refuse a request for a service or a stream, if that needs a token which it lacks."""
        if error := objection(request, self.sites):
            request.refuse(error)
        return error is not None

    def _choose(self, host: str) -> Route | None:
        """The route that should take a request for the host now."""
        if not (routes := self._routes.get(host)):
            return None
        if route := routes.exclusive:
            return route if not route.held and self.leased else None
        return routes.least_busy()

    def _dispatch(self, request: ProxyRequest, route: Route) -> None:
        # Before it counts as in flight, which would thaw the actor.
        if route.exclusive or route.guard.digest:  # An actor, here or on another node.
            if not self._passes(request, route.guard):
                request.refuse(token_needed(request.host))
                return
        elif request.actor_only:
            request.refuse(HttpError(404, "NotFound", f'"{request.host}" is not an actor.'))
            return
        elif (request.origin or request.host in self.sites.directory.locked) and self._turn_away(request):
            return
        if call := request.call:
            request.port = self.callees.port_in_actor(route.attempt, call.port) if route.exclusive else call.port
        elif request.port is not None and isinstance(route, LocalRoute) and not route.exclusive:
            message = f'"{request.host}" is not an actor, so it has no other ports. Leave the port out of Host.'
            request.refuse(HttpError(404, "NotFound", message))
            return
        self.route_of[request], request.attempt = route, route.attempt
        request.routed_at = route.chosen_at = monotonic()
        route.in_flight[request] = None
        self._in_hand.add(namespace_of(request.host), 1)
        if len(route.in_flight) == 1 and isinstance(route, LocalRoute):
            self._observer.busy(route.attempt)
        if request in route.in_flight and not request.delivered:
            route.pool_for(request.port).acquire(request)

    def _move(self, request: ProxyRequest) -> None:
        self.withdraw(request)
        request.connect_error = None
        if request.pinned:
            self.admit(request)
        elif route := self._choose(request.host):
            self._dispatch(request, route)
        else:
            self._enqueue(request)

    def _reroute(self, route: Route) -> None:
        """Take back the requests that the route has not delivered."""
        for request in list(route.in_flight):
            if request in route.in_flight and not request.delivered:
                self.resubmit(request)

    def _readmit(self, route: LocalRoute) -> None:
        peer_requests, route.peer_requests = route.peer_requests, {}
        for request in peer_requests:
            self.admit(request)

    def _cut(self, route: LocalRoute) -> None:
        route.stop()
        requests, route.in_flight = route.in_flight, {}
        for request in requests:
            del self.route_of[request]
            self._in_hand.add(namespace_of(request.host), -1)
            route.cancel(request)
        if requests:
            self._observer.idle(route.attempt)
        for request in requests:
            if request.delivered:
                message = f'"{request.host}" stopped before it answered. It may have acted on the request.'
                request.refuse(suspended(request.host) if route.suspended else HttpError(502, "Stopped", message))
            else:
                self.resubmit(request)
        self._readmit(route)

    def _end_cooldown(self, host: str, route: RemoteRoute) -> None:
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

    # Queues.

    def _overflow(self, host: str) -> str | None:
        """Why no more may wait for the host, if so. Other hosts' full queues are never the reason why an actor
        that is here, or one that nobody has asked for yet, goes unserved."""
        queue, limits = self._queues.get(host), self.limits
        if queue and len(queue.requests) >= limits.waiting_per_host:
            return f'{limits.waiting_per_host} requests already wait for "{host}"'
        if (routes := self._routes.get(host)) and routes.local:
            return None
        if not queue and not self._waiting_hosts.has_room(namespace_of(host), limits.waiting_hosts):
            return "Requests already wait for as many of this namespace's hosts as its share of the router allows"
        if queue and not self._followers.has_room(namespace_of(host), limits.waiting):
            return "As many requests already wait as this namespace's share of the router allows"
        return None

    def _enqueue(self, request: ProxyRequest) -> None:
        if request.host in self.sites.directory.guarded and self._turn_away(request):
            return
        first = request.host not in self._queues
        queue = self._queues.setdefault(request.host, _Queue())
        if not self._passes(request, queue.guard):
            request.refuse(token_needed(request.host))
            return
        namespace = namespace_of(request.host)
        self._waiting_hosts.add(namespace, first)
        self._followers.add(namespace, bool(queue.requests))
        self._in_hand.add(namespace, 1)
        queue.requests[request] = None
        self.waiting += 1
        if first:
            self._observer.wanted(request.host)

    def _dequeue(self, queue: _Queue, request: ProxyRequest) -> None:
        del queue.requests[request]
        self.waiting -= 1
        self._in_hand.add(namespace := namespace_of(request.host), -1)
        self._followers.add(namespace, -bool(queue.requests))

    def _release(self, host: str) -> None:
        while (queue := self._queues.get(host)) and queue.requests and (route := self._choose(host)):
            self._dequeue(queue, request := next(iter(queue.requests)))
            self._dispatch(request, route)
        self._drop_if_empty(host)

    def _drop_if_empty(self, host: str) -> None:
        if (queue := self._queues.get(host)) and not queue.requests:
            del self._queues[host]
            self._waiting_hosts.add(namespace_of(host), -1)
            self._observer.unwanted(host)
