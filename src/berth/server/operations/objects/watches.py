"""Watching the objects of one kind.

A commit names the objects that it changed. But a status is derived, and may depend on others: why a job waits depends
on all that runs, and a pool's size on every node. To name those too would make each step cost a pass over everything.
So a watch also polls the live objects, some each second, and sends any whose status differs from the one last sent.
"""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from berth.core.policy.base import policy_for
from berth.core.status import views
from berth.model.api.access import Role
from berth.model.api.status import Object, Status
from berth.model.names import DEFAULT_NAMESPACE, Key, Kind
from berth.server.auth.grants import Grant
from berth.server.control.feed import POLL_INTERVAL_S, wait_and_clear
from berth.server.control.loop import ControlLoop
from berth.server.operations.base import HEARTBEAT_S, Batches, Context, Count, require_scope, requires
from berth.server.operations.objects.reading import get_objects, parse_selector
from berth.system.clock import uptime

OBJECTS_PER_READ = 500
OBJECTS_PER_POLL = 100


class Change(msgspec.Struct):
    type: Literal["CHANGED", "DELETED"]
    revision: int
    object: Object | dict[str, Any]
    """Of one that was deleted, only its kind and name."""


@requires(Role.VIEWER)
def watch(
    context: Context,
    grant: Grant,
    kind: Kind,
    *,
    namespace: str = DEFAULT_NAMESPACE,
    selector: str = "",
    name: str | None = None,
    revision: Count | None = None,
) -> Batches[Change]:
    """Objects as they change, from a list's revision on."""
    control, labels, scope = context.control, parse_selector(selector), require_scope(grant, namespace, kind)

    def is_watched(key: Key) -> bool:
        return key.kind is kind and scope in (None, key.namespace) and (name or key.name).lower() == key.name

    return _Watch(control, grant, kind, is_watched, labels).run(control.feed.revision if revision is None else revision)


class _Watch:
    def __init__(
        self, control: ControlLoop, grant: Grant, kind: Kind, is_watched: Callable[[Key], bool], labels: dict[str, str]
    ) -> None:
        self._control, self._grant, self._kind = control, grant, kind
        self._is_watched, self._labels = is_watched, labels
        self._unmatched: set[Key] = set()
        """Those that exist and have been sent as deleted, since they do not match.

        The feed has no earlier labels, so any object that does not match may have done so until now.
        """
        self._sent: dict[Key, int] = {}
        """A fingerprint of each live object's status, as the client has it."""
        self._to_poll: Iterator[Key] = iter(())

    async def run(self, revision: int) -> Batches[Change]:
        feed = self._control.feed
        with feed.subscribe(None) as changed:
            await self._poll(revision)
            if revision != feed.revision:
                self._sent.clear()  # What has just been recorded may not be what the client was shown in its list.
            polled_at = heartbeat_at = uptime()
            while True:
                changes = [change for change in feed.since(revision).items() if self._is_watched(change[0])]
                revision = feed.revision
                yield []  # The first tells the caller that the revision is still kept.
                for start in range(0, len(changes), OBJECTS_PER_READ):
                    yield await self._committed(dict(changes[start : start + OBJECTS_PER_READ]))
                if uptime() >= polled_at + POLL_INTERVAL_S:
                    yield await self._poll(revision)
                    polled_at = uptime()
                if uptime() >= heartbeat_at + HEARTBEAT_S:
                    yield None
                    heartbeat_at = uptime()
                await wait_and_clear(changed, polled_at + POLL_INTERVAL_S - uptime())

    async def _committed(self, revisions: dict[Key, int]) -> list[Change]:
        changes = []
        for key, found in await self._read(revisions):
            self._record(key, found)
            if self._matches(found):
                self._unmatched.discard(key)
                changes.append(_change(key, found, revisions[key]))
                continue
            if key not in self._unmatched:
                changes.append(_change(key, None, revisions[key]))
            (self._unmatched.add if found else self._unmatched.discard)(key)
        return changes

    async def _poll(self, revision: int) -> list[Change]:
        if not (keys := list(islice(self._to_poll, OBJECTS_PER_POLL))):
            self._to_poll = iter(dict.fromkeys((*filter(self._is_watched, self._live_keys()), *self._sent)))
            keys = list(islice(self._to_poll, OBJECTS_PER_POLL))
        changes = []
        for key, found in await self._read(keys) if keys else ():
            before = self._sent.get(key)
            self._record(key, found)
            # A worker goes with no step of its own, when its pool shrinks.
            if _fingerprint(found) != before and (self._matches(found) or not found):
                changes.append(_change(key, found, revision))
        return changes

    def _live_keys(self) -> Iterable[Key]:
        cluster = self._control.cluster
        if self._kind.derived:
            return views.derived(cluster, self._kind).keys(cluster)
        # A kind with no status of its own depends on no other object.
        return () if policy_for(cluster, self._kind).status_type is Status else cluster.objects

    async def _read(self, keys: Iterable[Key]) -> list[tuple[Key, Object | None]]:
        return [(key, found and self._grant.redact(found)) for key, found in await get_objects(self._control, keys)]

    def _matches(self, found: Object | None) -> bool:
        return found is not None and self._labels.items() <= found.metadata.labels.items()

    def _record(self, key: Key, found: Object | None) -> None:
        is_live = self._kind.derived or key in self._control.cluster.objects
        if is_live and self._matches(found) and (fingerprint := _fingerprint(found)) is not None:
            self._sent[key] = fingerprint
        else:
            self._sent.pop(key, None)


def _fingerprint(found: Object | None) -> int | None:
    """A newer heartbeat from its nodes does not count as a change."""
    return hash(msgspec.json.encode(replace(found.status, observed_at=None))) if found else None


def _change(key: Key, found: Object | None, revision: int) -> Change:
    gone = {"kind": key.kind, "metadata": {"name": key.name, "namespace": key.namespace or None}}
    return Change("CHANGED" if found else "DELETED", revision, found or gone)
