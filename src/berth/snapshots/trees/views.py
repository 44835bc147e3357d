"""What a user sees of a tree, real or stored: a folder's listing, a file's bytes, or a tar archive. It all blocks."""

import errno
import os
import stat
import tarfile
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Protocol

from berth.model.errors import Conflict, NotFound
from berth.model.link.files import PIECE_BYTES, Listed, ListFolder, Listing
from berth.snapshots.trees import index, reading, walking
from berth.snapshots.trees.index import SEGMENT_BYTES, Entry, Head, Piece, Segment
from berth.system.archives import EMPTY, opened_folder

MAX_PATH_BYTES = 4096
"""In an archive."""

Names = Sequence[bytes]
"""A path within a tree."""
_TAR_TYPES = {stat.S_IFREG: tarfile.REGTYPE, stat.S_IFDIR: tarfile.DIRTYPE, stat.S_IFLNK: tarfile.SYMTYPE}


class Tree(Protocol):
    def children(self, path: Names, after: bytes) -> Generator[Entry, None, None]: ...

    def contents(self, path: Names) -> Generator[Entry | Piece, None, None]:
        """What has this path, at depth 0, and all that is in it."""


class RealTree:
    def __init__(self, root: Path) -> None:
        self._root = root

    def children(self, path: Names, after: bytes) -> Generator[Entry, None, None]:
        with opened_folder(self._root, path) as folder:
            for name in filter(after.__lt__, walking.names_in(folder)):
                with suppress(FileNotFoundError):
                    status = os.stat(name, dir_fd=folder, follow_symlinks=False)
                    entry = walking.entry_of(walking.Found(1, name, status, folder))
                    entry.target = os.readlink(name, dir_fd=folder) if stat.S_ISLNK(entry.mode) else b""
                    yield entry

    def contents(self, path: Names) -> Generator[Entry | Piece, None, None]:
        *folders, name = path or [b"."]
        with opened_folder(self._root, folders) as parent, closing(walking.walk(parent, name)) as walk:
            for found in walk:
                with walking.examined(found) as examined:
                    entry, file = examined or (None, None)
                    if entry:
                        yield entry
                    if entry and file is not None:
                        for number, data in walking.segments_of(file, entry.size_bytes):
                            yield Piece(number * SEGMENT_BYTES, data)
                        if os.fstat(file).st_size < entry.size_bytes:
                            raise Conflict(f"{shown([found.name])} shrank while it was being read. Try again.")


class StoredTree:
    def __init__(self, its_index: Path, head: Head, chunks: reading.Chunks) -> None:
        self._index, self._head, self._chunks = its_index, head, chunks

    def children(self, path: Names, after: bytes) -> Generator[Entry, None, None]:
        for record in self._below(path):
            if isinstance(record, Entry) and record.depth == 0 and not record.is_folder:
                raise NotADirectoryError
            if isinstance(record, Entry) and record.depth == 1 and record.name > after:
                yield record

    def contents(self, path: Names) -> Generator[Entry | Piece, None, None]:
        yield from reading.with_data(self._below(path), self._head, self._chunks)

    def _below(self, path: Names) -> Iterator[Entry | Segment]:
        return reading.below(reading.checked(index.records(self._index)), path)


class EmptyTree:
    def children(self, path: Names, after: bytes) -> Generator[Entry, None, None]:
        if path:
            raise FileNotFoundError
        yield from ()

    def contents(self, path: Names) -> Generator[Entry | Piece, None, None]:
        if not path:
            yield Entry(0, b"", stat.S_IFDIR | 0o755, 0, 0, 0, 0, 0, None, False)


def listing(tree: Tree, path: Names, after: bytes, limit: int) -> Listing:
    with explained(path), closing(tree.children(path, after)) as children:
        items = list(map(_listed, islice(children, limit + 1)))
    return Listing(items[:limit], more=len(items) > limit)


def describe(tree: Tree, path: Names) -> Listing:
    """Its one item is what is at the path."""
    with explained(path), closing(tree.contents(path)) as stream:
        if not isinstance(top := next(stream, None), Entry):
            raise FileNotFoundError
        return Listing([_listed(top)], more=False)


