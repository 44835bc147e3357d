"""How the server has a node copy a volume.

A volume's **disk** is its file system on one node. A **copy** is its files at one instant, stored as a snapshot is. The
server names every disk and every copy before it exists. A volume that moves, or goes back to a copy, gets a disk with a
new id, so a node can never take an old one for it.
"""

from typing import Annotated

from msgspec import Meta, Struct

from berth.model.attempts import Snapshot
from berth.model.names import Key

MAX_OFFERED = 256


class CopyOrder(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """It stands until it is answered, and obeying it twice makes one copy."""

    disk: str
    snapshot: str
    namespace: str
    owner: str = ""
    """The volume's id, which stays the same when it moves."""
    base: str | None = None
    """The volume's last copy."""
    urgent: bool = False
    """Someone waits for it."""
    holder: Key | None = None
    """Set for an actor's or a job's own volume, whose disk the node may offer up when it needs room."""


class IdleDisk(Struct, frozen=True, array_like=True):
    disk: str
    holder: Key


class DisksOffered(Struct, frozen=True):
    disks: Annotated[list[IdleDisk], Meta(max_length=MAX_OFFERED)]
    awaited: bool
    """Only because the server has said that work waits for room."""


class CopyReport(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """With neither a copy nor an error, the disk is just as the order's `base` has it."""

    disk: str
    snapshot: str
    taken_at: float
    """By the server's clock, and never late: all that had been written by then is in it."""
    copy: Snapshot | None = None
    used_bytes: int = 0
    error: str | None = None
    missing: bool = False
    """The error is that the node has no such disk."""
