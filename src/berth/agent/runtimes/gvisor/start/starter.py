"""Gets a launch a running sandbox by the quickest way there is: a warm instance, a spare, or one built for it."""

import asyncio
import dataclasses
from collections.abc import Callable, Set

from msgspec.structs import replace

from berth.agent.fingerprint.capacity import host_capacity
from berth.agent.runtimes.base import HostError, Site
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable
from berth.agent.runtimes.gvisor.checkpoint.open_files import check_mounted
from berth.agent.runtimes.gvisor.releases.runsc import Releases
from berth.agent.runtimes.gvisor.rootfs.bundle import Recipe
from berth.agent.runtimes.gvisor.rootfs.host_files import dependencies_of
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.recipes import Recipes
from berth.agent.runtimes.gvisor.start.spares import Spares
from berth.agent.runtimes.gvisor.start.warm_pool import WarmPool
from berth.agent.storage import logs
from berth.model.api.status import Reason
from berth.model.attempts import Launch, Snapshot
from berth.model.quantities import MEMORY
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread


class Starter:
    def __init__(
        self, site: Site, sandboxes: Sandboxes, recipes: Recipes, snapshots: SnapshotFolder, releases: Releases
    ) -> None:
        self._site, self._sandboxes, self._recipes, self._snapshots = site, sandboxes, recipes, snapshots
        self._releases = releases
        self._spares = Spares(self._build_spare, self._destroy_spare)
        self._warm = WarmPool(host_capacity()[MEMORY], self._build_spare, self._start_warm, self._spares.discard)

    async def start(self, launch: Launch, recipe: Recipe, own: Callable[[Sandbox], None]) -> Sandbox:
        """`own` is called when a sandbox becomes the attempt's. From then on it is the caller's to destroy."""
        with self._spares.starting():
            if sandbox := await self._warm.take(launch, recipe):
                own(sandbox)
                sandbox.claim(launch)
                sandbox.throttle(True)
                sandbox.thaw()
            elif sandbox := await self._claim_spare(launch, recipe):
                own(sandbox)
                await self._bring_up(sandbox, launch, recipe)
            else:
                own(sandbox := self._sandboxes.new(recipe))
                await sandbox.build(recipe, launch)
                await sandbox.created()
                await self._bring_up(sandbox, launch, recipe)
        if launch.actor and launch.routed:
            self._warm.stock(launch, recipe)
        if launch.actor and launch.restore:
            self._spares.stock(launch.actor.revision, recipe)
        return sandbox

    def note_saved(self, launch: Launch, recipe: Recipe, saved: Snapshot) -> None:
        """A revision that has been saved is about to be restored, and one that has passed its trial gets actors."""
        if not launch.actor or launch.restore:
            return
        self._spares.stock(launch.actor.revision, recipe.at_restore)
        if not launch.routed and launch.actor.golden:
            model = replace(launch, actor=replace(launch.actor, restore=saved))
            self._warm.stock(model, recipe if launch.task.durable else recipe.at_restore)
        elif not launch.routed:
            self._warm.stock(launch, recipe)

    def discard(self, sandbox: Sandbox) -> None:
        """Destroy a sandbox that has no attempt. `retain` waits for that."""
        self._spares.discard(sandbox)

    async def retain(self, revisions: Set[str]) -> None:
        await self._warm.retain(revisions)
        await self._spares.retain(revisions)

    async def _claim_spare(self, launch: Launch, recipe: Recipe) -> Sandbox | None:
        while launch.actor and (spare := self._spares.take(launch.actor.revision, recipe)):
            try:
                spare.throttle(False)
                await spare.created()
                spare.claim(launch)
            except (HostError, OSError):
                self._spares.discard(spare)
            except asyncio.CancelledError:
                self._spares.discard(spare)
                raise
            else:
                return spare
        return None

    async def _build_spare(self, recipe: Recipe) -> Sandbox:
        spare = self._sandboxes.new(recipe)
        try:
            await spare.build(recipe, None)
        except BaseException:
            self._spares.discard(spare)
            raise
        return spare

    async def _destroy_spare(self, spare: Sandbox) -> None:
        try:
            await self._sandboxes.destroy(spare)
        finally:
            self._sandboxes.forget(spare)

    async def _start_warm(self, sandbox: Sandbox, model: Launch) -> None:
        assert sandbox.recipe
        await sandbox.created()
        await self._bring_up(sandbox, model, sandbox.recipe)

    async def _bring_up(self, sandbox: Sandbox, launch: Launch, recipe: Recipe) -> None:
        snapshot, task = launch.restore, launch.task
        if launch.can_checkpoint and sandbox.pid and not task.durable:
            await self._releases.keep(recipe.runsc.version, sandbox.pid)
        sandbox.take_rules(launch, recipe.runsc)
        sandbox.take_cpus()
        guest = self._sandboxes.attach_guest(sandbox, launch)
        if snapshot and not task.durable:
            background = recipe.runsc.restores_in_background and _changes_nothing_outside(launch)
            await self._restore(sandbox, snapshot, background=background)
            for key, held in dependencies_of(self._snapshots.folder(snapshot.id)).items():
                if changed := held.changed_folders():
                    await sandbox.forget_listings(recipe.runsc, key, changed)
            return None
        if snapshot:
            await self._recipes.check_contents(snapshot)
            await durable.unpack(sandbox, self._snapshots.folder(snapshot.id))
        elif task.durable:
            await durable.seed(sandbox, recipe)
        if not (guest and task.passive):
            return await self._boot(sandbox)
        async with guest.as_first_process(recipe.image):
            return await self._boot(sandbox)

    async def _boot(self, sandbox: Sandbox) -> None:
        outcome = await sandbox.start()
        if outcome.code != 0:
            sandbox.explain_failure()
            raise HostError(f"The task could not be started. runsc says: {outcome.words}", Reason.START_FAILED)

    async def _restore(self, sandbox: Sandbox, snapshot: Snapshot, *, background: bool) -> None:
        # The checksum is computed while runsc works. Until both are done, nobody learns the address.
        sandbox.begin_restore(self._snapshots.folder(snapshot.id), background=background)
        await self._recipes.check_contents(snapshot)
        outcome = await sandbox.restored()
        if outcome.code == 0:
            return
        if sandbox.crew and not outcome.output:  # runsc's words went to the log, in which no task has written yet.
            outcome = dataclasses.replace(outcome, output=logs.last_output(self._site.log(sandbox.attempt or "")))
        await in_thread(lambda: check_mounted(snapshot, self._snapshots.folder(snapshot.id)))
        if compatibility.blames_cpu(snapshot, outcome.output):
            raise tasks.unfit(snapshot, f"it was taken on a different CPU, and runsc says: {outcome.words}")
        message = f"Snapshot {snapshot.id} cannot be restored. runsc exited with {outcome.code}: {outcome.words}"
        raise HostError(message, Reason.RESTORE_FAILED)


def _changes_nothing_outside(launch: Launch) -> bool:
    """Restored in the background, a program runs before its checksum is known, and so perhaps on damaged memory."""
    task = launch.task
    return not (task.outbound.allow or launch.doors) and all(mount.read_only for mount in task.lasting_mounts)
