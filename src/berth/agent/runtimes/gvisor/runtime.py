"""The gVisor runtime: finds a sandbox for each attempt, starts or restores the task in it, and saves it."""

import asyncio
import dataclasses
import socket
from collections.abc import Sequence, Set
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from berth.agent import logs
from berth.agent.capacity import host_capacity
from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import names_in, read_record
from berth.agent.linux.groups import soon
from berth.agent.linux.network import Network, numbers_in_use
from berth.agent.probes import await_ready
from berth.agent.runtimes import tasks
from berth.agent.runtimes.base import Exit, HostError, Site
from berth.agent.runtimes.gvisor import durable, fitness
from berth.agent.runtimes.gvisor.bundle import Recipe
from berth.agent.runtimes.gvisor.checkpoints import Checkpoints
from berth.agent.runtimes.gvisor.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.guest import SandboxGuest
from berth.agent.runtimes.gvisor.host_files import UNUSED_AFTER_S, HostFilePool
from berth.agent.runtimes.gvisor.images import OciImages
from berth.agent.runtimes.gvisor.open_files import check_mounted
from berth.agent.runtimes.gvisor.recipes import Recipes
from berth.agent.runtimes.gvisor.records import Record, name_prefix, sandboxes_folder
from berth.agent.runtimes.gvisor.runsc import Releases, Runsc
from berth.agent.runtimes.gvisor.sandbox import Sandbox
from berth.agent.runtimes.gvisor.spares import Spares
from berth.agent.runtimes.gvisor.warm import WarmPool
from berth.agent.runtimes.pinner import Pinner
from berth.finishing import in_thread, to_the_end
from berth.model.attempts import ActorLaunch, Address, Launch, Snapshot
from berth.model.quantities import MEMORY
from berth.model.status import Reason
from berth.model.tasks import RuntimeName
from berth.snapshots.local import SnapshotFolder
from berth.timeouts import stretched

_LINK_REMOVAL_TIMEOUT_S = stretched(5)


