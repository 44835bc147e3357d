"""Passes over all rows, for namespaces' tallies: to count after an upgrade or a restore, and to check the sums."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

from berth.core.events import KindRequest
from berth.core.records.objects import KindRow, Stored
from berth.core.state.cluster import Cluster
from berth.formats.native import applied_kinds
from berth.model.errors import BerthError
from berth.model.names import DEFAULT_POOL, Key, Kind
from berth.server.control.loop import ControlLoop

PAGE_SIZE = 1000
RETRY_S = 1.0

_NO_OBJECT = Key.of(Kind.WORKER_POOL, DEFAULT_POOL)


class TallyAsked(KindRequest, frozen=True):
    keys: list[Key]
    last: bool = False

    @property
    def needs(self) -> list[Key]:
        return self.keys

    def execute(self, cluster: Cluster) -> None:
        rows: list[KindRow] = [cluster.objects[key] for key in self.keys if key in cluster.objects]
        if self.last:
            rows += cluster.side_rows()
            cluster.identity.tallied = True
            cluster.save(cluster.identity)
        for row in rows:
            cluster.save(row)


async def tally_old_rows(control: ControlLoop) -> None:
    """A row that is saved is counted, so this saves those that are not. It can be cut short and begun again."""
    while True:
        with suppress(BerthError):  # The server is recovering.
            if control.cluster.identity.tallied:
                return
            if not control.cluster.on_hold:
                await _tally_all(control)
        await asyncio.sleep(RETRY_S)


async def _tally_all(control: ControlLoop) -> None:
    async for records in pages(control):
        if keys := [each.key for each in records if each.counted != each.stored_bytes]:
            await control.submit(TallyAsked(_NO_OBJECT, keys))
            await control.committed()
    await control.submit(TallyAsked(_NO_OBJECT, [], last=True))
    await control.committed()


async def pages(control: ControlLoop) -> AsyncIterator[list[Stored]]:
    """Every object, dormant or not."""
    for kind in applied_kinds():
        after = None
        while True:
            records, after = await control.page(kind, None, after, PAGE_SIZE)
            yield records
            if after is None:
                break
