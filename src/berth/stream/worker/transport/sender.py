"""Sends parcels to the workers of a stage.

Each index has a lane, where parcels wait, and each attempt a link, which has a few in flight. A parcel is sent once.
If its receipt never comes it is counted as dropped, so the count may be too high, but is never too low.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable

from berth.model.api.streams import StageWorkers, WorkerAddress
from berth.stream.processing.codec import Parcel
from berth.stream.processing.ledger import Ledger
from berth.stream.processing.watermarks import Flowing, Mark
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.transport.messages import (
    PARTING_SILENCE_S,
    SILENCE_S,
    WINDOW,
    AnyReply,
    Delivery,
    Ping,
    Pong,
    Receipt,
)
from berth.stream.worker.transport.sockets import Wire

PUSH_BUFFER_EVENTS = 50_000
PUSH_BUFFER_BYTES = 16 * 2**20

_LANE_PARCELS = 2
_NOTHING = Parcel(0, b"")


class Link:
    def __init__(
        self, wire: Wire, peer: WorkerAddress, sender: int | None, ledger: Ledger, heard: Callable[[], None]
    ) -> None:
        assert peer.data_port
        self.attempt = peer.attempt
        self.answered = False
        self.heard_at = time.monotonic()
        self.mark = Mark()
        """The latest that it has been sent."""
        self.in_flight: dict[int, int] = {}
        """How many events each delivery holds, by its number."""
        self._id, self._sender, self._ledger, self._heard = os.urandom(8), sender, ledger, heard
        self._sent = 0
        self._channel = wire.call(peer.host, peer.data_port, self._hear)
        self.ping()

    @property
    def has_room(self) -> bool:
        return self.answered and len(self.in_flight) < WINDOW

    def deliver(self, parcel: Parcel, mark: Mark) -> None:
        self._sent += 1
        self.mark, self.in_flight[self._sent] = mark, parcel.events
        self._channel.send(Delivery(self.attempt, self._id, self._sender, self._sent, *parcel, mark))

    def ping(self) -> None:
        self._channel.send(Ping(self.attempt, self._id, self._sender, self._sent))

    def close(self) -> None:
        self._write_off(self._sent)
        self._channel.close()

    def _hear(self, reply: AnyReply) -> None:
        self.answered, self.heard_at = True, time.monotonic()
        match reply:
            case Receipt(number):
                self.in_flight.pop(number, None)
                self._write_off(number)
            case Pong(settled) if self._write_off(settled):
                self.mark = Mark()  # It may have been lost too, so it is sent again.
        self._heard()

    def _write_off(self, up_to: int) -> bool:
        lost = [number for number in self.in_flight if number <= up_to]
        if lost:
            self._ledger.count("dropped", sum(self.in_flight.pop(number) for number in lost))
        return bool(lost)


class Lane:
    def __init__(self, mark: Mark, ledger: Ledger) -> None:
        self.link: Link | None = None
        self.mark = mark
        """What holds once the queue is empty."""
        self.queue: deque[tuple[Parcel, Mark]] = deque()
        self.queued_events = self.queued_bytes = 0
        self.done = self.parting = False
        self._ledger = ledger
        self._heard_at = time.monotonic()

    @property
    def stalled(self) -> bool:
        """Its worker is not waited for. One that is only slow still answers pings."""
        patience_s = PARTING_SILENCE_S if self.parting else SILENCE_S
        return self.done or time.monotonic() - self._heard_at > patience_s

    @property
    def settled(self) -> bool:
        link = self.link
        return self.stalled or (link is not None and link.mark == self.mark and not (self.queue or link.in_flight))

    @property
    def load(self) -> tuple[bool, int]:
        link = self.link
        return (self.stalled or not (link and link.answered), len(self.queue) + (len(link.in_flight) if link else 0))

    def put(self, parcel: Parcel) -> None:
        self.queue.append((parcel, self.mark))
        self.queued_events += parcel.events
        self.queued_bytes += len(parcel.data)
        self.pump()

    def pump(self) -> None:
        if (link := self.link) and link.answered:
            self._heard_at = max(self._heard_at, link.heard_at)
        if self.stalled:
            self.empty()
        elif link:
            while self.queue and link.has_room:
                link.deliver(*self._take())
            if link.has_room and link.mark != self.mark:
                link.deliver(_NOTHING, self.mark)

    def empty(self) -> None:
        while self.queue:
            self._ledger.count("dropped", self._take()[0].events)

    def close(self) -> None:
        self.empty()
        if self.link:
            self.link.close()

    def _take(self) -> tuple[Parcel, Mark]:
        parcel, mark = self.queue.popleft()
        self.queued_events -= parcel.events
        self.queued_bytes -= len(parcel.data)
        return parcel, mark


class Outlet:
    def __init__(self, wire: Wire, sender: int | None, ledger: Ledger) -> None:
        self._wire, self._sender, self._ledger = wire, sender, ledger
        self._lanes: list[Lane] = []
        self._surplus: dict[int, Lane] = {}
        """The stage has shrunk, but the next parcels may have been addressed before it did."""
        self._parting: list[Lane] = []
        """To workers that are no longer listed. One that is being stopped still takes what was meant for it."""
        self._mark = Mark()
        self._turn = sender or 0
        self._changed = Pulse()

    @property
    def size(self) -> int:
        return len(self._lanes)

    def follow(self, stage: StageWorkers) -> None:
        if stage.size > self.size:
            self._retire_surplus()
        self._surplus |= {index: self._lanes[index] for index in range(stage.size, self.size)}
        if self._sender is None:  # Pushed events have no address.
            self._retire_surplus()
        self._lanes = self._lanes[: stage.size] + [Lane(self._mark, self._ledger) for _ in range(self.size, stage.size)]
        peers = {peer.index: peer for peer in stage.workers}
        for index, lane in enumerate(self._lanes):
            lane.done, peer = index in stage.done, peers.get(index)
            if lane.link and lane.link.attempt != (peer and peer.attempt):
                old = Lane(lane.link.mark, self._ledger)
                old.link, old.done, lane.link = lane.link, lane.done, None
                self._part_from(old)
            if peer and peer.data_port and not lane.link:
                lane.link = Link(self._wire, peer, self._sender, self._ledger, self._pump)
        self._pump()

    async def send(self, parcels: Iterable[tuple[int | None, Parcel]], mark: Mark) -> None:
        """Returns once there is room for more, which is what slows the stages before."""
        for index, parcel in parcels:
            if index is None:
                self._least_loaded().put(parcel)
            elif lane := self._lanes[index] if index < self.size else self._surplus.get(index):
                lane.put(parcel)
            else:
                self._ledger.count("dropped", parcel.events)
        self._retire_surplus()
        self._promise(mark)
        await self._changed.until(lambda: all(len(lane.queue) < _LANE_PARCELS for lane in self._lanes))

    def offer(self, parcel: Parcel) -> bool:
        """Buffer a parcel or, failing that, drop it."""
        lane = self._least_loaded()
        events = parcel.events + sum(each.queued_events for each in self._lanes)
        size = len(parcel.data) + sum(each.queued_bytes for each in self._lanes)
        if lane.stalled or events > PUSH_BUFFER_EVENTS or size > PUSH_BUFFER_BYTES:
            self._ledger.count("dropped", parcel.events)
            return False
        lane.put(parcel)
        return True

    def hurry(self) -> None:
        """This worker is stopping, and cannot wait long for a silent one without failing the others too."""
        for lane in self._lanes:
            lane.parting = True

    async def end(self, state: Flowing) -> None:
        """Returns once each worker has processed everything, or is no longer waited for."""
        self._promise(Mark(self._mark.watermark, state))
        await self._changed.until(lambda: all(lane.settled for lane in self._all))
        self.close()

    def beat(self) -> None:
        self._pump()
        for lane in self._all:
            if lane.link:
                lane.link.ping()

    def close(self) -> None:
        for lane in self._all:
            lane.close()

    @property
    def _all(self) -> list[Lane]:
        return [*self._lanes, *self._surplus.values(), *self._parting]

    def _least_loaded(self) -> Lane:
        self._turn = (self._turn + 1) % self.size
        return min(self._lanes[self._turn :] + self._lanes[: self._turn], key=lambda lane: lane.load)

    def _promise(self, mark: Mark) -> None:
        if mark != self._mark:
            self._mark = mark
            for lane in self._lanes:
                lane.mark = mark
            self._pump()

    def _part_from(self, lane: Lane) -> None:
        lane.mark, lane.parting = Mark(lane.mark.watermark, Flowing.LEAVING), True
        self._parting.append(lane)

    def _retire_surplus(self) -> None:
        if self._surplus:
            while self._surplus:
                self._part_from(self._surplus.popitem()[1])
            self._pump()

    def _pump(self) -> None:
        for lane in self._all:
            lane.pump()
        for lane in [lane for lane in self._parting if lane.settled or not lane.link]:
            lane.close()
            self._parting.remove(lane)
        self._changed.fire()
