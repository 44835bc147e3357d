"""Which parts of a block device are written, as the kernel's tracepoint `block_bio_queue` tells through perf.

The kernel may drop a sample, as when a buffer is full. So all that are seen must add up to the device's own count of
written sectors. The events are the process's own, and end with it.
"""

import ctypes
import fcntl
import mmap
import os
import platform
import re
import struct
import threading
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

CELL_BYTES = 16 << 10
SECTOR_BYTES = 512
BUFFERS_BYTES, MIN_BUFFER_BYTES = 16 << 20, 256 << 10
"""For all CPUs together, and for each."""
DRAIN_EVERY_S = 0.02

_PERF_EVENT_OPEN = {"x86_64": 298, "aarch64": 241}
_FSOPEN, _FSCONFIG, _FSMOUNT, _CREATE, _CLOSE_ON_EXEC = 430, 431, 432, 6, 1
_ATTRIBUTES = struct.Struct("IIQQQQQ16x")
"""Of `perf_event_attr`: type, size, config, sample period, sample type, read format and flags."""
_TRACEPOINT, _RAW, _DISABLED, _ANY_PROCESS, _NO_GROUP, _FD_CLOSE_ON_EXEC = 2, 1 << 10, 1, -1, -1, 8
_ENABLE, _SET_FILTER = 0x2400, 0x40082406
_HEAD_AT, _TAIL_AT, _POSITION = 1024, 1032, struct.Struct("Q")
_HEADER, _SAMPLE, _RAW_AT = struct.Struct("I2xH"), 9, 12
_EVENT = "events/block/block_bio_queue/format"
_WRITTEN_SECTORS = 6
_CELL_SECTORS = CELL_BYTES // SECTOR_BYTES

_libc = ctypes.CDLL(None, use_errno=True)


class BlockWrites(AbstractContextManager["BlockWrites"]):
    """Raises OSError if this kernel, or this container, has no such events."""

    def __init__(self, device: int) -> None:
        major, minor = os.major(device), os.minor(device)
        self._attributes = Path(f"/sys/dev/block/{major}:{minor}")
        self.size_bytes = int((self._attributes / "size").read_bytes()) * SECTOR_BYTES
        event, self._write = _describe_event()
        self._lock, self._closing = threading.Lock(), threading.Event()
        self._cells, self._seen_sectors, self._counted_sectors = self._no_cells(), 0, -1
        writes = f'dev == {major << 20 | minor} && nr_sector > 0 && !(rwbs ~ "*R*") && !(rwbs ~ "*D*")'
        cpus = _online_cpus()
        buffer_bytes = max(MIN_BUFFER_BYTES, BUFFERS_BYTES >> (len(cpus) - 1).bit_length())
        with ExitStack() as stack:
            self._buffers = [_open(stack, event, cpu, writes, buffer_bytes) for cpu in cpus]
            (thread := threading.Thread(target=self._follow, daemon=True)).start()
            stack.callback(thread.join)
            stack.callback(self._closing.set)
            self._stack = stack.pop_all()

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def take(self) -> mmap.mmap | None:
        """While nothing is being written: a byte for each cell, which is 1 if it has been since the last call.

        None at the first call, and if a write was missed.
        """
        with self._lock:
            self._drain()
            counted_sectors = int((self._attributes / "stat").read_bytes().split()[_WRITTEN_SECTORS])
            is_whole = self._counted_sectors >= 0 and counted_sectors - self._counted_sectors == self._seen_sectors
            cells, self._cells = self._cells, self._no_cells()
            self._seen_sectors, self._counted_sectors = 0, counted_sectors
        return cells if is_whole and self._counts_writes() else None

    def _counts_writes(self) -> bool:
        return bool(int((self._attributes / "queue/iostats").read_bytes()))

    def _no_cells(self) -> mmap.mmap:
        """It takes memory only where it is written."""
        return mmap.mmap(-1, self.size_bytes // CELL_BYTES + 1, flags=mmap.MAP_PRIVATE)

    def _follow(self) -> None:
        while not self._closing.wait(DRAIN_EVERY_S):
            with self._lock:
                self._drain()

    def _drain(self) -> None:
        for buffer in self._buffers:
            records, at = _take_records(buffer), 0
            while at < len(records):
                kind, size = _HEADER.unpack_from(records, at)
                if kind == _SAMPLE:
                    sector, count = self._write.unpack_from(records, at)
                    first, end = sector // _CELL_SECTORS, (sector + count - 1) // _CELL_SECTORS + 1
                    if end <= len(self._cells):  # Or the device has grown, and the sums will differ.
                        self._cells[first:end] = b"\1" * (end - first)
                        self._seen_sectors += count
                at += size


def _describe_event() -> tuple[int, struct.Struct]:
    """Its id, and where a sample has its first sector and their number. tracefs need not be mounted anywhere."""
    with ExitStack() as stack:
        stack.callback(os.close, context := _call(_FSOPEN, b"tracefs", _CLOSE_ON_EXEC))
        _call(_FSCONFIG, context, _CREATE, None, None, 0)
        stack.callback(os.close, root := _call(_FSMOUNT, context, _CLOSE_ON_EXEC, 0))
        text = Path(f"/proc/self/fd/{root}/{_EVENT}").read_text()
    found = re.search(r"^ID: (\d+).* sector;\toffset:(\d+);\tsize:8;[^\n]*\n[^\n]* nr_sector;", text, re.M | re.S)
    if not found:
        raise OSError("The kernel's tracepoint has unknown fields.")
    return int(found[1]), struct.Struct(f"={_RAW_AT + int(found[2])}xQI")


def _online_cpus() -> list[int]:
    spans = (each.partition("-") for each in Path("/sys/devices/system/cpu/online").read_text().split(","))
    return [cpu for first, _, last in spans for cpu in range(int(first), int(last or first) + 1)]


def _open(stack: ExitStack, event: int, cpu: int, condition: str, size_bytes: int) -> mmap.mmap:
    attributes = ctypes.create_string_buffer(
        _ATTRIBUTES.pack(_TRACEPOINT, _ATTRIBUTES.size, event, 1, _RAW, 0, _DISABLED)
    )
    descriptor = _call(
        _PERF_EVENT_OPEN[platform.machine()], attributes, _ANY_PROCESS, cpu, _NO_GROUP, _FD_CLOSE_ON_EXEC
    )
    stack.callback(os.close, descriptor)
    buffer = stack.enter_context(mmap.mmap(descriptor, mmap.PAGESIZE + size_bytes))
    fcntl.ioctl(descriptor, _SET_FILTER, f"{condition}\0".encode())
    fcntl.ioctl(descriptor, _ENABLE)
    return buffer


def _take_records(buffer: mmap.mmap) -> bytes:
    """A page with the two positions comes before the ring."""
    (head,), (tail,) = _POSITION.unpack_from(buffer, _HEAD_AT), _POSITION.unpack_from(buffer, _TAIL_AT)
    start = mmap.PAGESIZE + tail % (len(buffer) - mmap.PAGESIZE)
    records = buffer[start : start + head - tail]
    records += buffer[mmap.PAGESIZE : mmap.PAGESIZE + head - tail - len(records)]
    _POSITION.pack_into(buffer, _TAIL_AT, head)
    return records


def _call(number: int, *arguments: object) -> int:
    words = (ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments))
    if (result := int(_libc.syscall(*words))) < 0:
        raise OSError(error := ctypes.get_errno(), os.strerror(error))
    return result
