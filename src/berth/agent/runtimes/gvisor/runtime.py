"""The gVisor runtime: the contract of `base`, carried out on each attempt's sandbox."""

import asyncio
import os
import socket
from collections.abc import Sequence, Set
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path, PurePosixPath

from msgspec.structs import replace

from berth.agent.host import HostError, NodeHome, host_action
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Cgroup
from berth.agent.names.callees import Entrance
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.runtimes.base import Exit, Runtime, Written
from berth.agent.runtimes.common import guests, tasks
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.common.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.bundle.spec import DEFAULT_PORT, SandboxSpec
from berth.agent.runtimes.gvisor.checkpoint import compatibility, deleted_files, save
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.images.host_files import UNUSED_AFTER_S, HostFilePool
from berth.agent.runtimes.gvisor.images.store import OciImages
from berth.agent.runtimes.gvisor.network import outbound
from berth.agent.runtimes.gvisor.network.namespace import numbers_in_use
from berth.agent.runtimes.gvisor.network.redirect import LoopbackRedirect
from berth.agent.runtimes.gvisor.releases import risks
from berth.agent.runtimes.gvisor.releases.runsc import Releases
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox, Shared
from berth.agent.runtimes.gvisor.sandbox.sandboxes import Sandboxes
from berth.agent.runtimes.gvisor.start.planner import Planner
from berth.agent.runtimes.gvisor.start.starter import Starter
from berth.agent.storage.layers import layers_folder
from berth.agent.volumes.disks import Disks
from berth.model.attempts import Address, Launch, Snapshot
from berth.model.link.calls import ImageDescription, TaskUsage
from berth.model.releases import RuntimeReleases
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Outbound
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread, uninterrupted


