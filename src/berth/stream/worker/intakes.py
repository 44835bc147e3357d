"""Where a worker gets its input. `Inlet` serves later stages and pushed events; the other two sources are here."""

import asyncio
from contextlib import suppress
from typing import Protocol

from berth.model.api.streams import Discovery, StageWorkers
from berth.stream.processing import codec
from berth.stream.processing.ledger import Ledger
from berth.stream.processing.processor import Input
from berth.stream.sources import LINGER_S, Context, Pulled, Puller
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.transport.receiver import TICK_S


class Intake(Protocol):
    @property
    def finished(self) -> bool:
        """Whether its events have come to their own end."""

    async def next(self) -> Input | None:
        """Within a moment, even if there are no events. None at the end."""

    def stop(self) -> None:
        """Take nothing new, and end when what has been taken is through."""

    def beat(self) -> None: ...


class PulledIntake:
    def __init__(self, source: Pulled, context: Context) -> None:
        self._loop, self._changed = asyncio.get_running_loop(), Pulse()
        self._puller = Puller(source, context, self._wake)
        self._stopped = False

    @property
    def error(self) -> BaseException | None:
        return self._puller.error

    @property
    def finished(self) -> bool:
        return self._puller.exhausted and not (self._stopped or self.error)

    async def next(self) -> Input | None:
        await self._changed.until(lambda: self._puller.ready, LINGER_S)
        return None if self._puller.exhausted else Input(self._puller.take())

    def stop(self) -> None:
        self._stopped = True
        self._puller.stop()

    def beat(self) -> None:
        pass

    def _wake(self) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._changed.fire)


class FollowedIntake:
    """The workers of this stage share out those of the other stream. That may end, and begin again: this does not."""

    finished = False

    def __init__(self, subscription: Subscription, index: int, stage: StageWorkers, ledger: Ledger) -> None:
        self._subscription, self._index, self._size, self._ledger = subscription, index, stage.size, ledger
        self._view: Discovery | None = None
        self._stopped = False

    def see(self, view: Discovery) -> None:
        """A version that is starting emits nothing yet. To be there early leaves no gap when it takes over."""
        self._view = view
        if not self._stopped:
            peers = [peer for version in view.versions for peer in version.stages[-1].workers]
            self._subscription.leave(peer.attempt for peer in peers if peer.index % self._size != self._index)
            self._subscription.follow((peer for peer in peers if peer.index % self._size == self._index), counted=True)

    def follow(self, own_stage: StageWorkers) -> None:
        self._size = own_stage.size
        if self._view:
            self.see(self._view)

    async def next(self) -> Input | None:
        if not await self._subscription.changed.until(lambda: self._subscription.has_news, TICK_S):
            return None if self._stopped else Input([])
        news = self._subscription.take()
        self._ledger.count("dropped", sum(each.lost for each in news))
        return Input([event for each in news for event in codec.from_lines(each.lines, self._ledger)])

    def stop(self) -> None:
        self._stopped = True
        self._subscription.close()

    def beat(self) -> None:
        self._subscription.beat()
