"""The subscribers whom this worker serves. Each gets the whole last stage's events, as server-sent events."""

import asyncio

from berth.model.api.streams import StageWorkers
from berth.stream.worker.http import Exchange, Refusal
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.subscribers.taps import compiled
from berth.stream.worker.transport.messages import SILENCE_S
from berth.stream.worker.transport.sockets import Wire

MAX_SUBSCRIBERS = 64
PING_S = 5.0

_SIGNAL_SKEW_S = 0.5
"""Workers that are stopped together are not told at quite the same moment."""


class Audience:
    def __init__(self, wire: Wire) -> None:
        self._wire = wire
        self._stage: StageWorkers | None = None
        self._subscriptions: set[Subscription] = set()
        self._leaving = False
        self._changed = Pulse()

    def __len__(self) -> int:
        return len(self._subscriptions)

    def follow(self, stage: StageWorkers) -> None:
        self._stage = stage
        for subscription in self._subscriptions:
            subscription.follow(stage.workers)

    async def serve(self, exchange: Exchange, query: str | None) -> None:
        assert self._stage
        if query is not None:
            await _check(query)
        if len(self) >= MAX_SUBSCRIBERS:
            message = f"This worker has its {MAX_SUBSCRIBERS} subscribers. Try again, or scale the last stage up."
            raise Refusal(503, "TooManySubscribers", message)
        self._subscriptions.add(subscription := Subscription(self._wire, query))
        try:
            subscription.follow(self._stage.workers)
            if not await subscription.changed.until(lambda: _complete(subscription), SILENCE_S):
                message = "A worker of the last stage does not answer, or has too many subscribers. Try again."
                raise Refusal(503, "Unavailable", message)
            await exchange.begin_events()
            await exchange.send(b": subscribed\n\n")
            await self._relay(subscription, exchange)
        finally:
            subscription.close()
            self._subscriptions.discard(subscription)
            self._changed.fire()

    async def leave(self) -> None:
        """From now on, subscribers are kept only for the last events of workers that are being stopped."""
        if self._subscriptions:
            await asyncio.sleep(_SIGNAL_SKEW_S)
        self._leaving = True

    async def gone(self) -> None:
        await self._changed.until(lambda: not self._subscriptions)

    def beat(self) -> None:
        for subscription in self._subscriptions:
            subscription.beat()

    async def _relay(self, subscription: Subscription, exchange: Exchange) -> None:
        def eventful() -> bool:
            return subscription.has_news or exchange.abandoned or self._is_over(subscription)

        while not exchange.abandoned:
            if not await subscription.changed.until(eventful, PING_S):
                await exchange.send(b": ping\n\n")
                continue
            # What has come is sent before the end, but a worker that is leaving does not wait for its peers to pause.
            over = self._is_over(subscription)
            for news in subscription.take():
                await exchange.send(_as_events(*news))
            if over:
                await exchange.send(b"")
                return

    def _is_over(self, subscription: Subscription) -> bool:
        assert self._stage
        if self._leaving:
            return all(feed.over for feed in subscription.feeds if feed.stopping)
        finished = {feed.index for feed in subscription.feeds if feed.ended and not feed.stopping}
        everyone = finished.union(self._stage.done).issuperset(range(self._stage.size))
        return everyone and all(feed.over or feed.index in self._stage.done for feed in subscription.feeds)


def _complete(subscription: Subscription) -> bool:
    return all(feed.answered for feed in subscription.feeds if feed.listed)


async def _check(query: str) -> None:
    try:
        await compiled(query)
    except Exception as error:
        from berth.stream.mql import BadQuery  # It has been imported by now, off the event loop.

        if not isinstance(error, BadQuery):
            raise
        raise Refusal(400, "BadQuery", error.message, position=error.position) from None


def _as_events(lost: int, lines: bytes) -> bytes:
    notice = b'event: lost\ndata: {"count":%d}\n\n' % lost if lost else b""
    return notice + (b"data: %b\n\n" % lines.replace(b"\n", b"\n\ndata: ") if lines else b"")
