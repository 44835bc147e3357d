"""Freezes a disk for a moment, and is sure to thaw it.

A file system stays frozen when whoever froze it dies. So a **guard** process does both, and nothing else. It thaws when
it is told to, when the process that asked has gone, or at a deadline. If the guard is killed, that process thaws.
"""

import errno
import os
import select
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.agent.linux import mounts
from berth.agent.volumes.ext4 import Image

_THAW, _IN_TIME, _TOO_LATE = b"thaw", b"0", str(errno.ETIME).encode()
_MAX_MESSAGE_BYTES = 8192


class LostWrites(OSError):
    """The kernel tells of this only once, so it must be passed on."""


class Freezer:
    def __init__(self) -> None:
        """It forks, so there must be no other thread yet."""
        self._guard, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        if (pid := os.fork()) == 0:
            try:
                self._guard.close()
                _guard(theirs)
            finally:
                os._exit(0)
        self.pid = pid
        theirs.close()

    @contextmanager
    def frozen(self, image: Image, limit_s: float) -> Iterator[None]:
        """Raises TimeoutError at its end if the disk was thawed before that."""
        try:
            mounts.sync_file_system(image.mount_point)  # Writers would wait for this, were it left to the freeze.
        except OSError as error:
            raise LostWrites(error.errno, f"its disk has lost writes ({error.strerror})") from None
        try:
            self._ask(b"\0".join((str(limit_s).encode(), bytes(image.file), bytes(image.mount_point))))
            try:
                yield
            finally:
                self._ask(_THAW)
        except ConnectionError:
            image.thaw()
            raise

    def _ask(self, message: bytes) -> None:
        self._guard.send(message)
        if not (answer := self._guard.recv(_MAX_MESSAGE_BYTES)):
            raise ConnectionResetError("the process that freezes disks has been killed")
        if answer == _TOO_LATE:
            raise TimeoutError
        if code := int(answer):
            raise OSError(code, f"its disk cannot be frozen ({os.strerror(code)})")


def _guard(channel: socket.socket) -> None:
    os.setsid()
    os.closerange(0, 3)
    for each in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(each, signal.SIG_IGN)
    while request := channel.recv(_MAX_MESSAGE_BYTES):
        limit_s, *paths = request.split(b"\0")
        try:
            answer = _hold(Image(*(Path(os.fsdecode(path)) for path in paths)), channel, float(limit_s))
        except OSError as error:
            answer = str(error.errno or errno.EIO).encode()
        channel.send(answer)


def _hold(image: Image, channel: socket.socket, limit_s: float) -> bytes:
    with image.frozen():
        with suppress(ConnectionError):
            channel.send(_IN_TIME)
        in_time, _, _ = select.select([channel], [], [], limit_s)
    channel.recv(_MAX_MESSAGE_BYTES)
    return _IN_TIME if in_time else _TOO_LATE
