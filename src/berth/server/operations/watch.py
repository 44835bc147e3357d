"""One watch: what its client has been told, and what it must be told next.

A commit names the objects that it changed. But a status is computed, and may rest on others: why a job waits depends
on all that runs, and a pool's size on every node. To name those too would make each step cost a pass over everything.
So a watch also reviews the live objects, some each second, and sends any that no longer read as they were sent.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Iterator
from itertools import islice

import msgspec
from msgspec.structs import replace

from berth.core.policy.base import policy_for
from berth.core.status import views
from berth.model.api.status import Object, Status
from berth.model.names import Key, Kind
from berth.server.api.table import KEEP_ALIVE_S, json_line
from berth.server.auth.grants import Grant
from berth.server.control import Control
from berth.server.feed import REVIEW_EVERY_S, rung
from berth.system.clock import uptime

OBJECTS_PER_LOOK = 500
OBJECTS_PER_REVIEW = 100


class Watch:
    def __init__(
        self, control: Control, grant: Grant, kind: Kind, concerns: Callable[[Key], bool], labels: dict[str, str]
    ) -> None:
        self._control, self._grant, self._kind = control, grant, kind
        self._concerns, self._labels = concerns, labels
        self._outside: set[Key] = set()
        """Those that exist and have been sent as deleted, since they do not match.

        The feed has no earlier labels, so any object that does not match may have done so until now.
        """
        self._sent: dict[Key, int] = {}
        """A fingerprint of each live object's status, as the client has it."""
        self._to_review: Iterator[Key] = iter(())

    async def lines(self, revision: int) -> AsyncGenerator[bytes, None]:
        feed = self._control.feed
        with feed.bell(None) as bell:
            await self._review(revision)
            if revision != feed.revision:
                self._sent.clear()  # What has just been noted may not be what the client was shown in its list.
            reviewed_at = spoke_at = uptime()
            while True:
                changes = [change for change in feed.since(revision).items() if self._concerns(change[0])]
                revision = feed.revision
                yield b""
                for start in range(0, len(changes), OBJECTS_PER_LOOK):
                    yield await self._tell(dict(changes[start : start + OBJECTS_PER_LOOK]))
                if uptime() >= reviewed_at + REVIEW_EVERY_S:
                    yield await self._review(revision)
                    reviewed_at = uptime()
                if uptime() >= spoke_at + KEEP_ALIVE_S:
                    yield b"\n"
                    spoke_at = uptime()
                await rung(bell, reviewed_at + REVIEW_EVERY_S - uptime())

    async def _tell(self, changes: dict[Key, int]) -> bytes:
        lines = []
        for key, found in await self._look(changes):
            self._note(key, found)
            if self._matches(found):
                self._outside.discard(key)
                lines.append(_line(key, found, changes[key]))
                continue
            if key not in self._outside:
                lines.append(_line(key, None, changes[key]))
            (self._outside.add if found else self._outside.discard)(key)
        return b"".join(lines)

    async def _review(self, revision: int) -> bytes:
        if not (keys := list(islice(self._to_review, OBJECTS_PER_REVIEW))):
            self._to_review = iter(dict.fromkeys((*filter(self._concerns, self._live_keys()), *self._sent)))
            keys = list(islice(self._to_review, OBJECTS_PER_REVIEW))
        lines = []
        for key, found in await self._look(keys) if keys else ():
            before = self._sent.get(key)
            self._note(key, found)
            # A worker goes with no step of its own, when its pool shrinks.
            if _fingerprint(found) != before and (self._matches(found) or not found):
                lines.append(_line(key, found, revision))
        return b"".join(lines)

    def _live_keys(self) -> Iterable[Key]:
        cluster = self._control.cluster
        if self._kind.derived:
            return views.derived(cluster, self._kind).keys(cluster)
        # A kind with no status of its own rests on nothing.
        return () if policy_for(cluster, self._kind).status_type is Status else cluster.objects

    async def _look(self, keys: Iterable[Key]) -> list[tuple[Key, Object | None]]:
        seen = await self._control.preview(keys, lambda cluster: [(key, views.view(cluster, key)) for key in keys])
        return [(key, found and self._grant.screen(found)) for key, found in seen]

    def _matches(self, found: Object | None) -> bool:
        return found is not None and self._labels.items() <= found.metadata.labels.items()

    def _note(self, key: Key, found: Object | None) -> None:
        is_live = self._kind.derived or key in self._control.cluster.objects
        if is_live and self._matches(found) and (fingerprint := _fingerprint(found)) is not None:
            self._sent[key] = fingerprint
        else:
            self._sent.pop(key, None)


def _fingerprint(found: Object | None) -> int | None:
    """That its nodes have been heard from again is no news."""
    return hash(msgspec.json.encode(replace(found.status, observed_at=None))) if found else None


def _line(key: Key, found: Object | None, revision: int) -> bytes:
    gone = {"kind": key.kind, "metadata": {"name": key.name, "namespace": key.namespace or None}}
    return json_line({"type": "CHANGED" if found else "DELETED", "revision": revision, "object": found or gone})
