"""A fake router, with the real table's rules and none of its HTTP."""

from dataclasses import dataclass

from berth.agent.machine.events import DemandChanged, TrafficSeen, UseChanged
from tests.sim.harness.host import Process

WAIT_S = 30
BOUNCE_PAUSE_S = 0.05
ROUND_S = 1
GAVE_UP = 499


@dataclass(eq=False)
class Request:
    host: str
    takes_s: float
    patience_s: float
    """How long its client waits, once it is delivered."""
    delivered_at: float = 0
    status: int | None = None
    reason: str | None = None
    count: int | None = None
    """The program's memory, as this request left it."""
    attempt: str | None = None
    process: Process | None = None


class Router:
    def __init__(self, node):
        self._node, self._world = node, node.world
        self.lease_until = 0
        self._open = {}
        """By attempt: its host, and whether it is exclusive."""
        self._remote = {}
        self._lines = {}
        self._in_flight = {}
        self._heard, self._asked, self._told_of = set(), set(), set()

    def serving(self):
        """The attempts of this node that a request could reach now, each with its host."""
        leased = self._world.now < self.lease_until
        return {attempt: host for attempt, (host, exclusive) in self._open.items() if leased or not exclusive}

    def has_requests(self, attempt):
        return attempt in self._in_flight

    def request(self, request):
        self._world.later(WAIT_S, self._time_out, request)
        self._submit(request)

    # What the agent calls.

    def open(self, host, attempt, exclusive):
        self._open[attempt] = (host, exclusive)
        self._release(host)

    def hold(self, attempt):
        self._open.pop(attempt, None)

    def close(self, attempt):
        self.hold(attempt)
        for request in list(self._in_flight.get(attempt, ())):
            self._answer(request, 502)

    def set_remote(self, host, endpoints):
        self._remote[host] = list(endpoints)
        self._release(host)

    def renew(self, until):
        self.lease_until = until
        for host in list(self._lines):
            self._release(host)

    def refuse(self, host, status, reason):
        for request in list(self._lines.get(host, ())):
            self._turn_away(request, status, reason)

    def explain(self, host, reason):
        for request in self._lines.get(host, ()):
            request.reason = reason

    def tell_traffic(self, attempt):
        requests, heard = self._in_flight.get(attempt, ()), attempt in self._heard
        unanswered = bool(requests) or attempt in self._asked
        self._heard.discard(attempt)
        self._asked.discard(attempt)
        oldest_s = max((self._world.now - request.delivered_at for request in requests), default=None)
        self._tell(TrafficSeen(attempt, heard, unanswered, oldest_s, oldest_s or 0))

    def _make_round(self, attempt):
        if attempt in self._in_flight and self._node.router is self:
            self._world.later(ROUND_S, self._make_round, attempt)
        else:
            self._told_of.remove(attempt)
        self.tell_traffic(attempt)

    # Requests.

    def _alive(self, attempt):
        return attempt in self.serving() and self._node.host.processes[attempt].alive

    def _routes(self, host):
        local = [attempt for attempt, its in self.serving().items() if its == host and self._alive(attempt)]
        return local if local and self._open[local[0]][1] else local + self._remote.get(host, [])

    def _submit(self, request):
        if request.status is not None or self._node.router is not self:
            return
        if routes := self._routes(request.host):
            self._dispatch(request, self._world.random.choice(routes))
            return
        self._lines.setdefault(request.host, []).append(request)
        if len(self._lines[request.host]) == 1:
            self._tell(DemandChanged(request.host, True))

    def _release(self, host):
        if host in self._lines and self._routes(host):
            waiting = self._lines.pop(host)
            self._tell(DemandChanged(host, False))
            for request in waiting:
                self._submit(request)

    def _dispatch(self, request, route):
        if isinstance(route, str):
            self._deliver(request, route)
            return
        peer = self._node.peers.get(route.node)
        if peer and peer.router and not (peer.cut_off or self._node.cut_off) and peer.router._alive(route.attempt):
            peer.router._deliver(request, route.attempt)
        else:
            self._remote[request.host].remove(route)
            self._world.later(BOUNCE_PAUSE_S, self._submit, request)

    def _deliver(self, request, attempt):
        request.attempt, request.process = attempt, self._node.host.processes[attempt]
        self._in_flight.setdefault(attempt, []).append(request)
        request.delivered_at = self._world.now
        self._asked.add(attempt)
        if request.process.launch.actor and attempt not in self._told_of:
            self._told_of.add(attempt)
            self._world.soon(ROUND_S, self._make_round, attempt)
        self._world.later(request.takes_s, self._serve, request)
        if len(self._in_flight[attempt]) == 1:
            self._tell(UseChanged(attempt, True))

    def _serve(self, request):
        process = request.process
        if request.status is not None or self._node.router is not self:
            return
        if self._world.now >= request.delivered_at + request.patience_s:
            self._answer(request, GAVE_UP)
        elif process.alive and not self._node.host.answers(process):
            self._world.later(1, self._serve, request)
        elif process.alive:
            self._heard.add(request.attempt)
            self._asked.discard(request.attempt)
            request.count = process.memory = process.memory + 1
            self._node.host.write(process)
            self._node.on_served(process)
            self._answer(request, 200)
        else:
            self._answer(request, 502)

    def _answer(self, request, status):
        request.status = status
        self._in_flight[request.attempt].remove(request)
        if not self._in_flight[request.attempt]:
            del self._in_flight[request.attempt]
            self._tell(UseChanged(request.attempt, False))

    def _time_out(self, request):
        if request in self._lines.get(request.host, ()):
            self._turn_away(request, 503, request.reason)
        elif request.attempt is None:
            request.status = request.status or 503

    def _turn_away(self, request, status, reason):
        request.status, request.reason = status, reason
        self._lines[request.host].remove(request)
        if not self._lines[request.host]:
            del self._lines[request.host]
            self._tell(DemandChanged(request.host, False))

    def _tell(self, event):
        if self._node.router is self:
            self._node.tell(event)
