"""Where a worker gets its input. `Receiver` serves later stages and pushed events; the other two sources are here."""

import asyncio
from contextlib import suppress
from typing import Protocol

from berth.model.api.streams import Discovery, StageWorkers
from berth.stream.events import codec
from berth.stream.events.stats import Stats
from berth.stream.processing.processor import Input
from berth.stream.sources import LINGER_S, Context, Pulled, SourceReader
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.transport.receiver import POLL_S


class InputSource(Protocol):
    @property
    def finished(self) -> bool:
        """Whether its events have come to their own end."""

    async def next(self) -> Input | None:
        """Within a moment, even if there are no events. None at the end."""

    def stop(self) -> None:
        """Take nothing new, and end when what has been taken is through."""

    def tick(self) -> None: ...


class PulledSource:
    def __init__(self, source: Pulled, context: Context) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), Notifier()
        self._reader = SourceReader(source, context, self._wake)
        self._stopped = False

    @property
    def error(self) -> BaseException | None:
        return self._reader.error

    @property
    def finished(self) -> bool:
        return self._reader.exhausted and not (self._stopped or self.error)

    async def next(self) -> Input | None:
        await self._changed.until(lambda: self._reader.ready, LINGER_S)
        return None if self._reader.exhausted else Input(self._reader.take())

    def stop(self) -> None:
        self._stopped = True
        self._reader.stop()

    def tick(self) -> None:
        pass

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._changed.notify)


class FollowedSource:
    """The workers of this stage share out those of the other stream. That may end, and begin again: this does not."""

    finished = False

    def __init__(self, subscription: Subscription, index: int, stage: StageWorkers, stats: Stats) -> None:
        self._subscription, self._index, self._size, self._stats = subscription, index, stage.size, stats
        self._view: Discovery | None = None
        self._stopped = False

    def on_discovery(self, view: Discovery) -> None:
        """A version that is starting emits nothing yet. To be there early leaves no gap when it takes over."""
        self._view = view
        if not self._stopped:
            peers = [peer for version in view.versions for peer in version.stages[-1].workers]
            share = [peer for peer in peers if peer.index % self._size == self._index]
            self._subscription.leave(peer.attempt for peer in peers if peer.index % self._size != self._index)
            self._subscription.set_workers(share, counted=True)

    def set_workers(self, own_stage: StageWorkers) -> None:
        self._size = own_stage.size
        if self._view:
            self.on_discovery(self._view)

    async def next(self) -> Input | None:
        if not await self._subscription.changed.until(lambda: self._subscription.has_updates, POLL_S):
            return None if self._stopped else Input([])
        updates = self._subscription.take()
        self._stats.count("dropped", sum(each.lost for each in updates))
        return Input([event for each in updates for event in codec.from_lines(each.lines, self._stats)])

    def stop(self) -> None:
        self._stopped = True
        self._subscription.close()

    def tick(self) -> None:
        self._subscription.tick()
