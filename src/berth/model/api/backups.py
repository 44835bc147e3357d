"""What a backup says of itself, and what a restored database finds that it does not know."""

from msgspec import field

from berth.model.api.status import View

MAX_NAMED = 100
"""Of any list here. The counts are whole."""
COPY_WAIT_S = 120.0


class Contents(View, kw_only=True):
    """A backup's last frame. Every snapshot that its rows refer to is counted once."""

    rows: dict[str, int] = field(default_factory=dict)
    snapshots: int = 0
    left_out: int = 0
    """The server has them, in `store`, and they were not asked for."""
    store: str = ""
    on_nodes: dict[str, int] = field(default_factory=dict)
    """By node, those that had yet to reach the server."""
    missed: int = 0
    """Deleted while the backup was made, or missing or damaged."""
    missed_named: list[str] = field(default_factory=list)
    volumes: int = 0
    """Their copies are counted among the snapshots."""
    volumes_behind: int = 0
    """Those that may have been written between their last copy and the start of the backup."""
    behind_named: list[str] = field(default_factory=list)


class Strays(View, kw_only=True):
    """What one node, or the server's snapshot store, has that is in no record."""

    holder: str
    counts: dict[str, int]
    named: dict[str, list[str]]
    """By sort: task, snapshot, disk or log."""
    owners: dict[str, str] = field(default_factory=dict)
    """By id, the workload or the volume of those that a node can tell."""


class Survey(View, kw_only=True):
    on_hold: bool
    strays: list[Strays]
    away: list[str]
    """Nodes that could not be asked."""
    gone: list[str]
    """Workloads with an attempt that is on record, and no longer on its node."""
    taken_back: list[str]
    """Nodes that are waiting, and whose credentials confirming reinstates."""
    revoked: list[str]
    """Nodes whose credentials another node knows to have ended since the backup. Confirming revokes those."""
    suspended: list[str]
    """The other tokens and credentials from the backup, as `NAME#ID`. They stay suspended."""
