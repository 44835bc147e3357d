"""Takes deliveries from the stage before, merges their watermarks, and knows when no more will come.

A receipt goes back only when a delivery has been processed, so each link has at most a window of them waiting here.
"""

import time
from collections import deque
from dataclasses import dataclass, field

from berth.model.api.streams import StageWorkers
from berth.stream.events.codec import Batch
from berth.stream.processing.processor import Input
from berth.stream.processing.watermarks import Progress, SenderState, merged
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.transport.messages import (
    DRAIN_TIMEOUT_S,
    PEER_TIMEOUT_S,
    WINDOW,
    Delivery,
    Ping,
    Pong,
    Receipt,
)
from berth.stream.worker.transport.sockets import Reply

POLL_S = 0.1


@dataclass
class _Link:
    reply: Reply
    seen_at: float = 0
    waiting: int = 0
    ended: bool = False


@dataclass
class _Upstream:
    """An index of the stage before, through all its attempts."""

    progress: Progress = field(default_factory=Progress)
    seen_at: float = field(default_factory=time.monotonic)


class Receiver:
    def __init__(self) -> None:
        self._links: dict[bytes, _Link] = {}
        self._upstreams: dict[int, _Upstream] = {}
        self._size: int | None = None
        """Of the stage before. It stays None where events are pushed, since those have no end."""
        self._done: set[int] = set()
        self._queue: deque[tuple[_Link, Delivery]] = deque()
        self._current: tuple[_Link, Delivery] | None = None
        self._stopping = False
        self._changed = Notifier()

    @property
    def finished(self) -> bool:
        finished = {index for index, each in self._upstreams.items() if each.progress.state is SenderState.FINISHED}
        return self._size is not None and (finished | self._done).issuperset(range(self._size))

    def set_workers(self, stage: StageWorkers) -> None:
        self._size, self._done = stage.size, set(stage.done)
        for index in range(stage.size):
            self._upstreams.setdefault(index, _Upstream())
        self._changed.notify()

    def handle(self, request: Delivery | Ping, reply: Reply) -> None:
        link = self._links.setdefault(request.link, _Link(reply))
        link.reply, link.seen_at = reply, time.monotonic()
        if request.sender is not None:
            self._upstreams.setdefault(request.sender, _Upstream()).seen_at = link.seen_at
        if isinstance(request, Ping):
            reply(Pong(0 if link.waiting else request.sent))
        elif link.waiting < WINDOW:
            link.waiting += 1
            self._queue.append((link, request))
            self._changed.notify()

    async def next(self) -> Input | None:
        """Calling it acknowledges the one before."""
        self._acknowledge()
        await self._changed.until(lambda: self._queue or self._exhausted, POLL_S)
        if not self._queue:
            return None if self._exhausted else Input([], self._watermark())
        link, delivery = self._current = self._queue.popleft()
        link.ended = delivery.progress.last
        if delivery.sender is not None:
            self._upstreams.setdefault(delivery.sender, _Upstream()).progress = delivery.progress
        return Input(Batch(delivery.events, delivery.data) if delivery.events else [], self._watermark())

    def stop(self) -> None:
        """Senders are being stopped too, or will learn that this worker is. Either way each ends its link."""
        self._stopping = True
        self._changed.notify()

    def tick(self) -> None:
        horizon = time.monotonic() - PEER_TIMEOUT_S
        self._links = {name: link for name, link in self._links.items() if link.waiting or link.seen_at > horizon}

    @property
    def _exhausted(self) -> bool:
        if not (self._stopping or self.finished):
            return False
        horizon = time.monotonic() - (DRAIN_TIMEOUT_S if self._stopping else PEER_TIMEOUT_S)
        return all(link.ended or link.seen_at < horizon for link in self._links.values())

    def _acknowledge(self) -> None:
        if self._current:
            (link, delivery), self._current = self._current, None
            link.waiting -= 1
            link.reply(Receipt(delivery.number))

    def _watermark(self) -> float:
        horizon = time.monotonic() - PEER_TIMEOUT_S
        return merged(
            each.progress if each.seen_at > horizon else Progress(each.progress.watermark, SenderState.IDLE)
            for each in self._upstreams.values()
        )
