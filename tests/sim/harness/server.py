"""The real engine in a fake shell: a store of encoded rows, group commits that take time, and crashes."""

import msgspec

from berth.core.engine import Engine
from berth.core.events import (
    ROUTINE,
    FrameArrived,
    FramesArrived,
    LinkClosed,
    ObjectsDue,
    ServerResumed,
    SnapshotCopied,
    StoreDiscarded,
    TimePassed,
)
from berth.core.records.objects import Stored
from berth.core.state.outcome import CompleteOperation, DiscardStored, Fire, HangUp, Send
from berth.core.status.views import view
from berth.kinds.catalog import any_row, policies
from tests.sim.harness.world import Alarm

STORE_ID = "store"


class Server:
    def __init__(self, world, lease_s):
        self._frames = []
        self.world, self.lease_s = world, lease_s
        self._decode = msgspec.json.Decoder(any_row()).decode
        self.lazy = False
        self.steps = 0
        self.rows = {}
        self.live = set()
        self.snapshots = {}
        self.events = []
        self.conclusions = []
        self.on_commit = lambda outcome: None
        self.on_fire = lambda fire: None
        self.engine = None
        self._wires, self._expiring = {}, set()
        self._gathering, self._writing = [], []
        self._alarm = Alarm(world, lambda: self.step(TimePassed()))
        self.start()

    @property
    def cluster(self):
        self.engine.cluster.now = self.world.now
        return self.engine.cluster

    def start(self):
        if self.engine is None:
            rows = [self.stored(row_id) for row_id in self.rows if row_id in self.live]
            self.engine = Engine(rows, policies(), lease_s=self.lease_s, new_id=self.world.new_id, store_id=STORE_ID)
            self.step(ServerResumed())

    def crash(self, restart_after_s=None):
        self.world.note("server", "crashes")
        self.engine, self._gathering, self._writing = None, [], []
        self._alarm.set(None)
        for wire in self._wires.values():
            wire.close()
        self._wires, self._frames = {}, []
        if restart_after_s is not None:
            self.world.later(restart_after_s, self.start)

    def stored(self, row_id):
        return self._decode(self.rows[row_id]) if row_id in self.rows else None

    def view(self, key):
        self._load([key])
        shown = view(self.cluster, key)
        self._unload([key])
        return shown

    def accept(self, wire):
        self._wires[wire.id] = wire

    def receive(self, wire, frame):
        if wire.id in self._wires and self.lazy and isinstance(frame.message, ROUTINE):
            self._frames.append(FrameArrived(wire.id, frame))
            self.world.later(0.001, self._take_frames)
        elif wire.id in self._wires:
            self.step(FrameArrived(wire.id, frame))

    def _take_frames(self):
        if frames := self._frames:
            self._frames = []
            self.step(FramesArrived(frames))

    def wire_closed(self, wire):
        if self._wires.pop(wire.id, None):
            self.step(LinkClosed(wire.id))

    def step(self, event):
        self._take_frames()
        needed = Engine.needs(event)
        self._load(needed)
        try:
            outcome = self.engine.step(event, self.world.now, lazily=self.lazy and not isinstance(event, TimePassed))
            self.steps += 1
            self.world.note("server", event)
            self._gathering.append(outcome)
        finally:
            self._unload(needed)
        self._alarm.set(self.engine.next_alarm())
        self._write()

    def take_copy(self, snapshot, content):
        """As the upload route does. False if the node should try again."""
        if self.engine and snapshot in self.engine.cluster.files.unreplicated:
            self.snapshots[snapshot] = content
            self.step(SnapshotCopied(snapshot))
        return self.engine is not None

    def _discard(self, engine, artifacts):
        if engine is self.engine:
            for artifact in artifacts:
                self.snapshots.pop(artifact.id, None)
            self.step(StoreDiscarded(artifacts))

    def is_durable(self):
        return not self.engine.unsettled and not any(outcome.rows for outcome in (*self._gathering, *self._writing))

    def _unwritten(self, key):
        return any(key in outcome.rows for outcome in (*self._gathering, *self._writing))

    def _load(self, keys):
        for key in keys:
            if key in self.rows and not self._unwritten(key):
                self.engine.load(self.stored(key))

    def _unload(self, keys):
        for key in keys:
            if not self._unwritten(key):
                self.engine.unload(key)

    def _write(self):
        if self._writing or not self._gathering:
            return
        if self.engine.unsettled:
            self._gathering.append(self.engine.step(TimePassed(), self.world.now))
            self.steps += 1
            self._alarm.set(self.engine.next_alarm())
        group = self._writing = self._gathering
        self._gathering = []
        rows = {row_id: row for outcome in group for row_id, row in outcome.rows.items()}
        batch = {
            row_id: row and (msgspec.json.encode(row), not (isinstance(row, Stored) and self.engine.dormant(row)))
            for row_id, row in rows.items()
        }
        self.world.soon(0.01 if batch else 1e-4, self._commit, group, batch)

    def _commit(self, group, batch):
        if group is not self._writing or (batch and self._may_crash()):
            return
        for row_id, written in batch.items():
            self.live.discard(row_id)
            if written is None:
                self.rows.pop(row_id, None)
            else:
                self.rows[row_id] = written[0]
                if written[1]:
                    self.live.add(row_id)
        for outcome in group:
            self.events += outcome.events
            self.on_commit(outcome)
            for row in outcome.rows.values():
                if isinstance(row, Stored) and row.due_at and row.key not in self._expiring:
                    self._expiring.add(row.key)
                    self.world.later(1, self._check_expiry, row.key)
        if batch and self._may_crash():
            return
        self._writing = []
        for effect in (effect for outcome in group for effect in outcome.effects):
            self._carry_out(effect)
        self._unload(batch)
        self._write()

    def _check_expiry(self, key):
        """As the server asks its store each second."""
        if not (due_at := (row := self.stored(key)) and row.due_at):
            self._expiring.remove(key)
            return
        self.world.later(1, self._check_expiry, key)
        if self.engine and due_at <= self.world.now and key not in self.live:
            self.step(ObjectsDue([key]))

    def _may_crash(self):
        if crashes := self.world.chance(self.world.odds.crash):
            self.crash(self.world.random.choice([0.1, 1, 8]))
        return crashes

    def _carry_out(self, effect):
        match effect:
            case Send() if effect.connection in self._wires:
                self._wires[effect.connection].to_node(effect.frame)
            case HangUp() if effect.connection in self._wires:
                self._wires[effect.connection].close()
                self.wire_closed(self._wires[effect.connection])
            case DiscardStored():
                self.world.soon(0.1, self._discard, self.engine, effect.artifacts)
            case Fire():
                self.on_fire(effect)
            case CompleteOperation():
                self.conclusions.append(effect)
