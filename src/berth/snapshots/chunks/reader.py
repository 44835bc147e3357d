"""Puts files together again from a layout and its packs. Each pack is read once, and only if a wanted file needs it."""

import os
from collections import defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from berth.snapshots.chunks import packs
from berth.snapshots.chunks.packs import Layout, Run
from berth.snapshots.local import Damaged

THREADS = min(4, os.cpu_count() or 1)
_WRITE_BYTES = 1 << 20


def assemble(folder: Path, layout: Layout, targets: Mapping[str, Path], advanced: Callable[[int], None]) -> None:
    """`advanced` is told of the bytes written, from any thread, and may raise to end the work. Nothing is synced."""
    by_pack: defaultdict[str, list[tuple[int, int, Run]]] = defaultdict(list)

    def copy_from(pack: str) -> None:
        chunks = memoryview(packs.read_chunks(folder / pack))
        for descriptor, position, run in by_pack[pack]:
            if len(data := chunks[run.offset : run.offset + run.size_bytes]) != run.size_bytes:
                raise Damaged(f"its file {pack} lacks a chunk")
            _write(descriptor, data, position, run.times)
        advanced(sum(run.size_bytes * run.times for _, _, run in by_pack[pack]))

    with ExitStack() as stack:
        for name, target in targets.items():
            stack.callback(os.close, descriptor := os.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600))
            position = 0
            for run in layout.files[name].runs:
                by_pack[layout.packs[run.pack]].append((descriptor, position, run))
                position += run.size_bytes * run.times
        threads = ThreadPoolExecutor(THREADS, "assemble")
        stack.callback(threads.shutdown, cancel_futures=True)
        list(threads.map(copy_from, by_pack))


def _write(descriptor: int, data: memoryview, position: int, times: int) -> None:
    end = position + len(data) * times
    block = data if times == 1 else memoryview(bytes(data) * min(times, _WRITE_BYTES // len(data) + 1))
    for start in range(position, end, len(block)):
        left = block[: end - start]
        while left:
            written = os.pwrite(descriptor, left, start)
            left, start = left[written:], start + written
