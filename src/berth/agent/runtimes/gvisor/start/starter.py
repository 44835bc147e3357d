"""Gets a launch a running sandbox by the quickest way there is: a warm instance, a spare, or one built for it."""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping, Sequence, Set
from contextlib import asynccontextmanager, nullcontext
from pathlib import Path

from msgspec.structs import replace

from berth.agent.host import HostError, NodeHome
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.checkpoint import compatibility
from berth.agent.runtimes.gvisor.checkpoint.open_files import check_mounted
from berth.agent.runtimes.gvisor.sandbox.containers import Pod
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.sandbox.volumes import Volumes
from berth.agent.runtimes.gvisor.start.planner import Plan, Planner
from berth.agent.runtimes.gvisor.start.pools import Pools
from berth.agent.runtimes.gvisor.start.salvage import Salvage
from berth.agent.storage import logs
from berth.agent.volumes.disk import Disk
from berth.agent.volumes.disks import Disks
from berth.model.api.status import Reason
from berth.model.attempts import Launch, Snapshot
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread


class Starter:
    def __init__(
        self, home: NodeHome, sandboxes: Sandboxes, planner: Planner, disks: Disks, attempts: Mapping[str, Sandbox]
    ) -> None:
        self._home, self._sandboxes, self._planner, self._disks = home, sandboxes, planner, disks
        self._snapshots = SnapshotFolder(home.snapshots)
        self._salvage = Salvage(sandboxes, disks)
        self.pools = Pools(sandboxes, attempts, self._start_warm)
        self._warm, self._spares = self.pools.warm, self.pools.spares

    async def start(self, launch: Launch, own: Callable[[Sandbox], None]) -> Sandbox:
        """`own` is called when a sandbox becomes the attempt's. The caller sets its outbound rule, and destroys it."""
        for other in self._sandboxes:
            if not other.frozen:
                other.resources.give_way()
        is_typical = _suits_blanks(launch) and len(self._disks.lacking(launch)) == len(launch.volumes)
        plan = await self._planner.plan(launch)

        def take_over(sandbox: Sandbox) -> None:
            own(sandbox)
            self.pools.make_room()
            self.pools.keep_reviewed()

        with self._spares.starting(launch.workload.namespace):
            if is_typical and (sandbox := await self._warm.take(launch, plan.spec)):
                take_over(sandbox)
                await self._resume(sandbox, launch)
            else:
                async with self._salvaged(launch, plan.spec) if launch.salvages else nullcontext() as salvaged:
                    sandbox = await self._created(launch, plan.spec, take_over)
                    await self._bring_up(sandbox, launch, plan, salvaged)
        if launch.actor and launch.routed and is_typical:
            self._warm.replenish(launch, plan.spec)
        if launch.actor and launch.restore and not launch.actor.overrides:
            self._spares.replenish(launch.actor.revision, plan.spec, launch.task.outbound)
        self.pools.keep_reviewed()
        return sandbox

    def note_saved(self, launch: Launch, spec: SandboxSpec, saved: Snapshot) -> None:
        """A revision that has been saved is about to be restored, and one that has passed its trial gets actors."""
        if not launch.actor or launch.actor.overrides:
            return
        if launch.restore and self._spares.note_use(launch.actor.revision):
            return
        self._spares.replenish(launch.actor.revision, spec.at_restore, launch.task.outbound)
        prototype = launch
        if not launch.routed and launch.actor.golden:
            prototype = replace(launch, actor=replace(launch.actor, restore=saved))
        if not launch.routed and _suits_blanks(prototype):
            self._warm.replenish(prototype, spec.at_restore if prototype.restores_memory else spec)
        self.pools.keep_reviewed()

    async def retain(self, revisions: Set[str]) -> None:
        await self.pools.retain(revisions)
        await self._sandboxes.discards.wait()

    async def _resume(self, instance: Sandbox, launch: Launch) -> None:
        if await self._disks.provide(launch, instance.blanks) != instance.blanks:
            raise HostError("Could not start the sandbox: one of its volumes was made meanwhile.")
        await instance.egress.apply_filter()
        instance.claim(launch)
        instance.resources.throttle(True)
        instance.thaw()
        await instance.egress.enforce()

    async def _created(self, launch: Launch, spec: SandboxSpec, take_over: Callable[[Sandbox], None]) -> Sandbox:
        volumes = await self._volumes(launch, spec, await self._disks.provide(launch))
        if sandbox := await self._claim_spare(launch, spec, volumes):
            take_over(sandbox)
        else:
            take_over(sandbox := self._sandboxes.new(spec))
            await sandbox.build(spec, launch)
            await sandbox.created(volumes)
        return sandbox

    @asynccontextmanager
    async def _salvaged(self, launch: Launch, spec: SandboxSpec) -> AsyncIterator[Path]:
        """What to restore in place of its snapshot."""
        assert launch.restore
        await self._planner.check_contents(launch.restore)
        async with self._salvage.sandbox(launch, spec, self._snapshots.folder(launch.restore.id)) as (sandbox, killed):
            sandbox.begin_restore(killed, background=False)
            await self._await_restore(sandbox, launch.restore)
            yield await self._salvage.finish(sandbox, spec)

    async def _claim_spare(self, launch: Launch, spec: SandboxSpec, volumes: Volumes) -> Sandbox | None:
        while launch.actor and (spare := self._spares.take(launch.actor.revision, spec)):
            try:
                spare.resources.throttle(False)
                await spare.created(volumes)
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
        sandbox.egress.want(prototype.task.outbound)
        for each in prototype.volumes:
            sandbox.blanks[each.name] = await self._disks.store.make_blank(each)
        await sandbox.created(await self._volumes(prototype, sandbox.spec, sandbox.blanks))
        await self._bring_up(sandbox, prototype, self._planner.compare_with_host(sandbox.spec, prototype.restore))

    async def _volumes(self, launch: Launch, spec: SandboxSpec, disks: Mapping[str, Disk]) -> Volumes:
        if launch.task.durable and all(each.path != launch.task.durable for each in launch.task.volumes):
            raise HostError("The server has named no volume for the durable folder.")
        return Volumes(launch, spec, disks, await self._planner.archive_of(launch))

    async def _bring_up(self, sandbox: Sandbox, launch: Launch, plan: Plan, salvaged: Path | None = None) -> None:
        snapshot, task, spec = launch.restore, launch.task, plan.spec
        if launch.can_checkpoint and not task.durable and (pid := sandbox.kernel.pid):
            await sandbox.control.releases.keep(spec.runsc.version, pid)
        sandbox.configure(launch)
        sandbox.resources.move_to_cpus()
        if snapshot and not task.durable:
            if salvaged:
                sandbox.begin_restore(salvaged, background=False)
            else:
                background = spec.may_restore_in_background
                check_first = background and bool(launch.volumes or task.outbound.allow or launch.caller)
                await self._begin_restore(sandbox, snapshot, background=background, check_first=check_first)
            await self._await_restore(sandbox, snapshot)
            for key, changes in plan.host_changes.items():
                if changes.stale_folders:
                    await _refresh_listings(sandbox, key, changes.stale_folders)
            return
        async with sandbox.guest.as_first_process(spec.image) if sandbox.guest and task.passive else nullcontext():
            await sandbox.boot()
        if sandbox.guest and task.startup:
            await sandbox.guest.run_startup(task.startup, may_quote=not launch.secrets.texts)
        if sandbox.guest and task.kernels and not launch.routed:  # Its golden snapshot is to have them ready.
            await sandbox.guest.warm_up(launch.start_timeout_s / 2)

    async def _begin_restore(
        self, sandbox: Sandbox, snapshot: Snapshot, *, background: bool, check_first: bool
    ) -> None:
        if check_first:
            await self._planner.check_contents(snapshot)
        sandbox.begin_restore(self._snapshots.folder(snapshot.id), background=background)
        if not check_first:  # It is then computed while runsc works. Until both are done, nobody learns the address.
            await self._planner.check_contents(snapshot)

    async def _await_restore(self, sandbox: Sandbox, snapshot: Snapshot) -> None:
        outcome = await sandbox.restored()
        if outcome.code == 0:
            return
        if sandbox.cgroup.ran_out_of_memory() and not sandbox.cgroup.reached_memory_limit():
            raise HostError("Its snapshot holds more memory than it reserves, and its node has too little to spare.")
        if isinstance(sandbox.containers, Pod) and not outcome.output:
            # runsc's output went to the log, in which no task has written yet.
            outcome = replace(outcome, output=logs.last_output(self._home.log(sandbox.attempt or "")))
        await in_thread(lambda: check_mounted(snapshot, self._snapshots.folder(snapshot.id)))
        if compatibility.blames_cpu(snapshot, outcome.output):
            raise tasks.unfit(snapshot, f"it was taken on a different CPU, and runsc says: {outcome.summary}")
        message = f"Snapshot {snapshot.id} cannot be restored. runsc exited with {outcome.code}: {outcome.summary}"
        raise HostError(message, Reason.RESTORE_FAILED)


def _suits_blanks(launch: Launch) -> bool:
    """Whether its volumes are all its own and start empty, like any other new actor's."""
    entries = (*launch.task.volumes, *(entry for each in launch.task.others for entry in each.volumes))
    return not (any(entry.volume for entry in entries) or any(each.origin for each in launch.volumes))


async def _refresh_listings(sandbox: Sandbox, key: str, folders: Sequence[str]) -> None:
    """gVisor caches the listing of an open folder, even through a restore, until the sandbox itself changes it."""
    touch = ("/bin/sh", "-c", 'mkdir "$@"; rmdir "$@"', "sh", *(f"{folder}/.{sandbox.name}" for folder in folders))
    capabilities = {kind: ["CAP_DAC_OVERRIDE"] for kind in ("bounding", "effective", "permitted")}
    process = {"args": touch, "env": ["PATH=/usr/bin:/bin"], "cwd": "/", "capabilities": capabilities}
    await sandbox.control.execute_to_its_end(sandbox.containers.ids[key], process | {"user": {"uid": 0, "gid": 0}})
