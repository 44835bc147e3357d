"""A watch that outlasts broken connections and restarts of the server, and yields no state twice."""

import json
import time
from collections.abc import Callable, Iterable, Iterator

from berth.client.api import Json
from berth.client.clients import Client
from berth.model.errors import Expired, NotFound, Unavailable
from berth.model.names import Kind

MAX_OUTAGE_S = 300.0
"""How long the server may be unreachable before the watch gives up."""

RETRY_PAUSE_S = 0.5

Identity = tuple[str | None, str]


def identity(item: Json) -> Identity:
    return item["metadata"].get("namespace"), item["metadata"]["name"].lower()


class ObjectWatcher:
    """Yields batches of objects: those there are, then each change. One that is gone has `"deleted": True`.

    It takes a way to connect and not a client, since a local server may come back at another port.
    """

    def __init__(
        self,
        connect: Callable[[], Client],
        kind: Kind,
        *,
        namespace: str | None = None,
        selector: str | None = None,
        name: str | None = None,
        on_outage: Callable[[Unavailable], None] = lambda _: None,
    ) -> None:
        self._connect = connect
        self._kind = kind
        self._namespace = namespace
        self._selector = selector
        self._name = name
        self._on_outage = on_outage
        self._listed = False
        self._revision: int | None = None
        self._states: dict[Identity, int] = {}

    def __iter__(self) -> Iterator[list[Json]]:
        outage_since = None
        while True:
            try:
                with self._connect() as client:
                    # Taken before any list, so that no change is missed. It also proves that the server is back.
                    latest = next(client.pages(self._kind, namespace=self._namespace, limit=1))["revision"]
                    outage_since = None
                    if self._revision is None:
                        yield from self._list(client)
                        self._revision, self._listed = latest, True
                    yield from self._changes(client, self._revision)
            except Expired:
                self._revision = None
            except Unavailable as error:
                if not self._listed or (outage_since and time.monotonic() - outage_since >= MAX_OUTAGE_S):
                    raise
                if outage_since is None:
                    outage_since = time.monotonic()
                    self._on_outage(error)
            time.sleep(RETRY_PAUSE_S)

    def _list(self, client: Client) -> Iterator[list[Json]]:
        missing = set(self._states)
        for items in self._current(client):
            missing.difference_update(map(identity, items))
            yield self._changed(items)
        yield self._changed(
            {"kind": self._kind, "metadata": {"name": name, "namespace": namespace}, "deleted": True}
            for namespace, name in sorted(missing)
        )

    def _current(self, client: Client) -> Iterator[list[Json]]:
        if self._name is None:
            for page in client.pages(self._kind, namespace=self._namespace, selector=self._selector):
                yield page["items"]
            return
        try:
            yield [client.get(self._kind, self._name, namespace=self._namespace)]
        except NotFound:
            if not self._listed:
                raise

    def _changes(self, client: Client, revision: int) -> Iterator[list[Json]]:
        for change in client.watch(
            self._kind, revision, namespace=self._namespace, selector=self._selector, name=self._name
        ):
            self._revision = change["revision"]
            yield self._changed([change["object"] | ({"deleted": True} if change["type"] == "DELETED" else {})])

    def _changed(self, items: Iterable[Json]) -> list[Json]:
        return [item for item in items if self._is_changed(item)]

    def _is_changed(self, item: Json) -> bool:
        """Remember an object's state, and say whether it is new. A later heartbeat alone is no new state."""
        if item.get("deleted"):
            return self._states.pop(identity(item), None) is not None
        state = hash(json.dumps(item | {"status": item["status"] | {"observedAt": None}}, sort_keys=True))
        before, self._states[identity(item)] = self._states.get(identity(item)), state
        return before != state
