"""Takes deliveries from the stage before, merges their watermarks, and knows when no more will come.

A receipt goes back only when a delivery has been processed, so each link has at most a window of them waiting here.
"""

import time
from collections import deque
from dataclasses import dataclass, field

from berth.model.api.streams import StageWorkers
from berth.stream.processing.codec import Parcel
from berth.stream.processing.processor import Input
from berth.stream.processing.watermarks import Flowing, Mark, merged
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.transport.messages import PARTING_SILENCE_S, SILENCE_S, WINDOW, Delivery, Ping, Pong, Receipt
from berth.stream.worker.transport.sockets import Reply

TICK_S = 0.1


@dataclass
class _Link:
    reply: Reply
    heard_at: float = 0
    waiting: int = 0
    ended: bool = False


@dataclass
class _Sender:
    """An index of the stage before, through all its attempts."""

    mark: Mark = field(default_factory=Mark)
    heard_at: float = field(default_factory=time.monotonic)


class Inlet:
    def __init__(self) -> None:
        self._links: dict[bytes, _Link] = {}
        self._senders: dict[int, _Sender] = {}
        self._size: int | None = None
        """Of the stage before. It stays None where events are pushed, since those have no end."""
        self._done: set[int] = set()
        self._queue: deque[tuple[_Link, Delivery]] = deque()
        self._in_hand: tuple[_Link, Delivery] | None = None
        self._stopping = False
        self._changed = Pulse()

    @property
    def finished(self) -> bool:
        return self._size is not None and all(
            index in self._done or self._senders[index].mark.state is Flowing.FINISHED for index in range(self._size)
        )

    def follow(self, stage: StageWorkers) -> None:
        self._size, self._done = stage.size, set(stage.done)
        for index in range(stage.size):
            self._senders.setdefault(index, _Sender())
        self._changed.fire()

    def handle(self, request: Delivery | Ping, reply: Reply) -> None:
        link = self._links.setdefault(request.link, _Link(reply))
        link.reply, link.heard_at = reply, time.monotonic()
        if request.sender is not None:
            self._senders.setdefault(request.sender, _Sender()).heard_at = link.heard_at
        if isinstance(request, Ping):
            reply(Pong(0 if link.waiting else request.sent))
        elif link.waiting < WINDOW:
            link.waiting += 1
            self._queue.append((link, request))
            self._changed.fire()

    async def next(self) -> Input | None:
        """To ask is to say that the one before has been processed."""
        self._acknowledge()
        await self._changed.until(lambda: self._queue or self._exhausted, TICK_S)
        if not self._queue:
            return None if self._exhausted else Input([], self._watermark())
        link, delivery = self._in_hand = self._queue.popleft()
        link.ended = delivery.mark.last
        if delivery.sender is not None:
            self._senders.setdefault(delivery.sender, _Sender()).mark = delivery.mark
        return Input(Parcel(delivery.events, delivery.data) if delivery.events else [], self._watermark())

    def stop(self) -> None:
        """Senders are being stopped too, or will hear that this worker is. Either way each ends its link."""
        self._stopping = True
        self._changed.fire()

    def beat(self) -> None:
        horizon = time.monotonic() - SILENCE_S
        self._links = {name: link for name, link in self._links.items() if link.waiting or link.heard_at > horizon}

    @property
    def _exhausted(self) -> bool:
        if not (self._stopping or self.finished):
            return False
        horizon = time.monotonic() - (PARTING_SILENCE_S if self._stopping else SILENCE_S)
        return all(link.ended or link.heard_at < horizon for link in self._links.values())

    def _acknowledge(self) -> None:
        if self._in_hand:
            (link, delivery), self._in_hand = self._in_hand, None
            link.waiting -= 1
            link.reply(Receipt(delivery.number))

    def _watermark(self) -> float:
        horizon = time.monotonic() - SILENCE_S
        return merged(
            sender.mark if sender.heard_at > horizon else Mark(sender.mark.watermark, Flowing.IDLE)
            for sender in self._senders.values()
        )
