"""A Berth that holds a million suspended actors, against one beside it that holds a thousand.

To wake and suspend a million actors would take days and terabytes. So a few, spread evenly through the names, are
real, and the rest are copies of one's row, written through the store's own types while Berth is down. A copy names
a snapshot that does not exist, so it is read and listed but never woken.
"""

import asyncio
import random
import shutil
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from statistics import median

from msgspec.structs import replace

from benchmarks.harness.cluster import Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.timing import milliseconds, paced, settle, turns
from benchmarks.harness.usage import pss_mib
from benchmarks.wake import PERIOD_S
from berth.client.api import PAGE_SIZE
from berth.kinds.actor.record import ActorRecord, TemplateRevision
from berth.model.data_folder import DATABASE_FILE
from berth.model.names import Key, Kind
from berth.store.batch import Batch
from berth.store.database import open_sqlite
from berth.store.store import Store
from berth.system.clock import new_id

FEW = 1000
TARGET = AtMost(1.2)

_ROWS_PER_COMMIT = 10_000
_DISK_BYTES_PER_ACTOR = 2000
"""With room to spare."""


@dataclass(frozen=True)
class _Side:
    berth: Cluster
    size: int
    real_count: int

    @property
    def real(self) -> list[str]:
        return [_name(number) for number in range(0, self.size, self.size // self.real_count)]


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    many, real_count, blocks, gets, pages = (20_000, 2, 2, 100, 5) if quick else (1_000_000, 10, 4, 1000, 50)
    with berth_up() as large, berth_up() as small:
        sides = [_Side(large, many, real_count), _Side(small, FEW, real_count)]
        for side in sides:
            _populate(side)
        chance = random.Random(0)
        figures = [
            ("wake, p50", _medians(sides, blocks, _wakes), "ms"),
            ("`get` of one, p50", _medians(sides, gets, lambda side: _get(side, chance.randrange(side.size))), "ms"),
            ("first page of a list, p50", _medians(sides, pages, _first_page), "ms"),
            ("server memory", [pss_mib(side.berth.pid) for side in sides], "MiB"),
        ]
    return [
        Row(f"{many:,} actors: {what}", f"{FEW:,} actors", of_many, of_few, unit, TARGET)
        for what, (of_many, of_few), unit in figures
    ]


def _medians(sides: list[_Side], rounds: int, turn: Callable[[_Side], list[float]]) -> list[float]:
    settle()
    times_ms: dict[_Side, list[float]] = {side: [] for side in sides}
    for side in turns(sides, rounds):
        times_ms[side] += turn(side)
    return [median(times_ms[side]) for side in sides]


def _wakes(side: _Side) -> list[float]:
    settle()
    times_ms = [milliseconds(side.berth.visit, actor) for actor in paced(side.real, PERIOD_S)]
    for actor in side.real:
        side.berth.suspend(actor)
    return times_ms


def _get(side: _Side, number: int) -> list[float]:
    def get() -> None:
        if (state := side.berth.client.get("actor", _name(number))["status"]["state"]) != "Suspended":
            raise Failure(f"{_name(number)} is {state}, and should be Suspended.")

    return [milliseconds(get)]


def _first_page(side: _Side) -> list[float]:
    def read() -> None:
        page = next(side.berth.client.pages("actor"))
        if len(page["items"]) != PAGE_SIZE or not page["continue"]:
            raise Failure(f"The first page has {len(page['items'])} actors, and should have {PAGE_SIZE} and go on.")

    return [milliseconds(read)]


def _populate(side: _Side) -> None:
    berth, database = side.berth, side.berth.folder / DATABASE_FILE
    if shutil.disk_usage(berth.folder).free < (needed := side.size * _DISK_BYTES_PER_ACTOR):
        raise Failure(f"{berth.folder.parent} has less than {needed / 1e9:.1f} GB free. Name another in TMPDIR.")
    berth.add_counters(side.real, workers=side.real_count)
    for actor in side.real:
        berth.visit(actor)
        berth.suspend(actor)
    berth.stop()
    fill_ms = milliseconds(asyncio.run, _fill(database, side))
    start_ms = milliseconds(berth.start)
    say(
        f"  {side.size:,} actors: filled in {fill_ms / 1000:.1f} s, {database.stat().st_size / 1e6:,.0f} MB; "
        f"Berth was ready in {start_ms / 1000:.1f} s"
    )


async def _fill(database: Path, side: _Side) -> None:
    real = set(side.real)
    with closing(Store(open_sqlite(database))) as store:
        (original,) = await store.objects([Key.of(Kind.ACTOR, side.real[0])])
        assert isinstance(original, ActorRecord)
        (revision,) = (row for row in await store.live_rows() if isinstance(row, TemplateRevision))
        for first in range(0, side.size, _ROWS_PER_COMMIT):
            names = map(_name, range(first, min(first + _ROWS_PER_COMMIT, side.size)))
            copies = [_copy(original, name) for name in names if name not in real]
            revision.actors += len(copies)
            batch = Batch()
            batch.add_rows({row.row_id: row for row in (revision, *copies)}, dormant=lambda _: True)
            await store.commit(batch)


def _copy(original: ActorRecord, name: str) -> ActorRecord:
    assert original.latest
    uid = new_id()
    return replace(
        original,
        uid=uid,
        manifest=replace(original.manifest, metadata=replace(original.manifest.metadata, name=name)),
        latest=replace(original.latest, snapshot=replace(original.latest.snapshot, id=uid)),
    )


def _name(number: int) -> str:
    return f"a{number:07}"
