"""What the chunk store saves in bytes, and what it costs a wake whose image is not cached."""

from collections.abc import Iterable
from pathlib import Path
from statistics import median

from benchmarks.harness.bare import Bare, bare_runsc
from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, counter_task, document
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.processes import scratch_folder, wait_until
from benchmarks.harness.results import AtMost, Row, say
from benchmarks.harness.timing import settle, turns
from benchmarks.wake import PERIOD_S, wake_each
from berth.client import Json
from berth.snapshots.directory import SnapshotDirectory
from berth.snapshots.local import is_essential

MB = 10**6
_SHARES = {"boot": 1 / 3, "clone": 1 / 20}
_LOOPBACK_BYTES = Path("/sys/class/net/lo/statistics/rx_bytes")

# Each count changes one byte in every so many pages, which adds up to 1 MB of pages, all apart.
_BALLAST = """\
import os
BALLAST = bytearray()
for _ in range({size_mb}):
    BALLAST += os.urandom(10**6)
def scatter():
    for at in range(0, len(BALLAST), len(BALLAST) // (10**6 // 4096)):
        BALLAST[at] = (BALLAST[at] + 1) % 256
"""


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    counters = [_counters(start, 5 if quick else 50) for start in _SHARES]
    return [_uncached_wake(quick), *counters, *_another_save(100 if quick else 1000)]


def _uncached_wake(quick: bool) -> Row:
    blocks, wakes_per_block = (2, 4) if quick else (6, 10)
    actors = [f"c{number}" for number in range(wakes_per_block)]
    with berth_up("--snapshot-cache", "0") as berth, bare_runsc() as bare:
        berth.add_counters(actors, workers=len(actors))
        times_ms: dict[Cluster | Bare, list[float]] = {berth: [], bare: []}
        for side in turns(list(times_ms), 1 + blocks):
            wait_until(lambda: not any(berth.snapshots.images.ids()), "every image to be evicted")
            times_ms[side] += wake_each(side, actors, PERIOD_S)
    ours, theirs = (median(each[wakes_per_block:]) for each in times_ms.values())  # The first block is of new actors.
    what = "Wake when no image is cached, p50"
    return Row(what, "median of `runsc restore` and a request", ours, theirs, "ms", AtMost(1.0))


def _counters(start: str, count: int) -> Row:
    with berth_up() as berth:
        _apply(berth, counter_task(), start)
        for actor in (f"c{number}" for number in range(count)):
            berth.client.actors.create(actor, template="t")
            for _ in range(3):
                berth.visit(actor)
            berth.suspend(actor)
        berth.await_packing()
        settle()
        images = berth.snapshots.images
        files = (file for each in images.ids() for file in images.manifest(each).files.items())
        whole = sum(file.size_bytes for name, file in files if is_essential(name))
        packed = _disk_bytes(berth.snapshots.packed.path)
    what = f"Stored for {count} counters with `start: {start}`"
    return Row(what, "their whole images", packed / MB, whole / MB, "MB", AtMost(round(_SHARES[start], 3)))


def _another_save(size_mb: int) -> Iterable[Row]:
    """The server has a folder of its own, so that snapshots are uploaded, over loopback."""
    task = counter_task()
    program = _BALLAST.format(size_mb=size_mb) + next(iter(task["files"].values()))
    task["files"] = dict.fromkeys(task["files"], program.replace("count += 1", "count += 1; scatter()"))
    stored, sent = [], []
    with scratch_folder() as folder, berth_up("--snapshots", str(folder / "server")) as berth:
        _apply(berth, task, "boot")
        berth.client.actors.create("c", template="t")
        at_server, known = SnapshotDirectory(folder / "server"), set[str]()
        for _ in range(4):
            berth.visit("c")
            before = int(_LOOPBACK_BYTES.read_text())
            snapshot = berth.client.suspend("c", durable=True, timeout_s=300)["status"]["snapshot"]["id"]
            sent.append(int(_LOOPBACK_BYTES.read_text()) - before)
            files = at_server.packed.manifest(snapshot).files
            stored.append(sum(file.size_bytes for name, file in files.items() if name == "layout" or name not in known))
            known.update(files)
        whole = berth.snapshots.images.manifest(snapshot).snapshot.size_bytes
    say(f"  the first save stored {stored[0] / MB:,.0f} MB")
    for verb, sizes in (("Stored", stored), ("Sent", sent)):
        what = f"{verb} by another save of {size_mb:,} MB in which 1 MB changed"
        yield Row(what, "its whole image", max(sizes[1:]) / MB, whole / MB, "MB", AtMost(round(5 * MB / whole, 4)))


def _apply(berth: Cluster, task: Json, start: str) -> None:
    spec = {"task": task, "start": start, "idle": NEVER_IDLE, "warm": 0}
    berth.client.apply([document("ActorTemplate", "t", spec)])
    berth.client.wait("template", "t", "Ready", timeout_s=300)


def _disk_bytes(folder: Path) -> int:
    """Whole blocks, of folders too, and each file once however many links it has."""
    return sum({each.st_ino: each.st_blocks * 512 for each in map(Path.lstat, folder.rglob("*"))}.values())
