"""The node's disk as a whole: getting snapshots onto it, and deleting what the server no longer refers to."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.agent.executor.launches import Launches
from berth.agent.machine.events import DiscardEnded, Tell, VolumeCopied
from berth.agent.storage.cache import SnapshotCache
from berth.agent.storage.fetches import Fetches
from berth.agent.storage.layers import Layers
from berth.agent.storage.log_budget import LogBudget
from berth.agent.storage.packer import Packer
from berth.agent.storage.remote import Request
from berth.agent.storage.uploads import Uploads
from berth.agent.volumes.bases import Bases
from berth.agent.volumes.copier import Copier
from berth.agent.volumes.marks import Marks
from berth.agent.volumes.restoring import unpack
from berth.agent.volumes.transfers import Transfers
from berth.model.attempts import Launch, Snapshot
from berth.model.link.messages import DISK, LOG, OLDER, SNAPSHOT, Artifact
from berth.snapshots.chunks.offers import Owner
from berth.snapshots.directory import SnapshotDirectory
from berth.system.cancellation import TaskSet, in_thread

log = logging.getLogger(__name__)

DISCARD_DELAY_S = 0.2
"""Garbage is usually made on the way to a wake, which should have the disk and the CPU to itself."""


class Storage:
    def __init__(self, launches: Launches, request: Request, tell: Tell) -> None:
        self._home, self._runtimes, self._tell = launches.home, launches.runtimes, tell
        self._disks = launches.disks
        self._deleting = asyncio.Lock()
        self._background = TaskSet(log)
        self._directory = directory = SnapshotDirectory(self._home.snapshots)
        self._packer = packer = Packer(directory)
        self.snapshots = directory.images
        self.uploads, self.fetches = Uploads(directory, packer, request), Fetches(directory, packer, request)
        self.transfers, bases = Transfers(self._disks), Bases(directory.packed, self.uploads, request)
        self.copier = Copier(
            directory, self._disks, bases, packer, self.transfers.copied_in, lambda report: tell(VolumeCopied(report))
        )
        self.layers, self._launches = Layers(self._home, request), launches
        self.logs = LogBudget(self._home)
        self._origins = Counter[str]()
        self._disks.store.restore = self._restore_copy

        def in_use() -> set[str]:
            return {*launches.snapshots_in_use(), *self.copier.bases(), *self._origins}

        self.cache = SnapshotCache(directory, packer, request, in_use, self._deleting)

    def recover(self) -> None:
        """At the agent's start. No snapshot may be being written."""

        async def in_background() -> None:
            with suppress(OSError):
                await in_thread(self._directory.collect)
                await self._packer.recover()

        self._directory.clear_partial()
        self._background.start(in_background())

    async def fetch(self, snapshot: Snapshot) -> None:
        self._packer.give_way()
        await self.cache.use(snapshot.id)
        await self.fetches.fetch(snapshot)
        self.cache.mark_dirty()

    async def _restore_copy(self, copy: Snapshot, folder: Path) -> Marks:
        self._packer.give_way()
        self._origins[copy.id] += 1
        try:
            await self.cache.use(copy.id)
            await self.fetches.fetch(copy, packs_only=True)
            return await unpack(self._directory, copy, folder)
        finally:
            self._origins -= Counter([copy.id])
            self.cache.mark_dirty()

    def note_saved(self, launch: Launch, snapshot: Snapshot) -> None:
        restored = launch.restore.id if launch.restore else None
        owner = Owner(launch.workload.namespace, launch.owner or launch.attempt)
        self._packer.add(snapshot.id, owner, launch.attempt, restored)
        self.cache.mark_dirty()

    def snapshots_held(self) -> list[str]:
        """In any form, unfinished ones too."""
        directory = self._directory
        return list({*directory.ids(), *directory.images.partial_ids(), *directory.packed.partial_ids()})

    def unused_packs(self) -> list[str]:
        return [f"file {name}" for name in self._directory.packed.unused_packs()]

    def logged_attempts(self) -> list[str]:
        return [path.stem for path in self._home.logs.glob("*.log")]

    async def tend_logs(self, limits: Mapping[str, int]) -> None:
        async with self._deleting:
            running = {attempt: launch.workload.namespace for attempt, launch in self._launches.items()}
            with suppress(OSError):
                await in_thread(lambda: self.logs.tend(running, limits))

    def discard(self, artifacts: list[Artifact]) -> None:
        async def later() -> None:
            await asyncio.sleep(DISCARD_DELAY_S)
            unwanted = {artifact.id for artifact in artifacts if artifact.sort in (SNAPSHOT, DISK)}
            for part in (self.transfers, self.copier):
                await part.forget(unwanted)
            for artifact in artifacts:
                if artifact.sort == SNAPSHOT:
                    await self._let_go(artifact.id)
            async with self._deleting:
                outcome = await asyncio.to_thread(self._remove_all, [each for each in artifacts if not each.is_disk])
            for artifact in (each for each in artifacts if each.is_disk):
                with _noting(artifact, outcome):
                    await self._remove_disks(artifact)
            self._tell(outcome)
            self.cache.mark_dirty()

        self._background.start(later())

    async def vacate(self, snapshot: str) -> None:
        """Before a save. An earlier agent may have made one of this id, and died before it could report that."""
        await self._let_go(snapshot)
        await in_thread(lambda: self._directory.remove(snapshot))

    async def _let_go(self, snapshot: str) -> None:
        for part in (self.uploads, self.fetches, self._packer):
            await part.forget(snapshot)

    def retain(self, wanted: Set[str]) -> None:
        async def in_turn() -> None:
            async with self._deleting:
                for runtime in self._runtimes.values():
                    await runtime.retain(wanted)
                in_use = (layer for launch in self._launches.values() for layer in launch.task.layers)
                await self.layers.retain({*wanted, *in_use})

        self._background.start(in_turn())
        self.cache.reconnected()  # Every new link begins with this order.

    def retain_copies(self, ordered: Set[str]) -> None:
        """Each new link begins with this, and no transfer of an earlier one can go on."""
        self.copier.retain(ordered)
        self._background.start(self.transfers.end_all())

    async def close(self) -> None:
        await self._background.close()
        self.logs.label_ended()
        for part in (self.transfers, self.copier, self.uploads, self.fetches, self._packer):
            await part.close()

    async def _remove_disks(self, artifact: Artifact) -> None:
        if artifact.sort == DISK:
            await self._disks.remove(artifact.id)
            return
        for each in await in_thread(self._disks.store.ids):
            if each < artifact.id:
                await self._disks.remove(each)

    def _remove_all(self, artifacts: list[Artifact]) -> DiscardEnded:
        outcome = DiscardEnded([], [])
        for artifact in artifacts:
            with _noting(artifact, outcome):
                self._remove(artifact)
        return outcome

    def _remove(self, artifact: Artifact) -> None:
        if artifact.sort == SNAPSHOT:
            self._directory.remove(artifact.id)
        elif artifact.sort == LOG:
            self.logs.remove(artifact.id)
        else:
            sort = OLDER[artifact.sort]
            for each in self._directory.ids() if sort == SNAPSHOT else self.logged_attempts():
                if each < artifact.id:
                    self._remove(Artifact(sort, each))


@contextmanager
def _noting(artifact: Artifact, outcome: DiscardEnded) -> Iterator[None]:
    try:
        yield
        outcome.gone.append(artifact)
    except OSError as error:
        log.warning("Cannot delete the %s %s yet: %s", artifact.sort, artifact.id, error)
        outcome.failed.append(artifact)
