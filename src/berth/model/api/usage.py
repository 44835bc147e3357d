"""What a namespace uses, against what it is allowed."""

from berth.model.api.status import View


class StorageUsage(View, kw_only=True):
    used_bytes: int
    limit_bytes: int | None
    parts: dict[str, int]
    """Bytes of `snapshots`, `volumes`, `images`, `uploads` and `logs`."""


class NamespaceUsage(View, kw_only=True):
    """A null limit is none."""

    namespace: str
    queue: str | None = None
    """By namespace, the one that its work is charged to by default."""
    workload: str | None = None
    """As `kind/name`."""
    running: dict[str, str]
    """What its running work is charged, by resource."""
    nominal: dict[str, str]
    """What that queue owns, which other namespaces may share."""
    actors: int | None = None
    actors_limit: int | None = None
    storage: StorageUsage | None = None
    """Like `actors`, it is given only by namespace."""
