"""The subscribers that this worker serves. Each gets the whole last stage's events, as server-sent events."""

import asyncio

from berth.model.api.streams import StageWorkers
from berth.router.errors import HttpError
from berth.stream.worker.http import HttpCall
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.subscribers.taps import compiled
from berth.stream.worker.transport.messages import PEER_TIMEOUT_S
from berth.stream.worker.transport.sockets import CurveContext

MAX_SUBSCRIBERS = 64
PING_S = 5.0

_SIGNAL_SKEW_S = 0.5
"""Workers that are stopped together are not told at quite the same moment."""


class Subscribers:
    def __init__(self, context: CurveContext) -> None:
        self._context = context
        self._stage: StageWorkers | None = None
        self._subscriptions: set[Subscription] = set()
        self._leaving = False
        self._changed = Notifier()

    @property
    def count(self) -> int:
        return len(self._subscriptions)

    def set_workers(self, stage: StageWorkers) -> None:
        self._stage = stage
        for subscription in self._subscriptions:
            subscription.set_workers(stage.workers)

    async def serve(self, call: HttpCall, query: str | None) -> None:
        assert self._stage
        if query is not None:
            await _check(query)
        if self.count >= MAX_SUBSCRIBERS:
            message = f"This worker has its {MAX_SUBSCRIBERS} subscribers. Try again, or scale the last stage up."
            raise HttpError(503, "TooManySubscribers", message)
        self._subscriptions.add(subscription := Subscription(self._context, query))
        try:
            subscription.set_workers(self._stage.workers)
            if not await subscription.changed.until(lambda: _complete(subscription), PEER_TIMEOUT_S):
                message = "A worker of the last stage does not answer, or has too many subscribers. Try again."
                raise HttpError(503, "Unavailable", message)
            await call.begin_events()
            await call.send(b": subscribed\n\n")
            await self._relay(subscription, call)
        finally:
            subscription.close()
            self._subscriptions.discard(subscription)
            self._changed.notify()

    async def leave(self) -> None:
        """From now on, subscribers are kept only for the last events of workers that are being stopped."""
        if self._subscriptions:
            await asyncio.sleep(_SIGNAL_SKEW_S)
        self._leaving = True

    async def wait_until_empty(self) -> None:
        await self._changed.until(lambda: not self._subscriptions)

    def tick(self) -> None:
        for subscription in self._subscriptions:
            subscription.tick()

    async def _relay(self, subscription: Subscription, call: HttpCall) -> None:
        def eventful() -> bool:
            return subscription.has_updates or call.abandoned or self._is_over(subscription)

        while not call.abandoned:
            if not await subscription.changed.until(eventful, PING_S):
                await call.send(b": ping\n\n")
                continue
            # What has come is sent before the end, but a worker that is leaving does not wait for its peers to pause.
            over = self._is_over(subscription)
            for update in subscription.take():
                await call.send(_as_events(*update))
            if over:
                await call.send(b"")
                return

    def _is_over(self, subscription: Subscription) -> bool:
        assert self._stage
        if self._leaving:
            return all(feed.over for feed in subscription.feeds if feed.stopping)
        finished = {feed.index for feed in subscription.feeds if feed.ended and not feed.stopping}
        everyone = finished.union(self._stage.done).issuperset(range(self._stage.size))
        # The news that a worker is done can overtake its last events, so one that has answered is read to its end.
        unread = (feed for feed in subscription.feeds if not feed.over)
        return everyone and all(feed.index in self._stage.done and not feed.answered for feed in unread)


def _complete(subscription: Subscription) -> bool:
    return all(feed.answered for feed in subscription.feeds if feed.listed)


async def _check(query: str) -> None:
    try:
        await compiled(query)
    except Exception as error:
        from berth.stream.mql import BadQuery  # It has been imported by now, off the event loop.

        if not isinstance(error, BadQuery):
            raise
        raise HttpError(400, "BadQuery", error.message, position=error.position) from None


def _as_events(lost: int, lines: bytes) -> bytes:
    notice = b'event: lost\ndata: {"count":%d}\n\n' % lost if lost else b""
    return notice + (b"data: %b\n\n" % lines.replace(b"\n", b"\n\ndata: ") if lines else b"")
