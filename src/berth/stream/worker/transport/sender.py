"""Sends batches to the workers of a stage.

Each index is a target, where batches wait, and each attempt has a link, with a few in flight. A batch is sent once.
If its receipt never comes it is counted as dropped, so the count may be too high, but is never too low.
"""

import os
import time
from collections import deque
from collections.abc import Callable, Iterable

from berth.model.api.streams import StageWorkers, WorkerAddress
from berth.stream.events.codec import Batch
from berth.stream.events.stats import Stats
from berth.stream.processing.watermarks import Progress, SenderState
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.transport.messages import (
    DRAIN_TIMEOUT_S,
    PEER_TIMEOUT_S,
    WINDOW,
    AnyReply,
    Delivery,
    Ping,
    Pong,
    Receipt,
)
from berth.stream.worker.transport.sockets import CurveContext

PUSH_BUFFER_EVENTS = 50_000
PUSH_BUFFER_BYTES = 16 * 2**20

_MAX_QUEUED_BATCHES = 2
_NOTHING = Batch(0, b"")


class Link:
    def __init__(
        self, context: CurveContext, peer: WorkerAddress, sender: int | None, stats: Stats, notify: Callable[[], None]
    ) -> None:
        assert peer.data_port
        self.attempt = peer.attempt
        self.answered = False
        self.seen_at = time.monotonic()
        self.progress = Progress()
        """The latest that it has been sent."""
        self.in_flight: dict[int, int] = {}
        """How many events each delivery holds, by its number."""
        self._id, self._sender, self._stats, self._notify = os.urandom(8), sender, stats, notify
        self._sent = 0
        self._socket = context.connect(peer.host, peer.data_port, self._on_reply)
        self.ping()

    @property
    def has_room(self) -> bool:
        return self.answered and len(self.in_flight) < WINDOW

    def deliver(self, batch: Batch, progress: Progress) -> None:
        self._sent += 1
        self.progress, self.in_flight[self._sent] = progress, batch.events
        self._socket.send(Delivery(self.attempt, self._id, self._sender, self._sent, *batch, progress))

    def ping(self) -> None:
        self._socket.send(Ping(self.attempt, self._id, self._sender, self._sent))

    def close(self) -> None:
        self._count_lost(self._sent)
        self._socket.close()

    def _on_reply(self, reply: AnyReply) -> None:
        self.answered, self.seen_at = True, time.monotonic()
        match reply:
            case Receipt(number):
                self.in_flight.pop(number, None)
                self._count_lost(number)
            case Pong(settled) if self._count_lost(settled):
                self.progress = Progress()  # It may have been lost too, so it is sent again.
        self._notify()

    def _count_lost(self, up_to: int) -> bool:
        lost = [number for number in self.in_flight if number <= up_to]
        if lost:
            self._stats.count("dropped", sum(self.in_flight.pop(number) for number in lost))
        return bool(lost)


class Target:
    def __init__(self, progress: Progress, stats: Stats) -> None:
        self.link: Link | None = None
        self.progress = progress
        """What holds once the queue is empty."""
        self.queue: deque[tuple[Batch, Progress]] = deque()
        self.queued_events = self.queued_bytes = 0
        self.done = self.draining = False
        self._stats = stats
        self._seen_at = time.monotonic()

    @property
    def stalled(self) -> bool:
        """Its worker is not waited for. One that is only slow still answers pings."""
        timeout_s = DRAIN_TIMEOUT_S if self.draining else PEER_TIMEOUT_S
        return self.done or time.monotonic() - self._seen_at > timeout_s

    @property
    def settled(self) -> bool:
        idle = (link := self.link) and link.progress == self.progress and not (self.queue or link.in_flight)
        return self.stalled or bool(idle)

    @property
    def load(self) -> tuple[bool, int]:
        link = self.link
        return (self.stalled or not (link and link.answered), len(self.queue) + (len(link.in_flight) if link else 0))

    def put(self, batch: Batch) -> None:
        self.queue.append((batch, self.progress))
        self.queued_events += batch.events
        self.queued_bytes += len(batch.data)
        self.pump()

    def pump(self) -> None:
        if (link := self.link) and link.answered:
            self._seen_at = max(self._seen_at, link.seen_at)
        if self.stalled:
            self.empty()
        elif link:
            while self.queue and link.has_room:
                link.deliver(*self._take())
            if link.has_room and link.progress != self.progress:
                link.deliver(_NOTHING, self.progress)

    def empty(self) -> None:
        while self.queue:
            self._stats.count("dropped", self._take()[0].events)

    def close(self) -> None:
        self.empty()
        if self.link:
            self.link.close()

    def _take(self) -> tuple[Batch, Progress]:
        batch, progress = self.queue.popleft()
        self.queued_events -= batch.events
        self.queued_bytes -= len(batch.data)
        return batch, progress


