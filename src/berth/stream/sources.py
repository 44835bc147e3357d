"""Where a pipeline's events come from, and the thread that reads a source of the user's."""

import threading
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from berth.stream.events.codec import BATCH_EVENTS

LINGER_S = 0.05
"""How long an event may wait for others to share its batch."""


@dataclass(frozen=True)
class Context:
    """What a source is told. Each worker of the first stage runs the source, and should read its own share."""

    index: int
    workers: int
    """The size of the stage when this source began."""
    parameters: Mapping[str, str]
    set_metric: Callable[[str, float], None]


@dataclass(frozen=True)
class Pulled:
    read: Callable[[Context], Iterable[Any]]


@dataclass(frozen=True)
class Pushed:
    pass


@dataclass(frozen=True)
class Followed:
    stream: str
    query: str | None


Source = Pulled | Pushed | Followed


class SourceReader:
    """Reads a source on a thread, at most a batch ahead, so that one which blocks holds up nothing else."""

    def __init__(self, source: Pulled, context: Context, wake: Callable[[], object]) -> None:
        """`wake` is called when a batch is full, and at the end. Anything less is for the caller to come and take."""
        self.error: BaseException | None = None
        self._events: list[Any] = []
        self._wake = wake
        self._room = threading.Event()
        self._over = False
        threading.Thread(target=self._read, args=(source, context), name="source", daemon=True).start()

    @property
    def ready(self) -> bool:
        return self._over or len(self._events) >= BATCH_EVENTS

    @property
    def exhausted(self) -> bool:
        return self._over and not self._events

    def take(self) -> list[Any]:
        # The reader only appends, so these two steps need no lock.
        events = self._events[:]
        del self._events[: len(events)]
        self._room.set()
        return events

    def stop(self) -> None:
        self._over = True
        self._room.set()

    def _read(self, source: Pulled, context: Context) -> None:
        events = self._events
        try:
            for event in source.read(context):
                events.append(event)
                if len(events) >= BATCH_EVENTS:
                    self._wait_for_room()
                if self._over:
                    return
        except BaseException as error:
            self.error = error
        if not self._over:
            self._over = True
            self._wake()

    def _wait_for_room(self) -> None:
        self._room.clear()
        if len(self._events) >= BATCH_EVENTS and not self._over:
            self._wake()
            self._room.wait()
