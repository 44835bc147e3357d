"""The node's disk as a whole: getting snapshots onto it, and deleting what the server no longer refers to."""

import asyncio
import logging
from collections.abc import Set

from berth.agent.executor.launches import Launches
from berth.agent.machine.events import DiscardEnded, Tell
from berth.agent.storage import logs
from berth.agent.storage.cache import SnapshotCache
from berth.agent.storage.transfers import Request, Transfers
from berth.model.attempts import Launch, Snapshot
from berth.model.link.messages import LOG, OLDER, SNAPSHOT, Artifact
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import TaskSet

log = logging.getLogger(__name__)

DISCARD_DELAY_S = 0.2
"""Garbage is usually made on the way to a wake, which should have the disk and the CPU to itself."""


class Storage:
    def __init__(self, launches: Launches, request: Request, tell: Tell) -> None:
        self._home, self._runtimes, self._tell = launches.home, launches.runtimes, tell
        self._deleting = asyncio.Lock()
        self._deletions = TaskSet(log)
        self.snapshots = SnapshotFolder(self._home.snapshots)
        self.transfers = Transfers(self.snapshots, request)
        self.cache = SnapshotCache(self.snapshots, request, launches.snapshots_in_use, self._deleting)

    async def fetch(self, snapshot: Snapshot) -> None:
        await self.cache.use(snapshot.id)
        await self.transfers.fetch(snapshot)
        self.cache.mark_dirty()

    def note_saved(self, launch: Launch, snapshot: Snapshot) -> None:
        self.cache.mark_dirty()

    def logged_attempts(self) -> list[str]:
        return [path.stem for path in self._home.logs.glob("*.log")]

    def discard(self, artifacts: list[Artifact]) -> None:
        async def later() -> None:
            await asyncio.sleep(DISCARD_DELAY_S)
            for artifact in artifacts:
                if artifact.sort == SNAPSHOT:
                    await self.transfers.forget(artifact.id)
            async with self._deleting:
                self._tell(await asyncio.to_thread(self._remove_all, artifacts))
            self.cache.mark_dirty()

        self._deletions.start(later())

    def retain(self, wanted: Set[str]) -> None:
        async def in_turn() -> None:
            async with self._deleting:
                for runtime in self._runtimes.values():
                    await runtime.retain(wanted)

        self._deletions.start(in_turn())
        self.cache.reconnected()  # Every new link begins with this order.

    async def close(self) -> None:
        await self._deletions.close()
        await self.transfers.close()

    def _remove_all(self, artifacts: list[Artifact]) -> DiscardEnded:
        outcome = DiscardEnded([], [])
        for artifact in artifacts:
            try:
                self._remove(artifact)
                outcome.gone.append(artifact)
            except OSError as error:
                log.warning("Cannot delete the %s %s yet: %s", artifact.sort, artifact.id, error)
                outcome.failed.append(artifact)
        return outcome

    def _remove(self, artifact: Artifact) -> None:
        if artifact.sort == SNAPSHOT:
            self.snapshots.remove(artifact.id)
        elif artifact.sort == LOG:
            logs.remove(self._home.log(artifact.id))
        else:
            sort = OLDER[artifact.sort]
            for each in list(self.snapshots.ids()) if sort == SNAPSHOT else self.logged_attempts():
                if each < artifact.id:
                    self._remove(Artifact(sort, each))
