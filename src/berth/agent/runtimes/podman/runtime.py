"""The Podman runtime: a container for each program of an attempt, named and labelled after it. No checkpoints.

The folders and cgroups of a task's further containers lie within those of its first, which thus stands for them all.
"""

import asyncio
import socket
from collections.abc import Sequence, Set
from contextlib import suppress
from dataclasses import replace
from itertools import count
from pathlib import Path

from berth.agent.linux.cgroups import Cgroup, Limits, in_every_hierarchy
from berth.agent.linux.disk import names_in, read_record
from berth.agent.runtimes.base import Exit, HostError, Site
from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Pen, Pinner
from berth.agent.runtimes.common.members import Member, Role, members_of, require_success, shared_fate
from berth.agent.runtimes.common.ports import Ports, require_vacant
from berth.agent.runtimes.podman import images, options, slirp
from berth.agent.runtimes.podman.container import Container, Record
from berth.agent.runtimes.podman.images import Image
from berth.agent.runtimes.podman.network import (
    NETWORK,
    SLIRP,
    Flag,
    Network,
    addresses_from_inside,
    mode_of,
    needs_holder,
    network_for,
    split_off_network,
)
from berth.agent.runtimes.podman.tool import ATTEMPT_LABEL, INSTALLATION_LABEL, Podman, has_slirp, ulimit_options
from berth.model.attempts import Address, Launch, Snapshot
from berth.model.cpus import VARIABLES
from berth.model.spec.tasks import RuntimeName
from berth.net.addresses import LOOPBACK