class GvisorRuntime(Runtime):
    noun = "sandbox"

    def __init__(
        self, home: NodeHome, cgroups: CgroupTree, runsc: Path, assigner: CpuAssigner, disks: Disks, names: ClusterNames
    ) -> None:
        self._home = home = replace(home, folder=home.folder.resolve())
        self._cgroups = cgroups
        self.redirect = LoopbackRedirect(home.installation)
        self._folder = home.folder / RuntimeName.GVISOR
        self._snapshots = SnapshotFolder(home.snapshots)
        self._images = OciImages(self._folder / "images")
        self._releases = Releases(runsc, self._folder / "runsc")
        self._host_files = HostFilePool(self._snapshots)
        self._collecting: asyncio.Task[None] | None = None
        self._saver = save.Saver(self._snapshots, self._host_files)
        self._forbidden = ForbiddenHosts(self._folder / "forbidden.json")
        self._planner = planner = Planner(
            self._images, layers_folder(home), self._releases, self._snapshots, self._host_files
        )
        shared = Shared(home, cgroups, assigner, self._forbidden, self._releases, disks, names, planner.image)
        self._sandboxes = Sandboxes(shared)
        self._attempts: dict[str, Sandbox] = {}
        self._starter = Starter(home, self._sandboxes, planner, disks, self._attempts)
        self.pools = self._starter.pools
        self._launches: dict[str, Launch] = {}
        self._outbound: dict[str, Outbound] = {}
        """The rules that have changed since their launches, perhaps before there is a sandbox to give them to."""

    async def start(self, launch: Launch) -> Address:
        tasks.require_limits(self._cgroups, launch.task)
        with host_action("start the sandbox"):
            for private in (self._home.logs, self._folder, self._sandboxes.folder):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            try:
                sandbox = await self._starter.start(launch, partial(self._own, launch))
                # An actor is spared the memory that this takes: whatever its exit code, it goes back to its snapshot.
                if (not launch.actor or launch.task.others) and sandbox.kernel.pid:
                    sandbox.containers.record_exits()
                sandbox.mark_started()
            except BaseException:
                if unfinished := self._attempts.get(launch.attempt):
                    await uninterrupted(unfinished.halt())
                raise
        self._launches[launch.attempt] = launch
        return sandbox.network.address

    def _own(self, launch: Launch, sandbox: Sandbox) -> None:
        self._attempts[launch.attempt] = sandbox
        sandbox.egress.want(self._outbound.get(launch.attempt, launch.task.outbound))

    async def adopt(self, launch: Launch) -> Address | None:
        if not (sandbox := self._attempts.get(launch.attempt)):
            return None
        with host_action("adopt the sandbox"):
            if not sandbox.adopt(launch):
                return None
            if self._releases.matching(sandbox.record.runsc_version):
                if sandbox.kernel.pid:
                    sandbox.containers.record_exits()
                if (snapshot := save.paused_for(sandbox)) and not self._snapshots.find(snapshot):
                    await save.resume(sandbox)
        self._launches[launch.attempt] = launch
        return sandbox.network.address

    async def wait(self, attempt: str) -> Exit:
        return await sandbox.wait() if (sandbox := self._attempts.get(attempt)) else Exit(None)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        if not ((sandbox := self._attempts.get(attempt)) and (launch := self._launches.get(attempt))):
            return False
        with host_action("run the probe"):
            return await sandbox.probe(tasks.secret_names(launch), command)

    def _processes(self, attempt: str) -> Sandbox | None:
        return self._attempts.get(attempt)

    def cgroup_of(self, attempt: str) -> Cgroup | None:
        return sandbox.cgroup if (sandbox := self._attempts.get(attempt)) else None

    async def kill_largest_command(self, attempt: str, at_least_bytes: int) -> bool:
        guest = self._attempts[attempt].guest if attempt in self._launches else None
        return await guest.kill_largest_command(at_least_bytes) if guest else False

    def entrance(self, attempt: str) -> Entrance:
        port = tasks.chosen_port(self._launches[attempt].task) or DEFAULT_PORT
        return Entrance(self._attempts[attempt].egress.gateway, port)

    async def call_guest(self, attempt: str) -> socket.socket:
        if not (attempt in self._launches and (guest := self._attempts[attempt].guest)):
            raise HostError("The actor has stopped.")
        with host_action("reach the actor's guest"):
            self._attempts[attempt].resources.allow_overshoot()
        return await guest.call()

    async def work(self, attempt: str) -> str:
        with host_action("ask the actor's guest"):
            return await guest.work() if (guest := self._attempts[attempt].guest) else ""

    async def describe_image(self, attempt: str) -> ImageDescription:
        launch, pinned = self._image_of(attempt)
        plain = replace(launch.task, user=None, working_folder=None, command=(), args=("",))  # For its entrypoint.
        image = await self._planner.image(replace(launch, task=plain), pinned)
        its = SandboxSpec.of(launch, image, self._releases.current()).environment
        return ImageDescription(
            digest=image.digest,
            env=image.environment | {name: its[name] for name in its.keys() & {"PATH"}},
            working_folder=image.working_folder,
            user=f"{image.uid}:{image.gid}",
            entrypoint=image.entrypoint,
            command=image.command[len(image.entrypoint) :],
        )

    async def list_base(self, attempt: str, folder: bytes) -> list[bytes]:
        base = await self._planner.base(*self._image_of(attempt))
        return await in_thread(partial(layered.names_in_base, base, PurePosixPath(os.fsdecode(folder))))

    def _image_of(self, attempt: str) -> tuple[Launch, str]:
        if attempt not in self._launches:
            raise HostError("the sandbox has stopped")
        return self._launches[attempt], self._attempts[attempt].record.image_digest

    def forbid(self, hosts: Set[str]) -> None:
        self._forbidden.replace(hosts)

    def why_no_outbound(self) -> str | None:
        return " ".join(obstacle) if (obstacle := outbound.obstacle()) else None

    async def set_outbound(self, attempt: str, rule: Outbound) -> None:
        self._outbound[attempt] = rule
        if sandbox := self._attempts.get(attempt):
            sandbox.egress.want(rule)
            with host_action("change the sandbox's outbound rule"):
                await sandbox.egress.enforce()

    def releases(self) -> RuntimeReleases:
        return risks.summarize(self._releases)

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        sandbox = self._to_be_saved(attempt)
        launch, guest = self._launches[attempt], sandbox.guest
        with host_action("write the snapshot"):
            async with guest.starts_blocked() if guest else nullcontext():
                saved = await deleted_files.despite(
                    sandbox, launch, partial(self._saver.checkpoint, sandbox, launch, snapshot)
                )
        if sandbox.spec:
            self._starter.note_saved(launch, sandbox.spec, saved)
        return saved

    def snapshot_contents(self, attempt: str) -> int | Path | None:
        if not ((sandbox := self._attempts.get(attempt)) and (launch := self._launches.get(attempt))):
            return None
        return 0 if launch.task.durable else sandbox.saved_bytes()

    def usage(self, attempt: str) -> TaskUsage:
        sandbox = self._attempts.get(attempt)
        return (sandbox and sandbox.usage()) or super().usage(attempt)

    async def save(self, attempt: str, snapshot: str, written: Written) -> Snapshot:
        sandbox, launch = self._to_be_saved(attempt), self._launches[attempt]
        with host_action("write the snapshot"):
            async with guests.starts_held(sandbox.guest, written) as release:
                saved = await deleted_files.despite(
                    sandbox, launch, partial(self._saver.save, sandbox, launch, snapshot, release)
                )
        if sandbox.spec:
            self._starter.note_saved(launch, sandbox.spec, saved)
        return saved

    def _to_be_saved(self, attempt: str) -> Sandbox:
        if not ((sandbox := self._attempts.get(attempt)) and sandbox.kernel.pid):
            raise HostError("Could not write the snapshot: the sandbox has exited.")
        return sandbox

    async def _terminate(self, attempt: str) -> None:
        if (launch := self._launches.get(attempt)) and launch.task.passive:
            return  # It has no program to tell, and its guest ignores signals.
        if (sandbox := self._attempts.get(attempt)) and sandbox.kernel.pid and not save.paused_for(sandbox):
            sandbox.cgroup.thaw()
            await sandbox.terminate()

    async def destroy(self, attempt: str) -> None:
        self._outbound.pop(attempt, None)
        if sandbox := self._attempts.get(attempt):
            with host_action("remove the sandbox"):
                await self._sandboxes.destroy(sandbox)
            self._attempts.pop(attempt, None)
            self._launches.pop(attempt, None)

    async def recover(self) -> set[str]:
        self._sandboxes.recover()
        for sandbox in self._sandboxes:
            if attempt := sandbox.attempt:
                self._attempts[attempt] = sandbox
            else:
                self._sandboxes.discard(sandbox)
        await self._starter.retain(set())
        await self._images.recover()
        self._collecting = asyncio.create_task(self._collect_host_files())
        return set(self._attempts)

    async def _collect_host_files(self) -> None:
        while True:
            await asyncio.sleep(UNUSED_AFTER_S)
            specs = filter(None, (sandbox.spec for sandbox in self._sandboxes))
            mounted = [container.substitutes for spec in specs for container in spec.containers]
            with suppress(OSError):  # The next pass tries again.
                await in_thread(partial(self._host_files.collect, mounted, UNUSED_AFTER_S))

    async def inventory(self) -> dict[str, list[str]]:
        leaked, links = await self._sandboxes.leaks(), numbers_in_use(self._home.installation)
        held: dict[str, list[str]] = {attempt: [] for attempt in self._attempts}
        for attempt, sandbox in self._attempts.items():
            held[attempt] += [f"folder {sandbox.folder}"] if sandbox.folder.exists() else []
            held[attempt] += [f"cgroup {sandbox.name}"] if sandbox.cgroup.exists() else []
            held[attempt] += [f"link {sandbox.network.link}"] if sandbox.number in links else []
            held[attempt] += [f"process {pid}" for pid in sorted(sandbox.pids())]
        return held | ({"": leaked} if leaked else {})

    async def retain(self, wanted: Set[str]) -> None:
        await self._starter.retain(wanted)
        needed = {image for each in wanted for image in compatibility.images_in(each).values()}
        for sandbox in self._sandboxes:
            needed |= {sandbox.record.image_digest, sandbox.record.runsc_version, *sandbox.record.other_images.values()}
        with host_action("remove unused images"):
            self._releases.retain(needed)
            await self._images.retain(needed)

    async def close(self) -> None:
        await self._starter.retain(set())
        if self._collecting:
            self._collecting.cancel()
        await in_thread(partial(self._host_files.collect, (), 0))
        await self._sandboxes.close()
