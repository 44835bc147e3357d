"""Merges the events of a stream's last stage, through a tap at each of its workers, as those come and go."""

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from berth.model.api.streams import WorkerAddress
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.transport.messages import PARTING_SILENCE_S, AnyReply, Fetch, Hangup, Lines, TapState
from berth.stream.worker.transport.sockets import Wire


class News(NamedTuple):
    lost: int
    lines: bytes


class Feed:
    """One worker's part. It asks for more only once its lines have been taken."""

    def __init__(
        self,
        wire: Wire,
        peer: WorkerAddress,
        heard: Callable[["Feed"], None],
        *,
        query: str | None,
        from_start: bool,
        counted: bool,
    ) -> None:
        assert peer.data_port
        self.index = peer.index
        self.listed = True
        self.answered = self.stopping = self.ended = False
        self.lost = 0
        self.lines: list[bytes] = []
        self._fetch = (peer.attempt, os.urandom(8), query, from_start, counted)
        self._offset, self._heard_at, self._heard = 0, time.monotonic(), heard
        self._channel = wire.call(peer.host, peer.data_port, self._hear)
        self.ask()

    @property
    def over(self) -> bool:
        return self.ended or (not self.listed and time.monotonic() - self._heard_at > PARTING_SILENCE_S)

    def ask(self) -> None:
        if not self.ended:
            self._channel.send(Fetch(*self._fetch, wanted=not self.lines))

    def take(self) -> News:
        news = News(self.lost, b"\n".join(self.lines))
        self.lost, self.lines = 0, []
        self.ask()
        return news

    def close(self) -> None:
        self._channel.send(Hangup(*self._fetch[:2]))
        self._channel.close()

    def _hear(self, reply: AnyReply) -> None:
        if not isinstance(reply, Lines | TapState):
            return
        self.answered, self._heard_at = True, time.monotonic()
        self.lost += max(0, reply.offset - self._offset)
        self._offset = reply.offset
        if isinstance(reply, Lines):
            self.lines.append(reply.data)
            self._offset += reply.events
        else:
            self.stopping, self.ended = reply.stopping, reply.ended
        self._heard(self)


class Subscription:
    def __init__(self, wire: Wire, query: str | None) -> None:
        self.changed = Pulse()
        self._wire, self._query = wire, query
        self._feeds: dict[str, Feed] = {}
        self._ready: list[Feed] = []
        self._begun = False

    @property
    def feeds(self) -> Iterable[Feed]:
        return self._feeds.values()

    @property
    def has_news(self) -> bool:
        return bool(self._ready)

    def follow(self, peers: Iterable[WorkerAddress], *, counted: bool = False) -> None:
        """A worker that is no longer listed is heard to its end. With `counted`, each worker 0 counts a subscriber."""
        listed = {peer.attempt: peer for peer in peers}
        for attempt, feed in self._feeds.items():
            feed.listed = attempt in listed
        for attempt, peer in listed.items():
            if attempt not in self._feeds and peer.data_port:
                counts = counted and peer.index == 0
                feed = Feed(self._wire, peer, self._hear, query=self._query, from_start=self._begun, counted=counts)
                self._feeds[attempt] = feed
        self._begun = True
        self.changed.fire()

    def leave(self, attempts: Iterable[str]) -> None:
        """At once, since another will read them from now on."""
        for attempt in attempts:
            if feed := self._feeds.pop(attempt, None):
                feed.close()

    def take(self) -> list[News]:
        ready, self._ready = self._ready, []
        return [feed.take() for feed in ready]

    def beat(self) -> None:
        self.leave([attempt for attempt, feed in self._feeds.items() if feed.over and not feed.listed])
        for feed in self.feeds:
            feed.ask()

    def close(self) -> None:
        self.leave(list(self._feeds))

    def _hear(self, feed: Feed) -> None:
        if (feed.lines or feed.lost) and feed not in self._ready:
            self._ready.append(feed)
        self.changed.fire()
