"""E2B's Python client against Berth's own SDK, on one server and one template: a new sandbox, and a large upload."""

import io
import json
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING
from unittest.mock import patch

from benchmarks.harness.cluster import BERTH, Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.processes import run
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns
from berth.model.names import BASE_TEMPLATE

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

PERIOD_S = 1.0
"""Time enough for the node to start the next instance."""
LINE = "true"
SHELL = ["/bin/bash", "-l", "-c", LINE]
"""What E2B's client makes of a line."""
MB = 1000**2
SMALL_MB = 50
OWN_SDK = "Berth's own SDK"


def measure_create(quick: bool) -> list[Row]:
    with _cluster() as berth:
        from e2b import Sandbox

        def theirs() -> None:
            Sandbox.create().commands.run(LINE)

        def ours() -> None:
            berth.client.actors.create(template=BASE_TEMPLATE, outbound="allow").exec(SHELL, check=True)

        times_ms: dict[Callable[[], None], list[float]] = {theirs: [], ours: []}
        sandbox = Sandbox.create()  # The template has its trial run, and the client loads its modules.
        box = berth.client.actors.named(sandbox.sandbox_id)
        settle(3)
        pairs = [(milliseconds(sandbox.commands.run, LINE), milliseconds(box.exec, SHELL)) for _ in range(30)]
        _delete_all(berth)
        settle()
        for side in paced(turns(list(times_ms), 3 if quick else 12), PERIOD_S):
            times_ms[side].append(milliseconds(side))
            _delete_all(berth)  # Or their saves would be charged to later turns.
        for side, each in times_ms.items():
            say(f"  {side.__name__.title()}, in ms: {' '.join(f'{time:.0f}' for time in each)}")
    e2b_ms, own_ms = map(median, times_ms.values())
    later_e2b_ms, later_own_ms = map(median, zip(*pairs, strict=True))
    return [
        Row("Create and first command through E2B's client, p50", OWN_SDK, e2b_ms, own_ms, "ms", AtMost(1.5)),
        Row("A later command through E2B's client, p50", OWN_SDK, later_e2b_ms, later_own_ms, "ms", None),
    ]


def measure_upload(quick: bool) -> list[Row]:
    size_mb = 200 if quick else 1000
    with _cluster() as berth:
        from e2b import Sandbox

        sandbox = Sandbox.create(request_timeout=0)
        box = berth.client.actors.named(sandbox.sandbox_id)
        ways: dict[str, Callable[[io.BufferedReader], object]] = {
            "a stream": lambda data: sandbox.files.write("big", data, use_octet_stream=True, request_timeout=0),
            "a form": lambda data: sandbox.files.write("big", data, use_octet_stream=False, request_timeout=0),
            OWN_SDK: lambda data: box.write_file("big", data),
        }

        def upload(way: str, megabytes: int) -> tuple[float, float]:
            """Its seconds, and the server's peak of memory in MB."""
            Path(f"/proc/{berth.pid}/clear_refs").write_text("5")
            took_s = milliseconds(ways[way], io.BufferedReader(_Noise(megabytes * MB))) / 1000
            peak_kb = int(Path(f"/proc/{berth.pid}/status").read_text().partition("VmHWM:")[2].split()[0])
            if box.stat("big").size != megabytes * MB:
                raise Failure(f"The upload as {way} has the wrong size.")
            box.remove("big")
            return took_s, peak_kb * 1024 / MB

        small = {way: upload(way, SMALL_MB) for way in ways}
        large = {way: upload(way, size_mb) for way in ways}
    rows = []
    for way in ("a stream", "a form"):
        what, (took_s, peak_mb) = f"{size_mb:,} MB through E2B's client, as {way}", large[way]
        rows.append(Row(f"Upload of {what}", OWN_SDK, took_s, large[OWN_SDK][0], "s", None))
        against = f"the same for {SMALL_MB} MB"
        rows.append(Row("The server's peak memory meanwhile", against, peak_mb, small[way][1], "MB", AtMost(1.1)))
    return rows


class _Noise(io.RawIOBase):
    def __init__(self, size: int) -> None:
        self._left, self._block = size, memoryview(os.urandom(MB))

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        space = memoryview(buffer).cast("B")
        count = min(len(space), self._left, len(self._block))
        space[:count], self._left = self._block[:count], self._left - count
        return count


@contextmanager
def _cluster() -> Iterator[Cluster]:
    """With E2B's client pointed at it, and at nothing else."""
    require_gvisor()
    with berth_up() as berth:
        variables = json.loads(run([BERTH, "e2b", "env", "-o", "json"], env=berth.environment))
        kept = {k: v for k, v in os.environ.items() if not (k.startswith("E2B_") or k.lower().endswith("_proxy"))}
        with patch.dict(os.environ, kept | variables, clear=True):
            yield berth
            _delete_all(berth)


def _delete_all(berth: Cluster) -> None:
    for box in berth.client.actors.list():
        box.delete()
