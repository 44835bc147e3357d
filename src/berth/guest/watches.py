"""Watches on folders, through inotify. Each keeps its latest events, so a caller reads on after a cut connection.

A watch has a thread, which acts as the watch's user. A request reads the kernel's queue too, so that it reports all
that was done before it came.
"""

from __future__ import annotations

import _thread
import errno
import os
import select
import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from itertools import islice

from . import libc
from .accounts import Names
from .commands import TICK_S
from .entries import describe, tidied
from .files import DRAFT
from .wire import Request, RequestError

MAX_WATCHES = 64
MAX_EVENTS = 4096
MAX_FOLDERS = 65536
"""Of one watch."""
MAX_WAIT_S = 60
ABANDONED_S = 600
"""A watch that nobody has read for so long gives way to a new one, when there is no room."""

_MODIFY, _ATTRIB, _MOVED_FROM, _MOVED_TO, _CREATE, _DELETE = 0x2, 0x4, 0x40, 0x80, 0x100, 0x200
_DELETE_SELF, _MOVE_SELF, _OVERFLOW, _IGNORED, _IS_FOLDER = 0x400, 0x800, 0x4000, 0x8000, 0x40000000
_ONLY_FOLDER, _DONT_FOLLOW = 0x1000000, 0x2000000
_TYPES = {
    _CREATE: "created",
    _MOVED_TO: "created",
    _MODIFY: "modified",
    _ATTRIB: "attributes",
    _DELETE: "removed",
    _DELETE_SELF: "removed",
    _MOVED_FROM: "moved",
    _MOVE_SELF: "moved",
}
_MASK = sum(_TYPES)
_HEAD = struct.Struct("iIII")

TYPE_CHECKING = False
if TYPE_CHECKING:
    Identity = Callable[[], AbstractContextManager[None]]