class Sender:
    def __init__(self, context: CurveContext, sender: int | None, stats: Stats) -> None:
        self._context, self._sender, self._stats = context, sender, stats
        self._targets: list[Target] = []
        self._surplus: dict[int, Target] = {}
        """The stage has shrunk, but the next batches may have been addressed before it did."""
        self._draining: list[Target] = []
        """To workers that are no longer listed. One that is being stopped still takes what was meant for it."""
        self._progress = Progress()
        self._turn = sender or 0
        self._changed = Notifier()

    @property
    def size(self) -> int:
        return len(self._targets)

    def set_workers(self, stage: StageWorkers) -> None:
        if stage.size > self.size:
            self._retire_surplus()
        self._surplus |= {index: self._targets[index] for index in range(stage.size, self.size)}
        if self._sender is None:  # Pushed events have no address.
            self._retire_surplus()
        self._targets[stage.size :] = [Target(self._progress, self._stats) for _ in range(self.size, stage.size)]
        peers = {peer.index: peer for peer in stage.workers}
        for index, target in enumerate(self._targets):
            target.done, peer = index in stage.done, peers.get(index)
            if target.link and target.link.attempt != (peer and peer.attempt):
                old = Target(target.link.progress, self._stats)
                old.link, old.done, target.link = target.link, target.done, None
                self._start_draining(old)
            if peer and peer.data_port and not target.link:
                target.link = Link(self._context, peer, self._sender, self._stats, self._pump)
        self._pump()

    async def send(self, batches: Iterable[tuple[int | None, Batch]], progress: Progress) -> None:
        """Returns once there is room for more, which is what slows the stages before."""
        for index, batch in batches:
            if index is None:
                self._least_loaded().put(batch)
            elif target := self._targets[index] if index < self.size else self._surplus.get(index):
                target.put(batch)
            else:
                self._stats.count("dropped", batch.events)
        self._retire_surplus()
        self._advertise(progress)
        await self._changed.until(lambda: all(len(target.queue) < _MAX_QUEUED_BATCHES for target in self._targets))

    def offer(self, batch: Batch) -> bool:
        """Buffer a batch or, failing that, drop it."""
        target = self._least_loaded()
        events = batch.events + sum(each.queued_events for each in self._targets)
        size = len(batch.data) + sum(each.queued_bytes for each in self._targets)
        if target.stalled or events > PUSH_BUFFER_EVENTS or size > PUSH_BUFFER_BYTES:
            self._stats.count("dropped", batch.events)
            return False
        target.put(batch)
        return True

    def drain(self) -> None:
        """This worker is stopping, and cannot wait long for a silent one without failing the others too."""
        for target in self._targets:
            target.draining = True

    async def end(self, state: SenderState) -> None:
        """Returns once each worker has processed everything, or is no longer waited for."""
        self._advertise(Progress(self._progress.watermark, state))
        await self._changed.until(lambda: all(target.settled for target in self._all))
        self.close()

    def tick(self) -> None:
        self._pump()
        for target in self._all:
            if target.link:
                target.link.ping()

    def close(self) -> None:
        for target in self._all:
            target.close()

    @property
    def _all(self) -> list[Target]:
        return [*self._targets, *self._surplus.values(), *self._draining]

    def _least_loaded(self) -> Target:
        self._turn = (self._turn + 1) % self.size
        return min(self._targets[self._turn :] + self._targets[: self._turn], key=lambda target: target.load)

    def _advertise(self, progress: Progress) -> None:
        if progress != self._progress:
            self._progress = progress
            for target in self._targets:
                target.progress = progress
            self._pump()

    def _start_draining(self, target: Target) -> None:
        target.progress, target.draining = Progress(target.progress.watermark, SenderState.LEAVING), True
        self._draining.append(target)

    def _retire_surplus(self) -> None:
        if self._surplus:
            while self._surplus:
                self._start_draining(self._surplus.popitem()[1])
            self._pump()

    def _pump(self) -> None:
        for target in self._all:
            target.pump()
        for target in [target for target in self._draining if target.settled or not target.link]:
            target.close()
            self._draining.remove(target)
        self._changed.notify()