def answer(tree: Tree, question: ListFolder) -> Listing:
    if question.itself:
        return describe(tree, question.path)
    return listing(tree, question.path, question.after, question.limit)


def _listed(entry: Entry) -> Listed:
    return Listed(entry.name, entry.mode, entry.size_bytes, entry.mtime_ns, entry.target, entry.uid, entry.gid)


def download(tree: Tree, path: Names, *, as_archive: bool) -> Generator[bytes, None, None]:
    """In pieces of `PIECE_BYTES`, but for the last."""
    with explained(path), closing(tree.contents(path)) as stream:
        if not isinstance(top := next(stream, None), Entry):
            raise FileNotFoundError
        if stat.S_ISLNK(top.mode):
            raise Conflict(f"{shown(path)} is a link to {shown([top.target])}, and no link in a volume is followed.")
        if not (top.is_file or (top.is_folder and as_archive)):
            raise Conflict(f"{shown(path)} is not a file.")
        pending = bytearray()
        for data in _archive(top, stream, path[-1] if path else b".") if as_archive else _file(top, stream):
            pending += data
            while len(pending) >= PIECE_BYTES:
                yield bytes(pending[:PIECE_BYTES])
                del pending[:PIECE_BYTES]
        if pending:
            yield bytes(pending)


@contextmanager
def explained(path: Names) -> Iterator[None]:
    """Words what is wrong with a user's path."""
    try:
        yield
    except FileNotFoundError:
        raise NotFound(f"The volume has no {shown(path)}.") from None
    except (NotADirectoryError, FileExistsError):
        words = "has a file or a link where a folder is needed. No link in a volume is followed"
        raise Conflict(f"The path {shown(path)} {words}.") from None
    except IsADirectoryError:
        raise Conflict(f"A folder is in the way of a file, at or below {shown(path)}.") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise Conflict(f"The volume has no room for {shown(path)}. Give it a larger size.") from None
        if error.errno in (errno.ENAMETOOLONG, errno.EACCES, errno.EPERM):
            raise Conflict(f"{shown(path)} cannot be used: {error.strerror}.") from None
        raise


def shown(path: Names) -> str:
    return repr(b"/".join(path).decode(errors="replace")[:200] or ".")


def _file(entry: Entry, pieces: Iterable[Entry | Piece]) -> Iterator[bytes | memoryview]:
    position = 0
    for piece in pieces:
        assert isinstance(piece, Piece)
        yield from _zeros(piece.offset - position)
        yield piece.data
        position = piece.offset + len(piece.data)
    yield from _zeros(entry.size_bytes - position)


def _archive(top: Entry, rest: Iterator[Entry | Piece], top_name: bytes) -> Iterator[bytes | memoryview]:
    """Pipes and sockets are left out, and each name of a file is a file of its own."""
    following: Entry | None = top
    names: list[bytes] = []

    def pieces() -> Iterator[Piece]:
        nonlocal following
        following = None
        for item in rest:
            if isinstance(item, Entry):
                following = item
                return
            yield item

    while entry := following:
        names[entry.depth :] = [entry.name if entry.depth else top_name]
        if stat.S_IFMT(entry.mode) in _TAR_TYPES:
            yield _header(names, entry)
        yield from _file(entry, pieces())
        yield bytes(-entry.size_bytes % tarfile.BLOCKSIZE)
    yield EMPTY


def _header(names: Names, entry: Entry) -> bytes:
    if len(path := b"/".join(names)) > MAX_PATH_BYTES:
        raise Conflict(f"The path {shown(names)} has more than {MAX_PATH_BYTES} bytes, so it cannot be copied.")
    header = tarfile.TarInfo(os.fsdecode(path))
    header.type, header.mode = _TAR_TYPES[stat.S_IFMT(entry.mode)], stat.S_IMODE(entry.mode)
    header.size, header.linkname = entry.size_bytes, os.fsdecode(entry.target)
    header.uid, header.gid, header.mtime = entry.uid, entry.gid, entry.mtime_ns // 10**9
    return header.tobuf(tarfile.PAX_FORMAT, "utf-8", "surrogateescape")


def _zeros(count: int) -> Iterator[bytes]:
    return (bytes(min(PIECE_BYTES, count - at)) for at in range(0, count, PIECE_BYTES))
