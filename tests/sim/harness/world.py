"""The simulation's clock, its one source of chance, and its network."""

import heapq
import random
from dataclasses import dataclass
from itertools import count

import msgspec

from berth.model.link.messages import NodeFrame, ServerFrame


@dataclass
class Odds:
    """The chance of each fault at each opportunity. All zero is a healthy world."""

    drop: float = 0
    duplicate: float = 0
    delay: float = 0
    crash: float = 0
    fail: float = 0
    hang: float = 0


class World:
    def __init__(self, seed):
        self.random = random.Random(seed)
        self.now = 1_000_000.0
        self.odds = Odds()
        self.after_each_step = lambda: None
        self.trace = []
        self._agenda = []
        self._serial = count()

    def new_id(self):
        return f"{next(self._serial):08}"

    def chance(self, odds):
        return odds > 0 and self.random.random() < odds

    def later(self, delay_s, work, *arguments):
        heapq.heappush(self._agenda, (self.now + delay_s, next(self._serial), work, arguments))

    def soon(self, longest_s, work, *arguments):
        self.later(self.random.uniform(longest_s / 10, longest_s), work, *arguments)

    def note(self, who, what):
        self.trace.append((self.now, who, what))

    def run(self, duration_s, until=lambda: False):
        """Let time pass. True if `until` came to hold first."""
        end = self.now + duration_s
        while not until():
            if not self._agenda or self._agenda[0][0] > end:
                self.now = end
                return False
            self.now, _, work, arguments = heapq.heappop(self._agenda)
            work(*arguments)
            self.after_each_step()
        return True


class Alarm:
    """A timer that follows a core's earliest deadline, as `berth.system.clock.AlarmClock` does."""

    def __init__(self, world, ring):
        self._world, self._ring, self._at = world, ring, None

    def set(self, at):
        if at != self._at and at is not None:
            self._world.later(max(0, at - self._world.now) + 0.001, self._due, at)
        self._at = at

    def _due(self, at):
        if at == self._at:
            self._at = None
            self._ring()


class Wire:
    """One connection. Frames cross it as bytes, in order unless a fault strikes."""

    def __init__(self, world, node, server):
        self.id = int(world.new_id())
        self._world, self._node, self._server = world, node, server
        self._clear_at = {NodeFrame: 0, ServerFrame: 0}

    def to_server(self, frame):
        self._carry(NodeFrame, frame, self._server.receive)

    def to_node(self, frame):
        self._carry(ServerFrame, frame, self._node.receive)

    def close(self):
        """Each end learns of it behind the frames already on their way, unless the network is cut."""
        for direction, end in ((NodeFrame, self._server), (ServerFrame, self._node)):
            self._travel(direction, lambda end=end: end.wire_closed(self))

    def _carry(self, direction, frame, receive):
        world, data = self._world, msgspec.msgpack.encode(frame)

        def arrive():
            receive(self, msgspec.msgpack.decode(data, type=direction))

        if world.chance(world.odds.duplicate):
            world.soon(3, self._unless_cut, arrive)
        if not world.chance(world.odds.drop):
            self._travel(direction, arrive)

    def _travel(self, direction, arrive):
        world = self._world
        latency_s = world.random.uniform(0, 12 if world.chance(world.odds.delay) else 0.004)
        self._clear_at[direction] = max(self._clear_at[direction], world.now + latency_s) + 1e-6
        world.later(self._clear_at[direction] - world.now, self._unless_cut, arrive)

    def _unless_cut(self, arrive):
        if not self._node.cut_off:
            arrive()
