"""What a node tells the server of the snapshots on its disk, and asks before it evicts or uploads any."""

from typing import Annotated

from msgspec import Meta, Struct

MAX_EVICTIONS = 32
"""In one request."""

SnapshotId = Annotated[str, Meta(pattern=r"^[A-Za-z0-9_-][A-Za-z0-9_.-]*$", max_length=200)]


class CacheReport(Struct, frozen=True, kw_only=True):
    whole: bool = False
    """Whether `added` is all that it has."""
    added: list[SnapshotId] = []
    removed: list[SnapshotId] = []
    unwanted: Annotated[list[SnapshotId], Meta(max_length=MAX_EVICTIONS)] = []


class CacheAnswer(Struct, frozen=True, kw_only=True):
    shared: bool = False
    """The node's folder is the server's own, and so is no cache."""
    known: bool = False
    """Whether the server has had a whole report."""
    evictable: list[str] = []
    """Those of `unwanted` of which it has just seen its own copy."""


class PacksHeld(Struct, frozen=True):
    packs: list[str]
    """Those of a snapshot's that the server has, and that its upload may leave out."""
