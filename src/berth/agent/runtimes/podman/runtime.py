"""The Podman runtime: a container for each program of an attempt, named and labelled after it. No checkpoints.

The folders and cgroups of a task's further containers lie within those of its first, which thus stands for them all.
"""

from collections.abc import Sequence, Set
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from berth.agent.host import NodeHome, host_action
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Cgroup, Limits, in_every_hierarchy
from berth.agent.linux.disk import names_in, read_record
from berth.agent.names.callees import Entrance
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.runtimes.base import Exit, Runtime
from berth.agent.runtimes.common import reservations, tasks, volumes
from berth.agent.runtimes.common.cpu_assignment import UNPINNED, Assignment, CpuAssigner
from berth.agent.runtimes.common.ports import Ports, require_unused
from berth.agent.runtimes.common.programs import Program, Role, combined_exit, programs_of, require_success
from berth.agent.runtimes.common.volumes import View
from berth.agent.runtimes.podman import images, options, seeding, slirp
from berth.agent.runtimes.podman.container import Container, Record
from berth.agent.runtimes.podman.gateways import Gateways, resolving
from berth.agent.runtimes.podman.images import Image
from berth.agent.runtimes.podman.network import Network, inside_addresses, needs_pause, network_for, split_off_network
from berth.agent.runtimes.podman.tool import ATTEMPT_LABEL, INSTALLATION_LABEL, Podman, has_slirp, ulimit_options
from berth.agent.volumes.disks import Disks
from berth.model.attempts import Address, Launch
from berth.model.cpus import VARIABLES
from berth.model.runtimes import RuntimeName
from berth.net.addresses import LOOPBACK


