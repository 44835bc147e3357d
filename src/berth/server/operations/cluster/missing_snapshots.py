"""Finding the snapshots that are on record as durable, and that the store lacks.

That takes a pass over every record, so it is done only while the store is in doubt. A restore, another `--snapshots`
or a finding of `berth check` puts it in doubt, until a pass has found everything there.
"""

import asyncio
from contextlib import suppress

from berth.core.records.cluster import SERVER
from berth.model.backoff import back_off_s
from berth.model.errors import Unavailable
from berth.server.control.loop import ControlLoop
from berth.server.operations.cluster.consistency import kept_files
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots.archive import Archive
from berth.system.clock import uptime

MAX_PAUSE_S, MAX_SHARE = 60.0, 0.02
"""Passes are repeated ever less often, and take no more of the time than that."""

_ROW = "complete snapshot store"


async def watch_for_missing(control: ControlLoop, snapshots: SnapshotStore, identity: str) -> None:
    """Keep `control.missing_snapshots` true, until cancelled."""
    passes = 0
    while True:
        began, passes = uptime(), passes + 1
        with suppress(Unavailable, OSError):
            complete = (await control.store.shared(_ROW)).get(_ROW)
            if snapshots.doubted.is_set() or not (complete == identity or (complete is None and _is_its_own(control))):
                snapshots.doubted.clear()
                await _look(control, snapshots.archive)
            if (found := "" if control.missing_snapshots else identity) != complete:
                await control.store.set_shared(_ROW, found)
            if not control.missing_snapshots:
                await snapshots.doubted.wait()
                began, passes = uptime(), 0
        await asyncio.sleep(max(back_off_s(passes, MAX_PAUSE_S), (uptime() - began) / MAX_SHARE))


def _is_its_own(control: ControlLoop) -> bool:
    """Whether this server alone has written the database."""
    return control.cluster.identity.restored is None and control.store.term is None


async def _look(control: ControlLoop, archive: Archive) -> None:
    missing = await _needed(control)  # First, so that each was stored before the listing began.
    if missing:
        missing = (missing - set(await archive.ids())) | (missing & set((await archive.audit()).incomplete))
    if missing:
        missing &= await _needed(control)  # Others were deleted meanwhile.
    control.missing_snapshots.intersection_update(missing)
    control.missing_snapshots.update(missing)


async def _needed(control: ControlLoop) -> set[str]:
    return {artifact.id for artifact, owner in (await kept_files(control))[SERVER].items() if owner}
