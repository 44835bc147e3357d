"""An ext4 file system in an image file. All of it blocks.

Whoever uses an image holds a lock on it: a loop device for as long as it exists, and a tool for as long as it runs. So
the kernel itself keeps two from writing to one image, even if the agent that started the first has died.
"""

import errno
import fcntl
import os
import struct
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.agent.host import HostError
from berth.agent.linux import loop_devices, mounts
from berth.agent.linux.loop_devices import BLOCK_BYTES
from berth.agent.linux.spawn import TOOL_ENVIRONMENT, Outcome
from berth.model.timeouts import stretched

TOOLS = ("mke2fs", "e2fsck", "resize2fs")

_MIB = 1 << 20
_LOCK_TIMEOUT_S = stretched(10)
_BYTES_PER_FILE, _INODE_BYTES = 8192, 256
_FREEZE, _THAW = 0xC0045877, 0xC0045878
_SUPERBLOCK_AT, _SUPERBLOCK = 1024, struct.Struct("<58xH36xI304xI")
"""Its state, its incompatible features, and how many errors it has met."""
_CLEAN, _NEEDS_RECOVERY = 1, 4
_REPAIRED, _NOT_REPAIRED = 1, 4


def image_bytes(size_bytes: int) -> int:
    """An image with room for somewhat more than so many bytes of files."""
    inodes, kernel_reserve = size_bytes * _INODE_BYTES // _BYTES_PER_FILE, _kernel_reserve_bytes(size_bytes)
    total = size_bytes + inodes + kernel_reserve + _journal_bytes(size_bytes) + size_bytes // 128 + 4 * _MIB
    return -(-total // _MIB) * _MIB


def _kernel_reserve_bytes(size_bytes: int) -> int:
    return min(size_bytes // 50, 16 * _MIB)


def _journal_bytes(size_bytes: int) -> int:
    return min(max(size_bytes // 64, 4 * _MIB), 128 * _MIB)


class Image:
    def __init__(self, file: Path, mount_point: Path) -> None:
        self.file, self.mount_point = file, mount_point
        self._errors_file: Path | None = None

    @property
    def is_mounted(self) -> bool:
        return os.path.ismount(self.mount_point)

    def format(self, size_bytes: int) -> None:
        """Make the file, which is sparse: it takes about 150 KB. With `meta_bg`, growing it moves nothing."""
        self.file.touch(0o600, exist_ok=False)
        os.truncate(self.file, image_bytes(size_bytes))
        layout = (f"-b{BLOCK_BYTES}", f"-I{_INODE_BYTES}", f"-i{_BYTES_PER_FILE}", "-m0", "-Ometa_bg,^resize_inode")
        lazily = "-Elazy_itable_init=1,lazy_journal_init=1,nodiscard"  # A new file reads as zeros already.
        with self._locked() as lock:
            journal = f"-Jsize={_journal_bytes(size_bytes) // _MIB}"
            _run(lock, "mke2fs", "-q", "-text4", *layout, journal, lazily, self.file).require("Could not make a disk:")

    def needs_repair(self) -> bool:
        """Whether it has met an error, or was not unmounted. The second is so of one that is still mounted, too."""
        state, features, errors = self._superblock()
        return bool(state != _CLEAN or features & _NEEDS_RECOVERY or errors)

    def has_failed(self) -> bool:
        """Whether it is mounted and has met an error, as when the node's disk is full. It then takes no more writes."""
        try:
            if self._errors_file is None:
                with self.root() as root:
                    self._errors_file = _attributes(root) / "errors_count"
            return int(self._errors_file.read_bytes()) > 0
        except OSError:
            return False

    def limit_free(self, room_bytes: int) -> None:
        """Until it is unmounted, have it refuse what would take more than so much beyond what it has written out."""
        with self.root() as root:
            space, attributes = os.fstatvfs(root), _attributes(root)
            unwritten = int((attributes / "delayed_allocation_blocks").read_bytes())
            usual = _kernel_reserve_bytes(self.file.stat().st_size) // BLOCK_BYTES
            kept = max(usual, space.f_bfree - max(0, room_bytes // BLOCK_BYTES - unwritten))
            (attributes / "reserved_clusters").write_text(str(kept))

    def repair(self) -> bool:
        """Replay its journal, and check all of it if it has met an error. True if that has changed more."""
        with self._locked() as lock:
            changed = self._check(lock)
            return self._check(lock, "-f") or changed if self._superblock()[2] else changed

    def mount(self, *, discard: bool) -> None:
        """With `discard`, the space of deleted files goes back to the node."""
        with self._locked() as lock, loop_devices.attached(lock) as device:
            self._mount(device, discard)

    def rejoin(self, *, discard: bool) -> bool:
        """Mount it if its file system lives on elsewhere, as in a container that an earlier agent started."""
        with self.file.open("rb") as file:
            if _try_lock(file.fileno()):
                return False
        with loop_devices.existing(self.file) as device:
            if device:
                self._mount(device, discard)
                self.thaw()
            return device is not None

    def _mount(self, device: Path, discard: bool) -> None:
        self.mount_point.mkdir(mode=0o700, exist_ok=True)
        options = "errors=remount-ro,noinit_itable," + ("discard" if discard else "nodiscard")
        self._errors_file = None
        mounts.mount(device, self.mount_point, "ext4", options)

    def unmount(self) -> None:
        """Each mount namespace that was made meanwhile has a copy of the mount, which goes with the mount point."""
        if self.is_mounted:
            with suppress(OSError):  # It has failed.
                self.thaw()
            mounts.detach(self.mount_point)
        self._errors_file = None
        with suppress(FileNotFoundError):
            self.mount_point.rmdir()

    def grow(self) -> None:
        """To the size of its file. While it is mounted, that takes CAP_SYS_RESOURCE."""
        if not self.is_mounted:
            with self._locked() as lock:
                self._check(lock, "-f")
                _run(lock, "resize2fs", self.file).require("Could not grow the disk:")
            return
        with loop_devices.existing(self.file) as device:
            assert device, "It is mounted."
            loop_devices.follow_size(device)
            _run(None, "resize2fs", device).require("Could not grow the disk while it is in use:")

    @contextmanager
    def root(self) -> Iterator[int]:
        """A descriptor for ioctls, which is sure to be of this file system and not of the one beneath."""
        descriptor = os.open(self.mount_point, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            device = os.fstat(descriptor).st_dev
            if os.major(device) != loop_devices.MAJOR or device == self.mount_point.parent.stat().st_dev:
                raise OSError(errno.ENODEV, "The disk is not mounted", str(self.mount_point))
            yield descriptor
        finally:
            os.close(descriptor)

    @contextmanager
    def frozen(self) -> Iterator[None]:
        """It is synced, and every write waits. Raises at its end if another has thawed it meanwhile."""
        with self.root() as root:
            fcntl.ioctl(root, _FREEZE, 0)
            try:
                yield
            finally:
                fcntl.ioctl(root, _THAW, 0)

    def thaw(self) -> None:
        with self.root() as root:
            try:
                fcntl.ioctl(root, _THAW, 0)
            except OSError as error:
                if error.errno != errno.EINVAL:  # It was not frozen.
                    raise

    def _superblock(self) -> tuple[int, int, int]:
        with self.file.open("rb") as file:
            return _SUPERBLOCK.unpack(os.pread(file.fileno(), _SUPERBLOCK.size, _SUPERBLOCK_AT))

    def _check(self, lock: int, *options: str) -> bool:
        outcome = _run(lock, "e2fsck", "-p", *options, self.file)
        if outcome.code is None or not 0 <= outcome.code < _NOT_REPAIRED:
            advice = "If the node's disk is full, make room. Otherwise run e2fsck on it, or use `berth volume recover`."
            raise HostError(f"The disk in {self.file} could not be repaired. {advice} e2fsck says: {outcome.summary}")
        return outcome.code >= _REPAIRED

    @contextmanager
    def _locked(self) -> Iterator[int]:
        """A loop device lets go a moment after its unmount."""
        deadline = time.monotonic() + _LOCK_TIMEOUT_S
        with self.file.open("r+b", buffering=0) as file:
            while not _try_lock(file.fileno()):
                if time.monotonic() > deadline:
                    raise OSError(errno.EBUSY, "Another process is using the disk", str(self.file))
                time.sleep(0.002)
            yield file.fileno()


def _attributes(root: int) -> Path:
    device = os.fstat(root).st_dev
    return Path("/sys/fs/ext4", Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").readlink().name)


def _try_lock(descriptor: int) -> bool:
    with suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


def _run(lock: int | None, *command: str | Path) -> Outcome:
    """In a session of its own, so that Ctrl-C does not stop it half way."""
    result = subprocess.run(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env=TOOL_ENVIRONMENT,
        pass_fds=() if lock is None else (lock,),
        start_new_session=True,
        restore_signals=False,  # Nor does SIGPIPE, if the agent has died.
    )
    return Outcome(result.returncode, result.stdout.decode(errors="replace"))