class GvisorRuntime:
    def __init__(self, site: Site, cgroups: Cgroup, runsc: Path, pinner: Pinner) -> None:
        self._site = site = dataclasses.replace(site, folder=site.folder.resolve())
        self._cgroups = cgroups
        self._pinner = pinner
        self._folder = site.folder / RuntimeName.GVISOR
        self._snapshots = SnapshotFolder(site.snapshots)
        self._images = OciImages(self._folder / "images")
        self.releases = Releases(runsc, self._folder / "runsc")
        self._host_files = HostFilePool(self._snapshots)
        self._collecting: asyncio.Task[None] | None = None
        self._recipes = Recipes(self._images, self.releases, self._snapshots, self._host_files)
        self._checkpoints = Checkpoints(self._snapshots, self._host_files)
        self._forbidden = ForbiddenHosts(self._folder / "forbidden.json")
        self._spares = Spares(self._build_spare, self._destroy_spare)
        self._warm = WarmPool(
            host_capacity()[MEMORY], self._build_spare, self._start_warm, self._await_warm, self._spares.discard
        )
        self._sandboxes: dict[str, Sandbox] = {}
        """By number: all that this runtime answers for, spares, warm instances and the half built included."""
        self._attempts: dict[str, Sandbox] = {}
        self._launches: dict[str, Launch] = {}
        self._guests: dict[str, SandboxGuest] = {}
        """By number."""

    async def start(self, launch: Launch) -> Address:
        tasks.require_limits(self._cgroups, launch.task)
        snapshot = launch.restore
        with tasks.host_action("start the sandbox"):
            for private in (self._site.logs, self._folder, sandboxes_folder(self._site)):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            recipe = await (self._recipes.to_restore(launch, snapshot) if snapshot else self._recipes.to_start(launch))
            try:
                with self._spares.starting():
                    sandbox = await self._warm_for(launch, recipe) or await self._started_for(launch, recipe)
                if launch.can_checkpoint and sandbox.pid and not launch.task.durable:
                    await self.releases.keep(recipe.runsc.version, sandbox.pid)
                # An actor is spared the memory that this takes: whatever its exit code, it goes back to its snapshot.
                if not launch.actor or launch.task.others:
                    sandbox.post_witness(recipe.runsc)
                sandbox.mark_started()
            except BaseException:
                if unfinished := self._attempts.get(launch.attempt):
                    await to_the_end(unfinished.halt())
                raise
        self._launches[launch.attempt] = launch
        if launch.actor and launch.routed:
            self._warm.stock(launch, recipe)
        if launch.actor and snapshot:
            self._spares.stock(launch.actor.revision, recipe)
        return sandbox.network.address

    async def _warm_for(self, launch: Launch, recipe: Recipe) -> Sandbox | None:
        if sandbox := await self._warm.take(launch, recipe):
            self._attempts[launch.attempt] = sandbox
            sandbox.claim(launch)
            sandbox.throttle(True)
            sandbox.thaw()
        return sandbox

    async def _started_for(self, launch: Launch, recipe: Recipe) -> Sandbox:
        sandbox = await self._spare_for(launch, recipe) or await self._new_for(launch, recipe)
        await self._bring_up(sandbox, launch, recipe)
        return sandbox

    async def _spare_for(self, launch: Launch, recipe: Recipe) -> Sandbox | None:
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
                self._attempts[launch.attempt] = spare
                return spare
        return None

    async def _new_for(self, launch: Launch, recipe: Recipe) -> Sandbox:
        sandbox = self._register(recipe)
        self._attempts[launch.attempt] = sandbox
        await sandbox.build(recipe, launch)
        await sandbox.created()
        return sandbox

    async def _build_spare(self, recipe: Recipe) -> Sandbox:
        spare = self._register(recipe)
        try:
            await spare.build(recipe, None)
        except BaseException:
            self._spares.discard(spare)
            raise
        return spare

    async def _start_warm(self, sandbox: Sandbox, model: Launch) -> None:
        assert sandbox.recipe
        await sandbox.created()
        await self._bring_up(sandbox, model, sandbox.recipe)

    async def _await_warm(self, sandbox: Sandbox, model: Launch) -> None:
        """It has no attempt, so its probe goes by its number."""
        launch = self._launches[sandbox.number] = replace(model, attempt=sandbox.number)
        ready = asyncio.create_task(await_ready(self, launch, sandbox.network.address))
        death = asyncio.create_task(sandbox.death())
        try:
            await asyncio.wait([ready, death], return_when=asyncio.FIRST_COMPLETED)
        finally:
            ready.cancel()
            death.cancel()
            await to_the_end(asyncio.wait([ready, death]))
            del self._launches[sandbox.number]
        if not sandbox.pid:
            raise HostError("It exited.")

    def _register(self, recipe: Recipe) -> Sandbox:
        while (number := Network.at_random(self._site.installation).number) in self._sandboxes:
            pass
        record = Record(
            cgroup=self._cgroups.child(name_prefix(self._site) + number),
            runsc_version=recipe.runsc.version,
            image_digest=recipe.image.digest,
            other_images={each.key: each.image.digest for each in recipe.others if each.image.digest},
            pinned=bool(recipe.task.cpu_pools),
        )
        sandbox = self._sandboxes[number] = Sandbox(self._site, number, record, self._pinner, self._forbidden)
        return sandbox

    async def _bring_up(self, sandbox: Sandbox, launch: Launch, recipe: Recipe) -> None:
        snapshot, task = launch.restore, launch.task
        sandbox.take_rules(launch, recipe.runsc)
        sandbox.take_cpus()
        if launch.actor:
            self._note_guest(sandbox, launch)
        if snapshot and not task.durable:
            background = recipe.runsc.restores_in_background and _changes_nothing_outside(launch)
            return await self._restore(sandbox, snapshot, background=background)
        if snapshot:
            await self._recipes.check_contents(snapshot)
            await durable.unpack(sandbox, self._snapshots.folder(snapshot.id))
        elif task.durable:
            await durable.seed(sandbox, recipe)
        if not task.passive:
            return await self._boot(sandbox)
        async with self._guests[sandbox.number].as_first_process(recipe.image):
            return await self._boot(sandbox)

    def _note_guest(self, sandbox: Sandbox, launch: Launch) -> None:
        image = partial(self._recipes.image, launch, sandbox.record.image_digest)
        runsc = partial(self._runsc, sandbox)
        self._guests[sandbox.number] = SandboxGuest(sandbox, image, runsc, passive=launch.task.passive)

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
        if fitness.blames_cpu(snapshot, outcome.output):
            raise tasks.unfit(snapshot, f"it was taken on a different CPU, and runsc says: {outcome.words}")
        message = f"Snapshot {snapshot.id} cannot be restored. runsc exited with {outcome.code}: {outcome.words}"
        raise HostError(message, Reason.RESTORE_FAILED)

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
        if launch.actor:
            self._note_guest(sandbox, launch)
        return sandbox.network.address

    async def wait(self, attempt: str) -> Exit:
        return await sandbox.wait() if (sandbox := self._attempts.get(attempt)) else Exit(None)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        sandbox = self._attempts.get(attempt) or self._sandboxes.get(attempt)
        if not (sandbox and (launch := self._launches.get(attempt))):
            return False
        with tasks.host_action("run the probe"):
            return (await sandbox.execute(self._runsc(sandbox), command, tasks.secret_names(launch))).code == 0

    def pids(self, attempt: str) -> set[int]:
        return sandbox.cgroup.pids() if (sandbox := self._attempts.get(attempt)) else set()

    async def call_guest(self, attempt: str) -> socket.socket:
        if not (attempt in self._launches and (guest := self._guests.get(self._attempts[attempt].number))):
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
        launch, guest = self._launches[attempt], self._guests.get(sandbox.number)
        with tasks.host_action("write the snapshot"):
            async with guest.undisturbed() if guest else nullcontext():
                saved = await self._checkpoints.take(sandbox, self._runsc(sandbox), launch, snapshot)
        if launch.actor and not launch.restore and sandbox.recipe:
            self._prepare_for_actors(launch, launch.actor, sandbox.recipe, saved)
        return saved

    def _prepare_for_actors(self, launch: Launch, actor: ActorLaunch, recipe: Recipe, saved: Snapshot) -> None:
        """A revision that has been saved is about to be restored, and one that has passed its trial gets actors."""
        self._spares.stock(actor.revision, recipe.at_restore)
        if not launch.routed and actor.golden:
            model = replace(launch, actor=replace(actor, restore=saved))
            self._warm.stock(model, recipe if launch.task.durable else recipe.at_restore)
        elif not launch.routed:
            self._warm.stock(launch, recipe)

    async def stop(self, attempt: str, grace_s: float) -> None:
        if (launch := self._launches.get(attempt)) and launch.task.passive:
            return  # It has no program to tell, and its guest ignores signals.
        if (sandbox := self._attempts.get(attempt)) and sandbox.pid and not sandbox.held_for:
            with tasks.host_action("stop the sandbox"), suppress(TimeoutError):
                sandbox.cgroup.thaw()
                async with asyncio.timeout(grace_s):
                    await sandbox.terminate(self._runsc(sandbox))

    async def destroy(self, attempt: str) -> None:
        if sandbox := self._attempts.get(attempt):
            with tasks.host_action("remove the sandbox"):
                await self._remove(sandbox)
            self._guests.pop(sandbox.number, None)
            self._sandboxes.pop(sandbox.number, None)
            self._attempts.pop(attempt, None)
            self._launches.pop(attempt, None)

    async def _destroy_spare(self, spare: Sandbox) -> None:
        try:
            await self._remove(spare)
        finally:
            self._guests.pop(spare.number, None)
            del self._sandboxes[spare.number]  # If anything is left, the census will now tell of it.

    async def _remove(self, sandbox: Sandbox) -> None:
        if guest := self._guests.get(sandbox.number):
            await guest.close()
        await durable.remove(sandbox)
        await sandbox.destroy()

    async def recover(self) -> set[str]:
        folder = sandboxes_folder(self._site)
        for number in names_in(folder) | self._cgroups.children(name_prefix(self._site)):
            record = read_record(folder / number / "record.json", Record)
            record = record or Record(cgroup=self._cgroups.child(name_prefix(self._site) + number))
            sandbox = self._sandboxes[number] = Sandbox(self._site, number, record, self._pinner, self._forbidden)
            if attempt := sandbox.attempt:
                self._attempts[attempt] = sandbox
            else:
                self._spares.discard(sandbox)
        await self._spares.retain(set())
        await self._images.recover()
        self._collecting = asyncio.create_task(self._collect_host_files())
        return set(self._attempts)

    async def _collect_host_files(self) -> None:
        while True:
            await asyncio.sleep(UNUSED_AFTER_S)
            recipes = filter(None, (sandbox.recipe for sandbox in self._sandboxes.values()))
            mounted = [container.stand_ins for recipe in recipes for container in recipe.containers]
            with suppress(OSError):  # The next pass tries again.
                await in_thread(partial(self._host_files.collect, mounted, UNUSED_AFTER_S))

    async def census(self) -> dict[str, list[str]]:
        lingering = await self._lingering_links()
        links, prefix = numbers_in_use(self._site.installation), name_prefix(self._site)
        held = {attempt: sandbox.holdings(sandbox.number in links) for attempt, sandbox in self._attempts.items()}
        folder, known = sandboxes_folder(self._site), self._sandboxes.keys()
        leaked = [f"folder {folder / number}" for number in names_in(folder) - known]
        leaked += [f"cgroup {prefix}{number}" for number in self._cgroups.children(prefix) - known]
        leaked += [f"link {Network(self._site.installation, number).link}" for number in lingering]
        return held | ({"": sorted(leaked)} if leaked else {})

    async def retain(self, wanted: Set[str]) -> None:
        await self._warm.retain(wanted)
        await self._spares.retain(wanted)
        needed = {image for each in wanted for image in fitness.images_in(each).values()}
        for sandbox in self._sandboxes.values():
            needed |= {sandbox.record.image_digest, sandbox.record.runsc_version, *sandbox.record.other_images.values()}
        with tasks.host_action("remove unused images"):
            self.releases.retain(needed)
            await self._images.retain(needed)

    async def close(self) -> None:
        await self._warm.retain(set())
        await self._spares.retain(set())
        if self._collecting:
            self._collecting.cancel()
        await in_thread(partial(self._host_files.collect, (), 0))
        await self._lingering_links()
        for guest in self._guests.values():
            await guest.close()
        for sandbox in self._attempts.values():
            sandbox.close()

    async def _lingering_links(self) -> set[str]:
        """The links that outlast their sandboxes by more than the moment that the kernel needs."""
        ownerless = numbers_in_use(self._site.installation) - self._sandboxes.keys()

        def left() -> set[str]:
            return ownerless & numbers_in_use(self._site.installation)

        await soon(lambda: not left(), _LINK_REMOVAL_TIMEOUT_S)
        return left()

    def _runsc(self, sandbox: Sandbox) -> Runsc:
        if runsc := self.releases.matching(sandbox.record.runsc_version):
            return runsc
        raise HostError(f"The sandbox needs runsc {sandbox.record.runsc_version}, which is no longer installed.")


def _changes_nothing_outside(launch: Launch) -> bool:
    """Restored in the background, a program runs before its checksum is known, and so perhaps on damaged memory."""
    task = launch.task
    mounts = (*task.mounts, *(mount for each in task.companions for mount in each.mounts))
    return not (task.outbound.allow or launch.doors) and all(mount.read_only for mount in mounts)
