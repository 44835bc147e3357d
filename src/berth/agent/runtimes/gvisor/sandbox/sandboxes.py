"""Every sandbox that the runtime answers for, by its number: spares, warm instances and the half built too."""

from collections.abc import Iterator
from functools import partial

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import names_in, read_record
from berth.agent.linux.groups import soon
from berth.agent.linux.network import Network, numbers_in_use
from berth.agent.runtimes.base import HostError, Site
from berth.agent.runtimes.common.cpu_assignment import Pinner
from berth.agent.runtimes.gvisor.checkpoint import durable
from berth.agent.runtimes.gvisor.egress.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.releases.runsc import Releases, Runsc
from berth.agent.runtimes.gvisor.rootfs.bundle import Recipe
from berth.agent.runtimes.gvisor.sandbox.guest import SandboxGuest
from berth.agent.runtimes.gvisor.sandbox.records import Record, name_prefix, sandboxes_folder
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.agent.runtimes.gvisor.start.recipes import Recipes
from berth.model.attempts import Launch
from berth.model.timeouts import stretched

_LINK_REMOVAL_TIMEOUT_S = stretched(5)


class Sandboxes:
    def __init__(
        self,
        site: Site,
        cgroups: Cgroup,
        pinner: Pinner,
        forbidden: ForbiddenHosts,
        recipes: Recipes,
        releases: Releases,
    ) -> None:
        self._site, self._cgroups, self._pinner, self._forbidden = site, cgroups, pinner, forbidden
        self._recipes, self._releases = recipes, releases
        self._all: dict[str, Sandbox] = {}
        self._guests: dict[str, SandboxGuest] = {}

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(self._all.values())

    def new(self, recipe: Recipe) -> Sandbox:
        """One that is yet to be built."""
        while (number := Network.at_random(self._site.installation).number) in self._all:
            pass
        record = Record(
            cgroup=self._cgroup_of(number),
            runsc_version=recipe.runsc.version,
            image_digest=recipe.image.digest,
            other_images={each.key: each.image.digest for each in recipe.others if each.image.digest},
            pinned=bool(recipe.task.cpu_pools),
        )
        return self._add(number, record)

    def recover(self) -> None:
        """Take on those that an earlier agent has left."""
        folder = sandboxes_folder(self._site)
        for number in names_in(folder) | self._cgroups.children(name_prefix(self._site)):
            record = read_record(folder / number / "record.json", Record)
            self._add(number, record or Record(cgroup=self._cgroup_of(number)))

    def attach_guest(self, sandbox: Sandbox, launch: Launch) -> SandboxGuest | None:
        """Only an actor has one."""
        if launch.actor:
            image = partial(self._recipes.image, launch, sandbox.record.image_digest)
            runsc = partial(self.runsc_of, sandbox)
            self._guests[sandbox.number] = SandboxGuest(sandbox, image, runsc, passive=launch.task.passive)
        return self.guest_of(sandbox)

    def guest_of(self, sandbox: Sandbox) -> SandboxGuest | None:
        return self._guests.get(sandbox.number)

    def runsc_of(self, sandbox: Sandbox) -> Runsc:
        if runsc := self._releases.matching(sandbox.record.runsc_version):
            return runsc
        raise HostError(f"The sandbox needs runsc {sandbox.record.runsc_version}, which is no longer installed.")

    async def destroy(self, sandbox: Sandbox) -> None:
        if guest := self.guest_of(sandbox):
            await guest.close()
        await durable.remove(sandbox)
        await sandbox.destroy()
        self.forget(sandbox)

    def forget(self, sandbox: Sandbox) -> None:
        """If anything of it is left, that now counts as leaked."""
        self._all.pop(sandbox.number, None)
        self._guests.pop(sandbox.number, None)

    async def leaks(self) -> list[str]:
        """What the host has under this installation's names that is no sandbox's."""
        links = await self._lingering_links()
        folder, prefix, known = sandboxes_folder(self._site), name_prefix(self._site), self._all.keys()
        leaked = [f"folder {folder / number}" for number in names_in(folder) - known]
        leaked += [f"cgroup {prefix}{number}" for number in self._cgroups.children(prefix) - known]
        return sorted(leaked + [f"link {Network(self._site.installation, number).link}" for number in links])

    async def close(self) -> None:
        """Leave them to the next agent."""
        await self._lingering_links()
        for guest in self._guests.values():
            await guest.close()
        for sandbox in self:
            sandbox.close()

    def _add(self, number: str, record: Record) -> Sandbox:
        self._all[number] = Sandbox(self._site, number, record, self._pinner, self._forbidden)
        return self._all[number]

    def _cgroup_of(self, number: str) -> Cgroup:
        return self._cgroups.child(name_prefix(self._site) + number)

    async def _lingering_links(self) -> set[str]:
        """The links that outlast their sandboxes by more than the moment that the kernel needs."""
        ownerless = numbers_in_use(self._site.installation) - self._all.keys()

        def left() -> set[str]:
            return ownerless & numbers_in_use(self._site.installation)

        await soon(lambda: not left(), _LINK_REMOVAL_TIMEOUT_S)
        return left()
