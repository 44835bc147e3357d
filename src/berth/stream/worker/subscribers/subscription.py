"""Merges the events of a stream's last stage, through a tap at each of its workers, as those come and go."""

import os
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

from msgspec.structs import replace

from berth.model.api.streams import WorkerAddress
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.transport.messages import DRAIN_TIMEOUT_S, AnyReply, Fetch, Hangup, Lines, TapState
from berth.stream.worker.transport.sockets import CurveContext


class Update(NamedTuple):
    lost: int
    lines: bytes


class Feed:
    """One worker's part. It asks for more only once its lines have been taken."""

    def __init__(self, context: CurveContext, peer: WorkerAddress, fetch: Fetch, notify: Callable[["Feed"], None]):
        assert peer.data_port
        self.index = peer.index
        self.listed = True
        self.answered = self.stopping = self.ended = False
        self.lost = 0
        self.lines: list[bytes] = []
        self._fetch, self._notify = fetch, notify
        self._offset, self._seen_at = 0, time.monotonic()
        self._socket = context.connect(peer.host, peer.data_port, self._on_reply)
        self.ask()

    @property
    def over(self) -> bool:
        return self.ended or (not self.listed and time.monotonic() - self._seen_at > DRAIN_TIMEOUT_S)

    def ask(self) -> None:
        if not self.ended:
            self._socket.send(replace(self._fetch, wanted=not self.lines))

    def take(self) -> Update:
        update = Update(self.lost, b"\n".join(self.lines))
        self.lost, self.lines = 0, []
        self.ask()
        return update

    def close(self) -> None:
        self._socket.send(Hangup(self._fetch.to, self._fetch.link))
        self._socket.close()

    def _on_reply(self, reply: AnyReply) -> None:
        if not isinstance(reply, Lines | TapState):
            return
        self.answered, self._seen_at = True, time.monotonic()
        self.lost += max(0, reply.offset - self._offset)
        self._offset = reply.offset
        if isinstance(reply, Lines):
            self.lines.append(reply.data)
            self._offset += reply.events
        else:
            self.stopping, self.ended = reply.stopping, reply.ended
        self._notify(self)


class Subscription:
    def __init__(self, context: CurveContext, query: str | None) -> None:
        self.changed = Notifier()
        self._context, self._query = context, query
        self._feeds: dict[str, Feed] = {}
        self._ready: list[Feed] = []
        self._begun = False

    @property
    def feeds(self) -> Iterable[Feed]:
        return self._feeds.values()

    @property
    def has_updates(self) -> bool:
        return bool(self._ready)

    def set_workers(self, peers: Iterable[WorkerAddress], *, counted: bool = False) -> None:
        """A worker that is no longer listed is read to its end. With `counted`, each worker 0 counts a subscriber."""
        listed = {peer.attempt: peer for peer in peers}
        for attempt, feed in self._feeds.items():
            feed.listed = attempt in listed
        for attempt, peer in listed.items():
            if attempt not in self._feeds and peer.data_port:
                fetch = Fetch(attempt, os.urandom(8), self._query, self._begun, counted and peer.index == 0, True)
                self._feeds[attempt] = Feed(self._context, peer, fetch, self._on_update)
        self._begun = True
        self.changed.notify()

    def leave(self, attempts: Iterable[str]) -> None:
        """At once, since another will read them from now on."""
        for attempt in attempts:
            if feed := self._feeds.pop(attempt, None):
                feed.close()

    def take(self) -> list[Update]:
        ready, self._ready = self._ready, []
        return [feed.take() for feed in ready]

    def tick(self) -> None:
        self.leave([attempt for attempt, feed in self._feeds.items() if feed.over and not feed.listed])
        for feed in self.feeds:
            feed.ask()

    def close(self) -> None:
        self.leave(list(self._feeds))

    def _on_update(self, feed: Feed) -> None:
        if (feed.lines or feed.lost) and feed not in self._ready:
            self._ready.append(feed)
        self.changed.notify()
