"""The gVisor runtime: the contract of `base`, carried out on each attempt's sandbox."""

import asyncio
import dataclasses
import socket
from collections.abc import Sequence, Set
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.network import numbers_in_use
from berth.agent.runtimes.base import Exit, HostError, Site
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.cpu_assignment import Pinner
from berth.agent.runtimes.gvisor.checkpoint import compatibility
from berth.agent.runtimes.gvisor.checkpoint.checkpoints import Checkpoints
from berth.agent.runtimes.gvisor.egress.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.releases.runsc import Releases
from berth.agent.runtimes.gvisor.rootfs.host_files import UNUSED_AFTER_S, HostFilePool
from berth.agent.runtimes.gvisor.rootfs.images import OciImages
from berth.agent.runtimes.gvisor.sandbox.records import sandboxes_folder
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.recipes import Recipes
from berth.agent.runtimes.gvisor.start.starter import Starter
from berth.model.attempts import Address, Launch, Snapshot
from berth.model.spec.tasks import RuntimeName
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, to_the_end


class GvisorRuntime:
    def __init__(self, site: Site, cgroups: Cgroup, runsc: Path, pinner: Pinner) -> None:
        self._site = site = dataclasses.replace(site, folder=site.folder.resolve())
        self._cgroups = cgroups
        self._folder = site.folder / RuntimeName.GVISOR
        self._snapshots = SnapshotFolder(site.snapshots)
        self._images = OciImages(self._folder / "images")
        self.releases = Releases(runsc, self._folder / "runsc")
        self._host_files = HostFilePool(self._snapshots)
        self._collecting: asyncio.Task[None] | None = None
        self._recipes = Recipes(self._images, self.releases, self._snapshots, self._host_files)
        self._checkpoints = Checkpoints(self._snapshots, self._host_files)
        self._forbidden = ForbiddenHosts(self._folder / "forbidden.json")
        self._sandboxes = Sandboxes(site, cgroups, pinner, self._forbidden, self._recipes, self.releases)
        self._starter = Starter(site, self._sandboxes, self._recipes, self._snapshots, self.releases)
        self._attempts: dict[str, Sandbox] = {}
        self._launches: dict[str, Launch] = {}

    async def start(self, launch: Launch) -> Address:
        tasks.require_limits(self._cgroups, launch.task)
        snapshot = launch.restore
        with tasks.host_action("start the sandbox"):
            for private in (self._site.logs, self._folder, sandboxes_folder(self._site)):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            recipe = await (self._recipes.to_restore(launch, snapshot) if snapshot else self._recipes.to_start(launch))
            try:
                sandbox = await self._starter.start(launch, recipe, partial(self._attempts.__setitem__, launch.attempt))
                # An actor is spared the memory that this takes: whatever its exit code, it goes back to its snapshot.
                if not launch.actor or launch.task.others:
                    sandbox.post_witness(recipe.runsc)
                sandbox.mark_started()
            except BaseException:
                if unfinished := self._attempts.get(launch.attempt):
                    await to_the_end(unfinished.halt())
                raise
        self._launches[launch.attempt] = launch
        return sandbox.network.address

    async def adopt(self, launch: Launch) -> Address | None:
        if not (sandbox := self._attempts.get(launch.attempt)):
            return None
        with tasks.host_action("adopt the sandbox"):
            runsc = self.releases.matching(sandbox.record.runsc_version)
            if not sandbox.adopt(launch, runsc):
                return None
            if runsc:
                sandbox.post_witness(runsc)
                if (snapshot := sandbox.held_for) and not self._snapshots.find(snapshot):
                    await sandbox.let_go(runsc)
        self._launches[launch.attempt] = launch
        self._sandboxes.attach_guest(sandbox, launch)
        return sandbox.network.address

    async def wait(self, attempt: str) -> Exit:
        return await sandbox.wait() if (sandbox := self._attempts.get(attempt)) else Exit(None)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        if not ((sandbox := self._attempts.get(attempt)) and (launch := self._launches.get(attempt))):
            return False
        with tasks.host_action("run the probe"):
            outcome = await sandbox.execute(self._sandboxes.runsc_of(sandbox), command, tasks.secret_names(launch))
        return outcome.code == 0

    def pids(self, attempt: str) -> set[int]:
        return sandbox.cgroup.pids() if (sandbox := self._attempts.get(attempt)) else set()

    async def call_guest(self, attempt: str) -> socket.socket:
        if not (attempt in self._launches and (guest := self._sandboxes.guest_of(self._attempts[attempt]))):
            raise HostError("The actor has stopped.")
        return await guest.call()

    def forbid(self, hosts: Set[str]) -> None:
        self._forbidden.replace(hosts)

    def freeze(self, attempt: str) -> None:
        if sandbox := self._attempts.get(attempt):
            with tasks.host_action("freeze the sandbox"):
                sandbox.freeze()

    def thaw(self, attempt: str) -> None:
        if sandbox := self._attempts.get(attempt):
            with tasks.host_action("thaw the sandbox"):
                sandbox.thaw()

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        sandbox = self._attempts.get(attempt)
        if not (sandbox and sandbox.pid):
            raise HostError("Could not write the snapshot: the sandbox has exited.")
        launch, guest = self._launches[attempt], self._sandboxes.guest_of(sandbox)
        with tasks.host_action("write the snapshot"):
            async with guest.undisturbed() if guest else nullcontext():
                saved = await self._checkpoints.take(sandbox, self._sandboxes.runsc_of(sandbox), launch, snapshot)
        if sandbox.recipe:
            self._starter.note_saved(launch, sandbox.recipe, saved)
        return saved

    async def stop(self, attempt: str, grace_s: float) -> None:
        if (launch := self._launches.get(attempt)) and launch.task.passive:
            return  # It has no program to tell, and its guest ignores signals.
        if (sandbox := self._attempts.get(attempt)) and sandbox.pid and not sandbox.held_for:
            with tasks.host_action("stop the sandbox"), suppress(TimeoutError):
                sandbox.cgroup.thaw()
                async with asyncio.timeout(grace_s):
                    await sandbox.terminate(self._sandboxes.runsc_of(sandbox))

    async def destroy(self, attempt: str) -> None:
        if sandbox := self._attempts.get(attempt):
            with tasks.host_action("remove the sandbox"):
                await self._sandboxes.destroy(sandbox)
            self._attempts.pop(attempt, None)
            self._launches.pop(attempt, None)

    async def recover(self) -> set[str]:
        self._sandboxes.recover()
        for sandbox in self._sandboxes:
            if attempt := sandbox.attempt:
                self._attempts[attempt] = sandbox
            else:
                self._starter.discard(sandbox)
        await self._starter.retain(set())
        await self._images.recover()
        self._collecting = asyncio.create_task(self._collect_host_files())
        return set(self._attempts)

    async def _collect_host_files(self) -> None:
        while True:
            await asyncio.sleep(UNUSED_AFTER_S)
            recipes = filter(None, (sandbox.recipe for sandbox in self._sandboxes))
            mounted = [container.stand_ins for recipe in recipes for container in recipe.containers]
            with suppress(OSError):  # The next pass tries again.
                await in_thread(partial(self._host_files.collect, mounted, UNUSED_AFTER_S))

    async def census(self) -> dict[str, list[str]]:
        leaked, links = await self._sandboxes.leaks(), numbers_in_use(self._site.installation)
        held = {attempt: sandbox.holdings(sandbox.number in links) for attempt, sandbox in self._attempts.items()}
        return held | ({"": leaked} if leaked else {})

    async def retain(self, wanted: Set[str]) -> None:
        await self._starter.retain(wanted)
        needed = {image for each in wanted for image in compatibility.images_in(each).values()}
        for sandbox in self._sandboxes:
            needed |= {sandbox.record.image_digest, sandbox.record.runsc_version, *sandbox.record.other_images.values()}
        with tasks.host_action("remove unused images"):
            self.releases.retain(needed)
            await self._images.retain(needed)

    async def close(self) -> None:
        await self._starter.retain(set())
        if self._collecting:
            self._collecting.cancel()
        await in_thread(partial(self._host_files.collect, (), 0))
        await self._sandboxes.close()
