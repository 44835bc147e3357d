"""From a launch to the recipe for its sandbox: its images and its runsc, and at a restore those of its snapshot."""

import dataclasses
from pathlib import Path

from msgspec.structs import replace

from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.common import accounts, tasks
from berth.agent.runtimes.common.members import Role, members_of
from berth.agent.runtimes.gvisor.checkpoint import compatibility, durable
from berth.agent.runtimes.gvisor.releases.runsc import Releases, Runsc
from berth.agent.runtimes.gvisor.rootfs.bundle import OWN_KEY, Recipe, key_of
from berth.agent.runtimes.gvisor.rootfs.host_files import Dependencies, HostFilePool, dependencies_of, is_essential
from berth.agent.runtimes.gvisor.rootfs.host_image import host_image, host_image_for
from berth.agent.runtimes.gvisor.rootfs.images import Image, OciImages
from berth.model.api.status import Reason
from berth.model.attempts import Launch, Snapshot
from berth.model.errors import BerthError
from berth.model.spec.tasks import HOST_IMAGE, RuntimeName
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread


class Recipes:
    def __init__(
        self, images: OciImages, releases: Releases, snapshots: SnapshotFolder, host_files: HostFilePool
    ) -> None:
        self._images, self._releases, self._snapshots = images, releases, snapshots
        self._host_files = host_files

    async def to_start(self, launch: Launch) -> Recipe:
        try:
            runsc = self._releases.current()
        except BerthError as error:
            raise HostError(error.message) from error
        return await self._recipe(launch, launch.actor.image if launch.actor else "", runsc)

    async def to_restore(self, launch: Launch, snapshot: Snapshot) -> Recipe:
        needs = snapshot.needs
        tasks.check_runtime(snapshot, RuntimeName.GVISOR)
        with tasks.reading(snapshot):
            folder_only = durable.ARCHIVE in self._snapshots.check_sizes(snapshot.id, is_essential).files
        if folder_only != bool(launch.task.durable):
            holds, has = ("only a durable folder", "none") if folder_only else ("memory", "a durable folder")
            raise tasks.unfit(snapshot, f"it holds {holds}, and the task has {has}")
        if folder_only:
            return await self.to_start(launch)
        compatibility.check_architecture(snapshot)
        if not (runsc := self._releases.matching(needs.runtime_version)):
            raise HostError(f"Snapshot {snapshot.id} needs runsc {needs.runtime_version}, which this node lacks.")
        try:
            recipe = await self._recipe(launch, needs.image, runsc)
        except HostError as error:
            if error.reason is not Reason.START_FAILED:
                raise
            raise tasks.unfit(snapshot, f"its image is gone. {str(error).rstrip('.')}") from error
        if all(each.image.digest for each in recipe.containers):
            return recipe
        try:
            return await self._on_this_host(recipe, snapshot, golden=bool(launch.actor and launch.actor.golden))
        except HostError:
            await self.check_contents(snapshot)  # It may be the list of files that is damaged.
            raise

    async def _on_this_host(self, recipe: Recipe, snapshot: Snapshot, *, golden: bool) -> Recipe:
        """With the snapshot's copies in place of the host's files that have changed since."""
        folder = self._snapshots.folder(snapshot.id)
        compatibility.check_stamps(snapshot, folder, on_host=not recipe.image.digest)
        dependencies = dependencies_of(folder)

        async def completed(container: Recipe) -> Recipe:
            if not (lacking := dependencies.get(container.key, Dependencies()).lacking_in(container.image)):
                return container
            if golden:  # It is taken again, or new actors would never get the host's security updates.
                raise compatibility.host_has_changed(
                    snapshot, [*(file.path for file in lacking.files), *lacking.folders]
                )
            with tasks.reading(snapshot):
                stand_ins = await in_thread(lambda: self._host_files.stand_ins(snapshot.id, lacking))
            return dataclasses.replace(container, stand_ins=stand_ins)

        return dataclasses.replace(
            await completed(recipe), others=tuple([await completed(each) for each in recipe.others])
        )

    async def check_contents(self, snapshot: Snapshot) -> None:
        """A copy of a host's file is checked only when it is used."""
        with tasks.reading(snapshot):
            await in_thread(lambda: self._snapshots.check_contents(snapshot.id, is_essential))

    async def image(self, launch: Launch, pinned: str) -> Image:
        task = launch.task
        reference, user = task.image or HOST_IMAGE, task.user
        if reference == HOST_IMAGE:
            image = host_image_for(await in_thread(lambda: accounts.on_host(user))) if user else host_image()
        else:
            entrypoint = bool(task.args and not task.command)
            image = await self._images.get(reference, pinned, launch.secrets.registry, entrypoint=entrypoint)
            image = image.run_as(accounts.in_image(user, Path(image.borrowed["/"]))) if user else image
        return replace(image, working_folder=task.working_folder) if task.working_folder else image

    async def _recipe(self, launch: Launch, needed: str, runsc: Runsc) -> Recipe:
        pins = compatibility.images_in(needed)
        recipe = Recipe.of(launch, await self.image(launch, pins[OWN_KEY]), runsc)
        if not launch.task.others:
            return recipe
        others, digests = [], {launch.task.image: recipe.image.digest}
        for member in members_of(launch):
            if member.role is not Role.OWN:
                reference = member.launch.task.image
                image = await self.image(member.launch, pins.get(key_of(member)) or digests.get(reference, ""))
                digests[reference] = image.digest
                others.append((member, image))
        return recipe.with_others(others)