class PodmanRuntime(Runtime):
    noun = "container"

    def __init__(
        self,
        home: NodeHome,
        cgroups: CgroupTree,
        ports: Ports,
        assigner: CpuAssigner,
        disks: Disks,
        names: ClusterNames,
    ) -> None:
        self._home, self._disks = home, disks
        self._folder = home.folder.resolve() / RuntimeName.PODMAN
        self._proofs = home.folder / "image-access"
        self._cgroups = cgroups
        self._hierarchies = in_every_hierarchy(cgroups.parent)
        self._ports = ports
        self._prefix = f"berth-{home.installation}-podman-"
        self._podman = Podman(cgroups.parent)
        self._assigner, self._gateways = assigner, Gateways(names, home)
        self._containers: dict[str, list[Container]] = {}
        self._programs: dict[str, list[Program]] = {}

    async def start(self, launch: Launch) -> Address:
        tasks.require_limits(self._cgroups, launch.task)
        with host_action("start the container"):
            for private in (self._home.logs, self._folder):
                private.mkdir(mode=0o700, parents=True, exist_ok=True)
            network = network_for(launch, self._ports)
            network = replace(network, flags=[*resolving(launch), *network.flags])
            await require_unused(launch, network.port)
            cgroup = self._cgroups.place(self._prefix + launch.attempt, launch.workload.namespace)
            first = self._track(launch.attempt, self._record(launch.attempt, 0, cgroup, network.port))
            first.prepare()
            programs = self._note_programs(launch)
            if network.is_slirp and not has_slirp():
                network = replace(network, flags=await slirp.start(network.flags, first.folder, first.join_files))
            if has_pause := needs_pause(launch.task):
                await self._run_pause_container(launch, first, network)
                network = network.joining(first.name)
            fetched: dict[str | None, Image] = {}
            views = volumes.views_of(programs, await self._disks.provide(launch))
            for new in volumes.to_seed(views):
                image = await self._image_of(new[0].program, first, fetched)
                await seeding.seed(self._podman, new, image, first.folder)
            for index, program in enumerate(programs, has_pause):
                container = self._track(launch.attempt, self._record(launch.attempt, index, cgroup)) if index else first
                if index:
                    container.prepare()
                image = await self._image_of(program, first, fetched)
                own = [each for each in views if each.program is program]
                await self._run(program, container, image, network, own)
                if program.role is Role.INIT:
                    require_success(program.name, await container.wait())
            if programs[1:]:  # Only now, or they would hold up Podman's own work.
                first.record.cgroup.limit(_limits_of_all(launch))
        return Address(LOOPBACK, network.port)

    async def _image_of(self, program: Program, first: Container, fetched: dict[str | None, Image]) -> Image:
        if (reference := program.launch.task.image) not in fetched:
            (scratch := first.folder / f"image{len(fetched)}").mkdir()
            fetched[reference] = await images.fetch(
                self._podman, program.launch, scratch, first.join_files, self._proofs
            )
        return fetched[reference]

    def _note_programs(self, launch: Launch) -> list[Program]:
        self._programs[launch.attempt] = programs_of(launch)
        return self._programs[launch.attempt]

    def _working(self, attempt: str) -> list[tuple[Program, Container]]:
        """All but the pause container, if there is one, and the init programs."""
        programs, containers = self._programs.get(attempt, []), self._containers.get(attempt, [])
        pairs = zip(reversed(programs), reversed(containers), strict=False)
        return [(program, container) for program, container in pairs if program.role is not Role.INIT][::-1]

    async def _run_pause_container(self, launch: Launch, container: Container, network: Network) -> None:
        """A network ends with the container that owns it, and any of a job's may end before the others."""
        store = container.folder / "image"
        store.mkdir()
        image = await images.fetch(self._podman, launch, store, container.join_files, self._proofs)
        pause = options.pause_options(container.folder)
        arguments = [*self._defaults(launch, container), *pause, *map(str, network.flags), "--pull=never"]
        cpus = self._assigner.launch_mask(self._assign_cpus(launch, container, 0))
        await self._launch(launch, container, arguments, [image.id], cpus)
        container.mark_started({})

    async def _run(
        self, program: Program, container: Container, image: Image, network: Network, views: list[View]
    ) -> None:
        launch, task = program.launch, program.launch.task
        environment, hidden = task.env | network.environment, tasks.secret_names(launch)
        if program.role is not Role.MAIN:
            environment = network.environment | task.env
            if network.environment.keys() - {"PORT"}:
                environment |= inside_addresses(launch)
        if launch.pinning and not task.processes and launch.pinning.parts[program.part] != launch.pinning.whole:
            others = {name: value for name, value in environment.items() if name not in VARIABLES}
            environment = others | self._assigner.variables(launch, program.part)
        # Podman cannot keep an empty secret, and there is nothing in one to hide.
        secrets = {name: value for name, value in environment.items() if name in hidden and value}
        inherited = dict(entry.partition("=")[::2] for entry in image.config.env)
        variables = tasks.expandable(inherited | environment, hidden)
        store, several = self._folder_of(launch.attempt, 0), len(self._programs[launch.attempt]) > 1
        arguments = [
            *self._defaults(launch, container),
            *([f"--user={task.user}"] if task.user else []),
            *([f"--workdir={task.working_folder}"] if task.working_folder else []),
            *(["--entrypoint="] if task.command or task.processes else []),
            *options.limit_options(_limits(launch, program.part)),
            *map(str, network.flags),
            *options.scratch_options(task, store, several=several),
            *await container.mount_volumes(views, image.config.working_dir),
            *options.mount_options(launch, views, image.config.working_dir, container.folder / "files"),
            *(f"--env={name}={value}" for name, value in environment.items() if name not in secrets),
            *await container.keep_secrets(secrets),
            *split_off_network(task.podman_options)[1],
            "--pull=never",
        ]
        operands = [image.id, *tasks.expand(program.command, variables)]
        cpus = self._assigner.launch_mask(self._assign_cpus(launch, container, program.part))
        await self._launch(launch, container, arguments, operands, cpus)
        self._assigner.resync(launch.attempt)
        container.mark_started(variables)

    async def _launch(
        self, launch: Launch, container: Container, arguments: list[str], operands: list[str], cpus: Set[int]
    ) -> None:
        is_first = container is self._containers[launch.attempt][0]
        async with self._gateways.wiring(launch, container, owns_network=is_first) as wiring:
            await container.launch([*wiring, *arguments], operands, self._home.log(launch.attempt).absolute(), cpus)

    def _assign_cpus(self, launch: Launch, container: Container, part: int) -> Assignment:
        attempt = launch.attempt
        self._assigner.assign(attempt, None, UNPINNED, container.tool_pids, container.tools)
        pin = launch.pinning.parts[part] if launch.pinning else UNPINNED
        return self._assigner.assign(attempt, attempt, pin, container.task_cgroup.pids, container.task_cgroup)

    def _defaults(self, launch: Launch, container: Container) -> list[str]:
        oom_score = reservations.oom_score(launch.task, self._cgroups.offered_bytes)
        return [
            f"--name={container.name}",
            f"--label={INSTALLATION_LABEL}={self._home.installation}",
            f"--label={ATTEMPT_LABEL}={launch.attempt}",
            "--cgroups=no-conmon",
            f"--cgroup-parent={container.cgroup_parent}",
            "--init",  # As process 1, a program with no handler would never see SIGTERM.
            "--http-proxy=false",  # The agent's proxies are for pulling.
            *ulimit_options(),
            *([f"--oom-score-adj={oom_score}"] if oom_score else []),
            *([] if "pids" in self._cgroups.parent.paths else ["--pids-limit=0"]),  # crun would refuse the default.
        ]

    async def adopt(self, launch: Launch) -> Address | None:
        containers = self._containers.get(launch.attempt, [])
        with host_action("adopt the container"):
            parts = [0] * needs_pause(launch.task) + [program.part for program in self._note_programs(launch)]
            if sum(container.adopt() for container in containers) != len(parts):
                return None
            for container, part in zip(containers, parts, strict=True):
                self._assign_cpus(launch, container, part)
                await self._gateways.adopt(launch, container)
            if parts[1:]:  # The agent before may have died just short of this.
                containers[0].record.cgroup.limit(_limits_of_all(launch))
            self._assigner.resync(launch.attempt)
        return Address(LOOPBACK, containers[0].record.port)

    async def wait(self, attempt: str) -> Exit:
        if not (working := self._working(attempt)):
            return Exit(None)
        exits = [(program.role, container.wait()) for program, container in working]
        return await combined_exit(exits, long_running=working[0][0].launch.long_running)

    async def probe(self, attempt: str, command: Sequence[str]) -> bool:
        with host_action("run the probe"):
            own = [container for program, container in self._working(attempt) if program.role is Role.MAIN]
            return await own[0].probe(command) if own else False

    def entrance(self, attempt: str) -> Entrance | None:
        return Entrance(gateway=gateway) if (gateway := self._gateways.of(attempt)) else None

    def forbid(self, hosts: Set[str]) -> None:
        self._gateways.forbid(hosts)

    def _processes(self, attempt: str) -> Cgroup | None:
        return self.cgroup_of(attempt)

    def cgroup_of(self, attempt: str) -> Cgroup | None:
        return containers[0].record.cgroup if (containers := self._containers.get(attempt)) else None

    async def _terminate(self, attempt: str) -> None:
        self.thaw(attempt)
        for _, container in (working := self._working(attempt)):
            container.terminate()
        for _, container in working:
            await container.exited()

    async def destroy(self, attempt: str) -> None:
        if containers := self._containers.get(attempt):
            self._assigner.release(attempt)
            self.thaw(attempt)
            with host_action("remove the container"):
                for container in reversed(containers):
                    await self._gateways.remove(attempt, container)
                    await container.destroy()
            self._cgroups.release(self._prefix + attempt, containers[0].record.cgroup)
            self._containers.pop(attempt, None)
            self._programs.pop(attempt, None)
            self._ports.held.discard(containers[0].record.port)

    async def recover(self) -> set[str]:
        attempts = names_in(self._folder)
        for attempt in attempts | self._cgroup_names():
            cgroup = self._cgroups.locate(self._prefix + attempt)
            for index in count():
                folder = self._folder_of(attempt, index)
                if index and not folder.exists():
                    break
                self._track(
                    attempt, read_record(folder / "record.json", Record) or self._record(attempt, index, cgroup)
                )
            if attempt not in attempts:
                await self.destroy(attempt)
        records = (container.record for containers in self._containers.values() for container in containers)
        await self._gateways.recover(any_on_host=any(record.hosts_file for record in records))
        return attempts

    async def inventory(self) -> dict[str, list[str]]:
        before = set(self._containers)
        listed = await self._podman.containers(self._home.installation) if self._folder.exists() else set()
        held = {attempt: containers[0].resources() for attempt, containers in self._containers.items()}
        for attempt in listed & held.keys():
            held[attempt].append(f"container {self._prefix}{attempt}")
        leaked = [f"container {self._prefix}{attempt}" for attempt in listed - held.keys() - before]
        leaked += [f"cgroup {self._prefix}{stray}" for stray in self._cgroup_names() - held.keys()]
        leaked += [f"folder {self._folder / stray}" for stray in names_in(self._folder) - held.keys()]
        return held | ({"": sorted(leaked)} if leaked else {})

    async def close(self) -> None:
        await self._gateways.close()
        for containers in self._containers.values():
            for container in containers:
                container.close()

    def _folder_of(self, attempt: str, index: int) -> Path:
        return self._folder / attempt / str(index or "")

    def _cgroup_names(self) -> set[str]:
        return self._hierarchies.children(self._prefix) | self._cgroups.names(self._prefix)

    def _record(self, attempt: str, index: int, first: Cgroup, port: int = 0) -> Record:
        place = f"{self._prefix}{attempt}/{index}" if index else self._prefix + attempt
        cgroup, footprint = first.child(str(index)) if index else first, self._hierarchies.child(place)
        return Record(cgroup=cgroup, footprint=footprint, place=place, port=port)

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
