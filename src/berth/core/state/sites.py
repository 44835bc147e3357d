"""The sites that every router is to serve, and the namespaces whose hosts none may take."""

from collections.abc import Iterable

from berth.core.records.objects import KindRow, RowId
from berth.core.state.nodes import Node
from berth.model.link.sites import Site, SiteChanges
from berth.model.names import DEFAULT_NAMESPACE, Key


class Sites(dict[str, Site]):
    """By host. They are derived from Routes, and not stored."""

    def __init__(self) -> None:
        self.version = 0
        self.news: dict[str, Site | None] = {}
        """What this step has changed."""
        self.router_domains: set[str] = set()
        """As they were when the sites were last derived."""
        self._changed_in: dict[str, int] = {}
        self._awaited: dict[Key, int] = {}

    def put(self, host: str, site: Site | None, routes: Iterable[Key] = ()) -> None:
        if site == self.get(host):
            return
        self.version, self.news[host] = self.version + 1, site
        if site:
            self[host], self._changed_in[host] = site, self.version
            self._awaited |= dict.fromkeys(routes, self.version)
        else:
            del self[host], self._changed_in[host]

    def changes(self) -> SiteChanges | None:
        return SiteChanges(self.version, self.news) if self.news else None

    def whole(self) -> SiteChanges:
        return SiteChanges(self.version, dict(self), whole=True)

    def confirmed(self, version: int, nodes: Iterable[Node]) -> list[Key]:
        """A node has confirmed a version. Returns the Routes for which it was the last of these nodes to do so."""
        if not all(node.link.sites_version >= version for node in nodes if node.link and node.record.info.serves_sites):
            return []
        done = [route for route, since in self._awaited.items() if since <= version]
        for route in done:
            del self._awaited[route]
        return done

    def forget(self, route: Key) -> None:
        self._awaited.pop(route, None)

    def is_on(self, node: Node, host: str) -> bool:
        """Whether the node's router is known to serve the site as it stands."""
        return node.link is not None and node.link.sites_version >= self._changed_in[host]


class Namespaces:
    """Those that are in use. A dormant job does not count, and a dormant actor does by its template's revision."""

    def __init__(self) -> None:
        self._rows: dict[str, set[RowId]] = {}
        self.changed = False
        """One has come into use or gone out of it, or its Quotas have changed."""

    def __contains__(self, namespace: str) -> bool:
        return namespace in self._rows or namespace == DEFAULT_NAMESPACE

    def add(self, row: KindRow) -> None:
        if (key := row.key).namespace and not key.kind.dormant:
            self.changed |= key.namespace not in self._rows
            self._rows.setdefault(key.namespace, set()).add(row.row_id)

    def remove(self, row: KindRow) -> None:
        if rows := self._rows.get(namespace := row.key.namespace):
            rows.discard(row.row_id)
            if not rows:
                del self._rows[namespace]
                self.changed = True