class PodmanRuntime:
    def __init__(self, site: Site, cgroups: Cgroup, ports: Ports, pinner: Pinner) -> None:
        self._site = site
        self._folder = site.folder.resolve() / RuntimeName.PODMAN
        self._cgroups = cgroups
        self._hierarchies = in_every_hierarchy(cgroups)
        self._ports = ports
        self._prefix = f"berth-{site.installation}-podman-"
        self._podman = Podman(cgroups)
        self._pinner = pinner
        self._containers: dict[str, list[Container]] = {}
        self._members: dict[str, list[Member]] = {}

    async def start(self, launch: Launch) -> Address:
        tasks.require_limits(self._cgroups, launch.task)
        with tasks.host_action("start the container"):
            for private in (self._site.logs, self._folder):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            network = network_for(launch, self._ports)
            await require_vacant(launch, network.port)
            first = self._track(launch.attempt, self._record(launch.attempt, 0, network.port))
            first.prepare()
            members = self._note_members(launch)
            if mode_of(launch.task) == SLIRP and not has_slirp():
                network = replace(network, flags=await slirp.start(network.flags, first.folder, first.doors))
            if held := needs_holder(launch.task):
                await self._hold_network(launch, first, network)
                network = replace(network, flags=[Flag(NETWORK, f"container:{first.name}")])
            fetched: dict[str | None, Image] = {}
            for index, member in enumerate(members, held):
                container = self._track(launch.attempt, self._record(launch.attempt, index)) if index else first
                if index:
                    container.prepare()
                if (reference := member.launch.task.image) not in fetched:
                    fetched[reference] = await images.fetch(self._podman, member.launch, container.folder, first.doors)
                await self._run(member, container, fetched[reference], network)
                if member.role is Role.INIT:
                    require_success(member.name, await container.wait())
            if members[1:]:  # Only now, or they would hold up Podman's own work.
                first.record.cgroup.limit(_limits_of_all(launch))
        return Address(LOOPBACK, network.port)

    def _note_members(self, launch: Launch) -> list[Member]:
        self._members[launch.attempt] = members_of(launch)
        return self._members[launch.attempt]

    def _working(self, attempt: str) -> list[tuple[Member, Container]]:
        """Past the one that holds the network, if there is one, and the init programs."""
        pairs = zip(reversed(self._members.get(attempt, [])), reversed(self._containers.get(attempt, [])), strict=False)
        return [(member, container) for member, container in pairs if member.role is not Role.INIT][::-1]

    async def _hold_network(self, launch: Launch, container: Container, network: Network) -> None:
        """A network ends with the container that owns it, and any of a job's may end before the others."""
        store = container.folder / "image"
        store.mkdir()
        image = await images.fetch(self._podman, launch, store, container.doors)
        arguments = [
            *self._defaults(launch, container),
            *options.idler_options(container.folder),
            *map(str, network.flags),
            "--pull=never",
        ]
        cpus = self._pinner.mask_to_enter(self._enclose(launch, container, 0))
        await container.launch(arguments, [image.id], self._site.log(launch.attempt).absolute(), cpus)
        container.mark_started({})

    async def _run(self, member: Member, container: Container, image: Image, network: Network) -> None:
        launch, task = member.launch, member.launch.task
        environment, hidden = task.env | network.environment, tasks.secret_names(launch)
        if member.role is not Role.OWN:
            environment = network.environment | task.env
            if network.environment.keys() - {"PORT"}:
                environment |= addresses_from_inside(launch)
        if launch.pinning and not task.processes and launch.pinning.parts[member.part] != launch.pinning.whole:
            others = {name: value for name, value in environment.items() if name not in VARIABLES}
            environment = others | self._pinner.variables(launch, member.part)
        # Podman cannot keep an empty secret, and there is nothing in one to hide.
        secrets = {name: value for name, value in environment.items() if name in hidden and value}
        inherited = dict(entry.partition("=")[::2] for entry in image.config.env)
        variables = tasks.expandable(inherited | environment, hidden)
        store, several = self._folder_of(launch.attempt, 0), len(self._members[launch.attempt]) > 1
        arguments = [
            *self._defaults(launch, container),
            *([f"--user={task.user}"] if task.user else []),
            *([f"--workdir={task.working_folder}"] if task.working_folder else []),
            *(["--entrypoint="] if task.command or task.processes else []),
            *options.limit_options(_limits(launch, member.part)),
            *map(str, network.flags),
            *options.scratch_options(task, store, several=several),
            *options.mount_options(task, image.config.working_dir, container.folder / "files"),
            *(f"--env={name}={value}" for name, value in environment.items() if name not in secrets),
            *await container.keep_secrets(secrets),
            *split_off_network(task.podman_options)[1],
            "--pull=never",
        ]
        operands = [image.id, *tasks.expand(member.command, variables)]
        cpus = self._pinner.mask_to_enter(self._enclose(launch, container, member.part))
        await container.launch(arguments, operands, self._site.log(launch.attempt).absolute(), cpus)
        self._pinner.settle(launch.attempt)
        container.mark_started(variables)

    def _enclose(self, launch: Launch, container: Container, part: int) -> Pen:
        attempt = launch.attempt
        self._pinner.enclose(attempt, None, UNPINNED, container.tool_pids, container.tools)
        pin = launch.pinning.parts[part] if launch.pinning else UNPINNED
        return self._pinner.enclose(attempt, attempt, pin, container.pen.pids, container.pen)

    def _defaults(self, launch: Launch, container: Container) -> list[str]:
        return [
            f"--name={container.name}",
            f"--label={INSTALLATION_LABEL}={self._site.installation}",
            f"--label={ATTEMPT_LABEL}={launch.attempt}",
            "--cgroups=no-conmon",
            f"--cgroup-parent={container.cgroup_parent}",
            "--init",  # As process 1, a program with no handler would never see SIGTERM.
            "--http-proxy=false",  # The agent's proxies are for pulling.
            *ulimit_options(),
            *([] if "pids" in self._cgroups.paths else ["--pids-limit=0"]),  # crun would refuse Podman's default.
        ]

    async def adopt(self, launch: Launch) -> Address | None:
        containers = self._containers.get(launch.attempt, [])
        with tasks.host_action("adopt the container"):
            parts = [0] * needs_holder(launch.task) + [member.part for member in self._note_members(launch)]
            if sum(container.adopt() for container in containers) != len(parts):
                return None
            for container, part in zip(containers, parts, strict=True):
                self._enclose(launch, container, part)
            if parts[1:]:  # The agent before may have died just short of this.
                containers[0].record.cgroup.limit(_limits_of_all(launch))
            self._pinner.settle(launch.attempt)
        return Address(LOOPBACK, containers[0].record.port)

    async def wait(self, attempt: str) -> Exit:
        if not (working := self._working(attempt)):
            return Exit(None)
        exits = [(member.role, container.wait()) for member, container in working]
        return await shared_fate(exits, lasting=working[0][0].launch.lasting)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        with tasks.host_action("run the probe"):
            own = [container for member, container in self._working(attempt) if member.role is Role.OWN]
            return await own[0].probe(command) if own else False

    def pids(self, attempt: str) -> set[int]:
        return containers[0].record.cgroup.pids() if (containers := self._containers.get(attempt)) else set()

    async def call_guest(self, attempt: str) -> socket.socket:
        raise HostError("A container has no guest, since Podman runs no actors.")

    def forbid(self, hosts: Set[str]) -> None:
        """A container is no sandbox: its network is Podman's affair."""

    def freeze(self, attempt: str) -> None:
        if containers := self._containers.get(attempt):
            with tasks.host_action("freeze the container"):
                containers[0].record.cgroup.freeze()

    def thaw(self, attempt: str) -> None:
        if containers := self._containers.get(attempt):
            with tasks.host_action("thaw the container"):
                containers[0].record.cgroup.thaw()

    async def checkpoint(self, attempt: str, snapshot: str) -> Snapshot:
        raise HostError("Podman has no snapshots. Run actors on gVisor, or as processes.")

    async def stop(self, attempt: str, grace_s: float) -> None:
        containers = [container for _, container in self._working(attempt)]
        with tasks.host_action("stop the container"), suppress(TimeoutError):
            self.thaw(attempt)
            for container in containers:
                container.terminate()
            async with asyncio.timeout(grace_s):
                for container in containers:
                    await container.exited()

    async def destroy(self, attempt: str) -> None:
        if containers := self._containers.get(attempt):
            self._pinner.release(attempt)
            self.thaw(attempt)
            with tasks.host_action("remove the container"):
                for container in reversed(containers):
                    await container.destroy()
            self._containers.pop(attempt, None)
            self._members.pop(attempt, None)
            self._ports.held.discard(containers[0].record.port)

    async def recover(self) -> set[str]:
        attempts = names_in(self._folder)
        for attempt in attempts | self._hierarchies.children(self._prefix):
            for index in count():
                folder = self._folder_of(attempt, index)
                if index and not folder.exists():
                    break
                self._track(attempt, read_record(folder / "record.json", Record) or self._record(attempt, index))
            if attempt not in attempts:
                await self.destroy(attempt)
        return attempts

    async def census(self) -> dict[str, list[str]]:
        before = set(self._containers)
        listed = await self._podman.containers(self._site.installation) if self._folder.exists() else set()
        held = {attempt: containers[0].holdings() for attempt, containers in self._containers.items()}
        for attempt in listed & held.keys():
            held[attempt].append(f"container {self._prefix}{attempt}")
        leaked = [f"container {self._prefix}{attempt}" for attempt in listed - held.keys() - before]
        leaked += [f"cgroup {self._prefix}{stray}" for stray in self._hierarchies.children(self._prefix) - held.keys()]
        leaked += [f"folder {self._folder / stray}" for stray in names_in(self._folder) - held.keys()]
        return held | ({"": sorted(leaked)} if leaked else {})

    async def retain(self, wanted: Set[str]) -> None:
        """Images are in the host's own store, where others may count on them."""

    async def close(self) -> None:
        for containers in self._containers.values():
            for container in containers:
                container.close()

    def _folder_of(self, attempt: str, index: int) -> Path:
        return self._folder / attempt / str(index or "")

    def _record(self, attempt: str, index: int, port: int = 0) -> Record:
        place = f"{self._prefix}{attempt}/{index}" if index else self._prefix + attempt
        return Record(
            cgroup=self._cgroups.child(place), footprint=self._hierarchies.child(place), place=place, port=port
        )

    def _track(self, attempt: str, record: Record) -> Container:
        self._ports.held.add(record.port)
        containers = self._containers.setdefault(attempt, [])
        name, folder = record.place.replace("/", "-"), self._folder_of(attempt, len(containers))
        containers.append(Container(self._podman, name, folder, record))
        return containers[-1]


def _limits(launch: Launch, part: int) -> Limits:
    limits = tasks.limits_of(launch.task)
    return replace(limits, cpu_millis=launch.pinning.parts[part].quota_millis) if launch.pinning else limits


def _limits_of_all(launch: Launch) -> Limits:
    """Programs that are pinned apart each have a share of the CPU already."""
    limits = _limits(launch, 0)
    return replace(limits, cpu_millis=None) if launch.pinning and launch.pinning.parts[1:] else limits
