"""Gets a launch a running sandbox by the quickest way there is: a warm instance, a spare, or one built for it."""

import asyncio
from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import nullcontext

from msgspec.structs import replace

from berth.agent.host import HostError, NodeHome
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable
from berth.agent.runtimes.gvisor.checkpoint.open_files import check_mounted
from berth.agent.runtimes.gvisor.sandbox.containers import Pod
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.planner import Plan, Planner
from berth.agent.runtimes.gvisor.start.pools import Pools
from berth.agent.storage import logs
from berth.model.api.status import Reason
from berth.model.attempts import Launch, Snapshot
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread


class Starter:
    def __init__(self, home: NodeHome, sandboxes: Sandboxes, planner: Planner, attempts: Mapping[str, Sandbox]) -> None:
        self._home, self._sandboxes, self._planner = home, sandboxes, planner
        self._snapshots = SnapshotFolder(home.snapshots)
        self.pools = Pools(sandboxes, attempts, self._start_warm)
        self._warm, self._spares = self.pools.warm, self.pools.spares

    async def start(self, launch: Launch, own: Callable[[Sandbox], None]) -> Sandbox:
        """`own` is called when a sandbox becomes the attempt's. From then on it is the caller's to destroy."""
        for other in self._sandboxes:
            if not other.frozen:
                other.resources.give_way()
        plan = await self._planner.plan(launch)

        def take_over(sandbox: Sandbox) -> None:
            own(sandbox)
            self.pools.make_room()
            self.pools.keep_reviewed()

        with self._spares.starting():
            if sandbox := await self._warm.take(launch, plan.spec):
                take_over(sandbox)
                sandbox.claim(launch)
                sandbox.resources.throttle(True)
                sandbox.thaw()
            elif sandbox := await self._claim_spare(launch, plan.spec):
                take_over(sandbox)
                await self._bring_up(sandbox, launch, plan)
            else:
                take_over(sandbox := self._sandboxes.new(plan.spec))
                await sandbox.build(plan.spec, launch)
                await sandbox.created()
                await self._bring_up(sandbox, launch, plan)
        if launch.actor and launch.routed:
            self._warm.replenish(launch, plan.spec)
        if launch.actor and launch.restore and not launch.actor.overrides:
            self._spares.replenish(launch.actor.revision, plan.spec)
        self.pools.keep_reviewed()
        return sandbox

    def note_saved(self, launch: Launch, spec: SandboxSpec, saved: Snapshot) -> None:
        """A revision that has been saved is about to be restored, and one that has passed its trial gets actors."""
        if not launch.actor or launch.actor.overrides:
            return
        if launch.restore and self._spares.note_use(launch.actor.revision):
            return
        self._spares.replenish(launch.actor.revision, spec.at_restore)
        if not launch.routed and launch.actor.golden:
            prototype = replace(launch, actor=replace(launch.actor, restore=saved))
            self._warm.replenish(prototype, spec if launch.task.durable else spec.at_restore)
        elif not launch.routed:
            self._warm.replenish(launch, spec)
        self.pools.keep_reviewed()

    async def retain(self, revisions: Set[str]) -> None:
        await self.pools.retain(revisions)
        await self._sandboxes.discards.wait()

    async def _claim_spare(self, launch: Launch, spec: SandboxSpec) -> Sandbox | None:
        while launch.actor and (spare := self._spares.take(launch.actor.revision, spec)):
            try:
                spare.resources.throttle(False)
                await spare.created()
                spare.claim(launch)
                return spare
            except (HostError, OSError):
                self._sandboxes.discard(spare)
            except asyncio.CancelledError:
                self._sandboxes.discard(spare)
                raise
        return None

    async def _start_warm(self, sandbox: Sandbox, prototype: Launch) -> None:
        assert sandbox.spec
        await sandbox.created()
        await self._bring_up(sandbox, prototype, self._planner.compare_with_host(sandbox.spec, prototype.restore))

    async def _bring_up(self, sandbox: Sandbox, launch: Launch, plan: Plan) -> None:
        snapshot, task, spec = launch.restore, launch.task, plan.spec
        if launch.can_checkpoint and not task.durable and (pid := sandbox.kernel.pid):
            await sandbox.control.releases.keep(spec.runsc.version, pid)
        sandbox.configure(launch)
        sandbox.resources.move_to_cpus()
        if snapshot and not task.durable:
            background = spec.may_restore_in_background and not task.outbound.allow
            await self._restore(sandbox, snapshot, background=background)
            for key, changes in plan.host_changes.items():
                if changes.stale_folders:
                    await _refresh_listings(sandbox, key, changes.stale_folders)
            return
        if snapshot:
            await self._planner.check_contents(snapshot)
            await durable.unpack(sandbox, self._snapshots.folder(snapshot.id))
        elif task.durable:
            await durable.seed(sandbox, spec)
        async with sandbox.guest.as_first_process(spec.image) if sandbox.guest and task.passive else nullcontext():
            await sandbox.boot()

    async def _restore(self, sandbox: Sandbox, snapshot: Snapshot, *, background: bool) -> None:
        # The checksum is computed while runsc works. Until both are done, nobody learns the address.
        sandbox.begin_restore(self._snapshots.folder(snapshot.id), background=background)
        await self._planner.check_contents(snapshot)
        outcome = await sandbox.restored()
        if outcome.code == 0:
            return
        if isinstance(sandbox.containers, Pod) and not outcome.output:
            # runsc's output went to the log, in which no task has written yet.
            outcome = replace(outcome, output=logs.last_output(self._home.log(sandbox.attempt or "")))
        await in_thread(lambda: check_mounted(snapshot, self._snapshots.folder(snapshot.id)))
        if compatibility.blames_cpu(snapshot, outcome.output):
            raise tasks.unfit(snapshot, f"it was taken on a different CPU, and runsc says: {outcome.summary}")
        message = f"Snapshot {snapshot.id} cannot be restored. runsc exited with {outcome.code}: {outcome.summary}"
        raise HostError(message, Reason.RESTORE_FAILED)


async def _refresh_listings(sandbox: Sandbox, key: str, folders: Sequence[str]) -> None:
    """gVisor caches the listing of an open folder, even through a restore, until the sandbox itself changes it."""
    as_root = ("exec", "--user=0:0", "--cap=CAP_DAC_OVERRIDE", "--env=PATH=/usr/bin:/bin", "--cwd=/")
    touch = ("/bin/sh", "-c", 'mkdir "$@"; rmdir "$@"', "sh", *(f"{folder}/.{sandbox.name}" for folder in folders))
    await sandbox.control.run(*as_root, sandbox.containers.ids[key], *touch)