class Watch:
    def __init__(self, path: bytes, identity: Identity, *, recursive: bool, entries: bool) -> None:
        self._path, self._identity, self._recursive, self._entries = tidied(path), identity, recursive, entries
        self._changed = threading.Condition(threading.Lock())
        self._events: deque[dict[str, object]] = deque(maxlen=MAX_EVENTS)
        self._end = self._read_to = 0
        """Offsets, which count events. The second is how far the latest read came."""
        self._folders: dict[int, bytes] = {}
        """By the kernel's number for each, its relative path: empty, or with a slash at its end."""
        self._drafts: dict[int, bool] = {}
        """By the cookie of its rename, whether each replaces a file."""
        self._failure: RequestError | None = None
        self._closed = False
        self.read_at = time.monotonic()
        self._queue = libc.call("inotify_init1", os.O_NONBLOCK | os.O_CLOEXEC)
        self._bell: tuple[int, ...] = ()
        try:
            self._bell = os.pipe()
            with identity():
                self._add_tree(b"", announce=False)
            _thread.start_new_thread(self._run, ())
        except BaseException:
            self._release()
            raise

    def close(self) -> None:
        with self._changed:
            self._closed = True
            os.write(self._bell[1], b"\0")
            self._changed.notify_all()

    def _release(self) -> None:
        for descriptor in (self._queue, *self._bell):
            os.close(descriptor)

    def _run(self) -> None:
        waiting = select.poll()
        for descriptor in (self._queue, self._bell[0]):
            waiting.register(descriptor, select.POLLIN)
        while True:
            waiting.poll()
            with self._changed:
                if self._closed:
                    return self._release()
                self._drain()
                if self._failure:
                    waiting.unregister(self._queue)
                    self._release_folders()

    def _release_folders(self) -> None:
        for number in list(self._folders):
            self._forget(number)

    def read(self, request: Request) -> dict[str, object]:
        left_s = float(request.number("wait", 0, MAX_WAIT_S, default=0))
        with self._changed:
            if not self._closed:
                self._drain()
            offset = request.number("offset", 0, self._end, default=self._read_to)
            while offset == self._end and left_s > 0 and not (self._closed or self._failure):
                self._changed.wait(min(left_s, TICK_S))
                left_s -= TICK_S
                request.check_caller()
            if self._failure and offset == self._end:
                raise self._failure
            start, self._read_to, self.read_at = self._end - len(self._events), self._end, time.monotonic()
            items = list(islice(self._events, max(0, offset - start), None))
            return {"items": items, "offset": self._end, "lost": max(0, start - offset)}

    def _drain(self) -> None:
        """One read takes more than is kept, so a busy writer cannot hold the lock for good."""
        if self._failure:
            return
        try:
            with suppress(BlockingIOError):
                data = os.read(self._queue, MAX_EVENTS * 64)
                with self._identity():
                    self._apply_all(data)
        except RequestError as error:
            self._failure = error
        except (OSError, MemoryError) as error:
            self._failure = RequestError("Failed", f"The watch failed: {error}. Start a new one.")
        self._changed.notify_all()

    def _apply_all(self, data: bytes) -> None:
        at, before = 0, self._end
        while at < len(data):
            number, mask, cookie, length = _HEAD.unpack_from(data, at)
            at += _HEAD.size + length
            if mask & _OVERFLOW:
                raise RequestError("Failed", "Files changed faster than the watch could follow. Start a new one.")
            if mask & _IGNORED:
                self._folders.pop(number, None)
            elif number in self._folders:
                self._apply(self._folders[number], data[at - length : at].rstrip(b"\0"), mask, cookie)
        if self._entries:
            self._add_entries(self._end - before)

    def _apply(self, folder: bytes, name: bytes, mask: int, cookie: int) -> None:
        kind, path = _TYPES.get(mask & _MASK), folder + name
        if kind is None or (folder and not name):  # A folder's parent tells of it too.
            return
        if draft := DRAFT.fullmatch(name):
            if mask & _MOVED_FROM and len(self._drafts) < MAX_EVENTS:
                self._drafts[cookie] = bool(draft[1])
            return
        replaces = self._drafts.pop(cookie, None) if mask & _MOVED_TO else None
        if not replaces or mask & _IS_FOLDER:
            self._record(kind, path)
        if replaces is not None and not mask & _IS_FOLDER:  # The guest's write shows as if it were made in place.
            self._record("attributes", path)
            self._record("modified", path)
        if self._recursive and mask & _IS_FOLDER and name:
            if mask & _MOVED_FROM:
                for number in [number for number, its in self._folders.items() if its.startswith(path + b"/")]:
                    self._forget(number)
            elif kind == "created":
                self._add_tree(path + b"/", announce=bool(mask & _CREATE))

    def _record(self, kind: str, path: bytes) -> None:
        self._events.append({"type": kind, "name": os.fsdecode(path or b".")})
        self._end += 1

    def _add_entries(self, count: int) -> None:
        names = Names()
        for event in islice(reversed(self._events), count):
            if event["type"] not in ("removed", "moved"):
                with suppress(OSError):
                    path = os.path.join(self._path, os.fsencode(str(event["name"])))
                    event["entry"] = describe(path, names, attributes=True)

    def _add_tree(self, top: bytes, *, announce: bool) -> None:
        """What was put into a new folder before its watch began is found here, and may so be announced twice."""
        pending = [top]
        while pending:
            folder = pending.pop()
            try:
                self._add(folder)
                if self._recursive:
                    pending += self._scan(folder, announce)
            except OSError as error:
                if not folder or error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.EACCES):
                    raise

    def _add(self, folder: bytes) -> None:
        if len(self._folders) >= MAX_FOLDERS:
            raise RequestError("Conflict", f"A watch can follow {MAX_FOLDERS} folders. Watch a smaller tree.")
        path = os.path.join(self._path, folder.rstrip(b"/"))
        flags = _MASK | _ONLY_FOLDER | (_DONT_FOLLOW if folder else 0)
        self._folders[libc.call("inotify_add_watch", self._queue, path, flags)] = folder

    def _scan(self, folder: bytes, announce: bool) -> list[bytes]:
        below = []
        with os.scandir(os.path.join(self._path, folder)) as entries:
            for entry in (each for each in entries if not DRAFT.fullmatch(each.name)):
                if announce:
                    self._record("created", folder + entry.name)
                    if entry.is_file(follow_symlinks=False):
                        self._record("modified", folder + entry.name)
                if entry.is_dir(follow_symlinks=False):
                    below.append(folder + entry.name + b"/")
        return below

    def _forget(self, number: int) -> None:
        del self._folders[number]
        with suppress(OSError):  # Its folder is gone, and the watch with it.
            libc.call("inotify_rm_watch", self._queue, number)


class Watches:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._all: dict[str, Watch] = {}

    def create(self, request: Request, path: bytes, identity: Identity) -> None:
        watch = Watch(path, identity, recursive=request.flag("recursive"), entries=request.flag("entries"))
        name = os.urandom(8).hex()
        with self._lock:
            if len(self._all) >= MAX_WATCHES:
                oldest = min(self._all, key=lambda name: self._all[name].read_at)
                if time.monotonic() - self._all[oldest].read_at < ABANDONED_S:
                    watch.close()
                    raise RequestError("Conflict", f"There are {MAX_WATCHES} watches, which is the limit. Close one.")
                self._all.pop(oldest).close()
            self._all[name] = watch
        request.answer({"id": name, "path": os.fsdecode(tidied(path))})

    def read(self, request: Request, name: str) -> None:
        with self._lock:
            watch = self._find(name)
        request.answer(watch.read(request))

    def remove(self, request: Request, name: str) -> None:
        with self._lock:
            self._find(name)
            watch = self._all.pop(name)
        watch.close()
        request.answer({})

    def _find(self, name: str) -> Watch:
        if name not in self._all:
            raise RequestError("NotFound", f'There is no watch "{name[:128]}". It was closed, or the actor restarted.')
        return self._all[name]
