"""From a launch to the plan for its sandbox: its images and its runsc, and at a restore those of its snapshot."""

from pathlib import Path, PurePosixPath
from typing import NamedTuple

from msgspec.structs import replace

from berth.agent.host import HostError, TaskFault
from berth.agent.runtimes.common import accounts, tasks
from berth.agent.runtimes.common.image_access import Puller
from berth.agent.runtimes.common.programs import Role, programs_of
from berth.agent.runtimes.gvisor.bundle.spec import MAIN_KEY, SandboxSpec, key_of
from berth.agent.runtimes.gvisor.checkpoint import compatibility
from berth.agent.runtimes.gvisor.images import layered
from berth.agent.runtimes.gvisor.images.host_files import HostChanges, HostFilePool, dependencies_of
from berth.agent.runtimes.gvisor.images.host_image import host_image, with_account
from berth.agent.runtimes.gvisor.images.store import Image, OciImages
from berth.agent.runtimes.gvisor.releases.runsc import Releases, Runsc
from berth.agent.runtimes.gvisor.sandbox import durable
from berth.model.attempts import Launch, Snapshot
from berth.model.errors import BerthError
from berth.model.images import ImageSettings
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import HOST_IMAGE
from berth.snapshots.local import SnapshotFolder, is_essential
from berth.system.cancellation import in_thread


class Plan(NamedTuple):
    spec: SandboxSpec
    host_changes: dict[str, HostChanges]
    """Since its snapshot was taken, by the key of each container on the host's image."""


