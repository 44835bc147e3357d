"""A runtime on the real host, with the few verbs that the contract tests are written in."""

import ast
import asyncio
import itertools
import os
import signal
import socket
import subprocess
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from secrets import token_hex

import pytest

from berth.agent.host import HostError, NodeHome
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import CgroupV2
from berth.agent.linux.delegation import own_cgroup_for_tasks
from berth.agent.linux.processes import is_alive
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.common.ports import Ports
from berth.agent.runtimes.gvisor.images.host_image import host_image
from berth.agent.runtimes.process.runtime import ProcessRuntime
from berth.agent.runtimes.registry import open_runtimes
from berth.agent.volumes.disks import Disks
from berth.model.attempts import ActorLaunch, Attachment, Launch, Secrets, ServiceLaunch
from berth.model.names import Key, Kind
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Mount, Task, VolumeMount
from berth.model.spec.workloads import Restart
from berth.snapshots.local import SnapshotFolder
from tests import hosts

ACTOR_PROGRAM = Path(__file__).with_name("actor_program.py").read_text()
SPARE_V2_TREE = Path("/sys/fs/cgroup/unified")


class Node:
    def __init__(self, flavor, folder):
        self.flavor = flavor
        self.name = RuntimeName(flavor.partition("-")[0])
        self.home = NodeHome(token_hex(4), folder)
        self.snapshots = SnapshotFolder(self.home.snapshots)
        self.launches = {}
        self.addresses = {}
        self.runtime = None
        self.image = None
        """For Podman: an image that is empty until the host's programs are mounted in it."""
        self._numbers = itertools.count()

    async def restart(self, *, cleanly=True):
        """Go on with a new runtime object, as a new agent would. Returns the attempts that it finds."""
        if self.runtime and cleanly:
            await self.runtime.close()
            await self.disks.close()
        self.assigner, self.disks = CpuAssigner(), Disks(self.home)
        await self.disks.recover()
        self.cgroups = CgroupTree(own, self.home.installation) if (own := own_cgroup_for_tasks()) else None
        self.runtime = open_runtimes(self.home, self.assigner, self.disks, self.cgroups)[0][self.name]
        if self.flavor == "process-no-cgroups":
            self.runtime = ProcessRuntime(self.home, None, Ports(), self.assigner, self.disks)
        if self.flavor == "process-v2":
            tree = CgroupTree(CgroupV2({"freezer": str(own_v2_folder())}), self.home.installation)
            self.runtime = ProcessRuntime(self.home, tree, Ports(), self.assigner, self.disks)
        return await self.runtime.recover()

    def launch(self, *command, actor=None, service=False, resumable=None, secrets=None, after=(), disks=(), **task):
        if self.name is RuntimeName.GVISOR:
            task.setdefault("image", "host")
        if self.name is RuntimeName.PODMAN and "image" not in task:
            programs = [Mount(host=path, path=path, read_only=True) for path in host_image().host_paths]
            task |= {"image": self.image, "mounts": (*programs, *task.get("mounts", ()))}
        if path := task.get("durable"):  # As the server does.
            task["volumes"] = (entry := VolumeMount(path=path),)
            disks = disks or [Attachment(name=entry.key, disk=actor.name, size_bytes=None)]
        attempt = f"attempt{next(self._numbers)}"
        self.launches[attempt] = Launch(
            attempt=attempt,
            workload=Key.of(Kind.ACTOR if actor else Kind.SERVICE if service else Kind.JOB, "test"),
            task=Task(runtime=self.name, command=command, **task),
            start_timeout_s=60,
            actor=actor,
            resumable=resumable,
            routed=service,
            service=ServiceLaunch(restart=Restart.ALWAYS) if service else None,
            secrets=secrets or Secrets(),
            after=after,
            volumes=tuple(disks),
        ).completed({})
        return self.launches[attempt]

    def actor_launch(self, name="golden", restore=None, revision="r1", **task):
        actor = ActorLaunch(name=name, revision=revision, restore=restore)
        return self.launch("python3", "-S", "actor.py", actor=actor, files={"actor.py": ACTOR_PROGRAM}, **task)

    async def start(self, launch):
        await self.disks.attach(launch)
        self.addresses[launch.attempt] = await self.runtime.start(launch)
        return launch.attempt

    async def script(self, script, **task):
        """Start a shell script, and wait until it prints "ready"."""
        attempt = await self.start(self.launch("sh", "-c", script, **task))
        await eventually(lambda: "ready" in self.log(attempt))
        return attempt

    async def run(self, *command, **task):
        """Run a job to its end. Returns its exit and its output."""
        attempt = await self.start(self.launch(*command, **task))
        return await self.runtime.wait(attempt), self.log(attempt)

    async def actor(self, name="golden", restore=None, **options):
        attempt = await self.start(self.actor_launch(name, restore, **options))
        if not (restore and self.name is RuntimeName.GVISOR):  # A restored listener must answer at once.
            await self.listening(attempt)
        return attempt

    async def listening(self, attempt):
        async with asyncio.timeout(60):
            while True:
                try:
                    async with self.connection(attempt):
                        return
                except ConnectionRefusedError:
                    await asyncio.sleep(0.02)

    @asynccontextmanager
    async def connection(self, attempt):
        address = self.addresses[attempt]
        reader, writer = await asyncio.open_connection(address.host, address.port)
        try:
            yield reader, writer
        finally:
            writer.close()

    async def get(self, attempt, path="/"):
        """The body of an HTTP reply, once there is one."""
        async with asyncio.timeout(60):
            while True:
                with suppress(ConnectionError):
                    async with self.connection(attempt) as (reader, writer):
                        writer.write(f"GET {path} HTTP/1.0\r\n\r\n".encode())
                        if reply := await reader.read():
                            return reply.partition(b"\r\n\r\n")[2].decode()
                await asyncio.sleep(0.02)

    async def ask(self, attempt, expression):
        async with asyncio.timeout(60), self.connection(attempt) as connection:
            return await ask_over(connection, expression)

    async def suspend(self, attempt):
        snapshot = await self.runtime.checkpoint(attempt, f"snapshot-of-{attempt}")
        await self.disks.seal(self.launches[attempt], snapshot.id, final=True)
        await self.destroy(attempt)
        return snapshot

    async def destroy(self, attempt):
        await self.runtime.destroy(attempt)
        await self.disks.release(attempt)

    async def refusal(self, launch):
        with pytest.raises(HostError) as caught:
            await self.start(launch)
        return caught.value

    def log(self, attempt):
        return self.home.log(attempt).read_text()

    def processes(self):
        return hosts.processes(self.home.installation, self.home.folder)

    async def kill(self, attempt):
        """Kill an attempt's processes from outside, as an admin might."""
        things = (await self.runtime.inventory())[attempt]
        pids = {int(thing.split()[1]) for thing in things if thing.startswith("process ")}
        for pid in sorted(pids):
            kill(pid)
        await eventually(lambda: not any(map(is_alive, pids)))

    def leftovers(self):
        return hosts.leftovers(self.home.installation, self.home.folder)

    async def clean_up(self):
        for attempt in self.launches:
            await self.destroy(attempt)
        inventory, leaks = await self.runtime.inventory(), await self.disks.store.leaks()
        await self.runtime.close()
        await self.disks.close()
        left = self.leftovers() + hosts.disks_in_use(self.home.folder)
        hosts.unmount_all(self.home.installation, self.home.folder)
        assert (inventory, leaks, left) == ({}, [], [])


async def ask_over(connection, expression):
    reader, writer = connection
    writer.write(f"POST / HTTP/1.1\r\nContent-Length: {len(expression)}\r\n\r\n{expression}".encode())
    head = await reader.readuntil(b"\r\n\r\n")
    return ast.literal_eval((await reader.readexactly(int(head.split()[-1]))).decode())


async def eventually(condition):
    async with asyncio.timeout(60):
        while not (result := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return result


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def kill(pid):
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def own_v2_folder():
    """This process's place in the v2 tree that a v1 host also has, with no controllers."""
    place = Path("/proc/self/cgroup").read_text().rpartition("0::")[2].strip()
    folder = SPARE_V2_TREE / place.lstrip("/")
    if not os.access(folder / "cgroup.procs", os.W_OK):
        pytest.skip("there is no second, v2, cgroup tree to write to")
    return folder


@contextmanager
def small_disk(path, size):
    path.mkdir(parents=True, exist_ok=True)
    if subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "small", path]).returncode:
        pytest.skip("a tmpfs cannot be mounted")
    try:
        yield path
    finally:
        subprocess.run(["umount", "--lazy", path], check=True)
