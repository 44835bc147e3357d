"""Calls by which the server reaches the files on a node's disk, for a user. A path is a list of names.

A **transfer** has an id that the server chooses, and moves one piece with each call. It ends with `EndTransfer`, when
the link is opened anew, or when it has had no call for a while.
"""

from msgspec import Struct

from berth.model.attempts import Attachment

PIECE_BYTES = 512 << 10
MAX_LISTED = 1000


class ListFolder(Struct, frozen=True, tag=True):
    disk: str
    path: list[bytes]
    after: bytes
    limit: int
    itself: bool = False
    """What is at the path, and not what is in it."""


class Listed(Struct, frozen=True, array_like=True):
    name: bytes
    mode: int
    size_bytes: int
    mtime_ns: int
    target: bytes
    uid: int
    gid: int


class Listing(Struct, frozen=True):
    items: list[Listed]
    more: bool


class BeginDownload(Struct, frozen=True, tag=True):
    transfer: str
    disk: str
    path: list[bytes]
    as_archive: bool


class Attributes(Struct, frozen=True, tag=True):
    """Those that are given are set."""

    mode: int | None = None
    uid: int | None = None
    gid: int | None = None


class WriteFile(Attributes, frozen=True):
    pass


class MakeFolder(Attributes, frozen=True):
    pass


class SetAttributes(Attributes, frozen=True):
    pass


class Unpack(Struct, frozen=True, tag=True):
    pass


class Remove(Struct, frozen=True, tag=True):
    recursive: bool


Change = WriteFile | MakeFolder | SetAttributes | Unpack | Remove


class BeginUpload(Struct, frozen=True, tag=True):
    transfer: str
    volume: Attachment
    path: list[bytes]
    change: Change


class Exchange(Struct, frozen=True, tag=True):
    """Takes a download's next piece, or gives an upload's. An empty one ends an upload, and None only waits."""

    transfer: str
    data: bytes | None = None


class EndTransfer(Struct, frozen=True, tag=True):
    """It is answered once the transfer does nothing more."""

    transfer: str


class Exchanged(Struct, frozen=True):
    data: bytes = b""
    ready: bool = True
    """If not, the node is still busy with what it has, and must be waited for before it is given more."""
    done: bool = False
    """For an upload: all is on the disk, and synced."""


FileQuestion = ListFolder | BeginDownload | BeginUpload | Exchange | EndTransfer