class Planner:
    def __init__(
        self, images: OciImages, layers: Path, releases: Releases, snapshots: SnapshotFolder, host_files: HostFilePool
    ) -> None:
        self._images, self._releases, self._snapshots = images, releases, snapshots
        self._layers, self._host_files = layers, host_files

    async def plan(self, launch: Launch) -> Plan:
        if (snapshot := launch.restore) and self._holds_memory(launch, snapshot):
            return await self._plan_restore(launch, snapshot)
        try:
            runsc = self._releases.current()
        except BerthError as error:
            raise HostError(error.message) from error
        return Plan(await self._spec(launch, launch.actor.image if launch.actor else "", runsc), {})

    def _holds_memory(self, launch: Launch, snapshot: Snapshot) -> bool:
        tasks.check_runtime(snapshot, RuntimeName.GVISOR)
        with tasks.reading(snapshot):
            files = self._snapshots.check_sizes(snapshot.id, is_essential).files
        folder_only = compatibility.NO_MEMORY in files or durable.ARCHIVE in files
        if folder_only != bool(launch.task.durable):
            holds, has = ("no memory", "no durable folder") if folder_only else ("memory", "a durable folder")
            raise tasks.unfit(snapshot, f"it holds {holds}, and the task has {has}")
        return not folder_only

    async def _plan_restore(self, launch: Launch, snapshot: Snapshot) -> Plan:
        needs = snapshot.needs
        compatibility.check_architecture(snapshot)
        if not (runsc := self._releases.matching(needs.runtime_version)):
            raise HostError(f"Snapshot {snapshot.id} needs runsc {needs.runtime_version}, which this node lacks.")
        try:
            spec = await self._spec(launch, needs.image, runsc)
        except TaskFault as error:
            raise tasks.unfit(snapshot, f"its image is gone. {str(error).rstrip('.')}") from error
        if not (self._snapshots.folder(snapshot.id) / compatibility.LAYER_ON_DISK).exists():
            spec = spec.with_layer_in_memory()
        if all(each.image.digest for each in spec.containers):
            return Plan(spec, {})
        try:
            return await self._on_this_host(spec, snapshot, golden=bool(launch.actor and launch.actor.golden))
        except HostError:
            await self.check_contents(snapshot)  # It may be the list of files that is damaged.
            raise

    async def _on_this_host(self, spec: SandboxSpec, snapshot: Snapshot, *, golden: bool) -> Plan:
        """With the snapshot's copies in place of the host's files that have changed since."""
        compatibility.check_stamps(snapshot, self._snapshots.folder(snapshot.id), on_host=not spec.image.digest)
        host_changes = self.compare_with_host(spec, snapshot).host_changes

        async def completed(container: SandboxSpec) -> SandboxSpec:
            if not ((changes := host_changes.get(container.key)) and changes.lost):
                return container
            if golden:  # It is taken again, or new actors would never get the host's security updates.
                raise compatibility.host_has_changed(snapshot, changes.lost)
            with tasks.reading(snapshot):
                substitutes = await in_thread(lambda: self._host_files.substitutes(snapshot.id, changes))
            return replace(container, substitutes=substitutes)

        main, *others = [await completed(each) for each in spec.containers]
        return Plan(replace(main, others=tuple(others)), host_changes)

    def compare_with_host(self, spec: SandboxSpec, snapshot: Snapshot | None) -> Plan:
        held = dependencies_of(self._snapshots.folder(snapshot.id)) if snapshot else {}
        return Plan(spec, {its.key: held[its.key].compare(its.image) for its in spec.containers if its.key in held})

    async def archive_of(self, launch: Launch) -> Path | None:
        """Its durable folder, if its snapshot is of release 0.1.0."""
        if not (launch.task.durable and launch.restore):
            return None
        if not (archive := self._snapshots.folder(launch.restore.id) / durable.ARCHIVE).exists():
            return None
        await self.check_contents(launch.restore)
        return archive

    async def check_contents(self, snapshot: Snapshot) -> None:
        """A copy of a host's file is checked only when it is used."""
        with tasks.reading(snapshot):
            await in_thread(lambda: self._snapshots.check_contents(snapshot.id, is_essential))

    async def image(self, launch: Launch, pinned: str) -> Image:
        task, image = launch.task, await self.base(launch, pinned)
        settings = built.settings if (built := task.built_image) else ImageSettings()
        if built:
            image = layered.with_layer(image, self._layers / built.layer) if built.layer else image
            image = replace(image, entrypoint=settings.entrypoint, command=settings.entrypoint + settings.command)
            if not (image.command or task.command or task.args or task.passive):
                raise TaskFault(f"Image {task.image} has no CMD or ENTRYPOINT. Give the task a command.")
        if user := task.user or settings.user:
            image = await _as_user(image, user)
        folder = task.working_folder or settings.working_folder or image.working_folder
        return replace(image, environment=image.environment | settings.env, working_folder=folder)

    async def base(self, launch: Launch, pinned: str) -> Image:
        """The host's or an OCI image, as it comes."""
        task, built = launch.task, launch.task.built_image
        reference, digest = (built.base, built.digest) if built else (task.image or HOST_IMAGE, pinned)
        if reference == HOST_IMAGE:
            return host_image()
        entrypoint = bool(task.args and not task.command and not built)
        return await self._images.get(
            reference, digest, Puller(launch.secrets.registry, launch.owner), entrypoint=entrypoint
        )

    async def _spec(self, launch: Launch, needed: str, runsc: Runsc) -> SandboxSpec:
        pins = compatibility.images_in(needed)
        spec = SandboxSpec.of(launch, await self.image(launch, pins[MAIN_KEY]), runsc)
        if not launch.task.others:
            return spec
        others, digests = [], {launch.task.image: spec.image.digest}
        for program in programs_of(launch):
            if program.role is not Role.MAIN:
                reference = program.launch.task.image
                image = await self.image(program.launch, pins.get(key_of(program)) or digests.get(reference, ""))
                digests[reference] = image.digest
                others.append((program, image))
        return spec.with_others(others)


async def _as_user(image: Image, user: str) -> Image:
    """A name is looked up in the image's own tables. `image: host` has none, until a build has given it some."""

    def root_with(table: str) -> Path | None:
        if layered.in_layer(image, PurePosixPath(table)):
            return Path(image.layer)
        return Path(image.host_paths["/"]) if image.digest else None

    if users := root_with("/etc/passwd"):
        return image.run_as(accounts.in_image(user, users, root_with("/etc/group")))
    return with_account(image, await in_thread(lambda: accounts.on_host(user)))
