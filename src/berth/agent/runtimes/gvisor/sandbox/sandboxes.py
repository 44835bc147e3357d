"""Every sandbox that the runtime answers for, by its number: spares, warm instances and the half built too."""

import asyncio
import logging
from collections.abc import Iterator

from berth.agent.linux.disk import names_in, read_record
from berth.agent.linux.groups import poll_until
from berth.agent.runtimes.gvisor.bundle.spec import SandboxSpec
from berth.agent.runtimes.gvisor.network.namespace import Network, numbers_in_use
from berth.agent.runtimes.gvisor.sandbox.sandbox import Record, Sandbox, Shared, sandboxes_folder
from berth.model.spec.tasks import Outbound
from berth.model.timeouts import stretched
from berth.system.cancellation import TaskSet

_LINK_REMOVAL_TIMEOUT_S = stretched(5)

logger = logging.getLogger(__name__)


class Sandboxes:
    def __init__(self, shared: Shared) -> None:
        self._shared, self._cgroups = shared, shared.cgroups
        self._installation, self.folder = shared.home.installation, sandboxes_folder(shared.home)
        self._prefix = f"berth-{self._installation}-gvisor-"
        self._all: dict[str, Sandbox] = {}
        self.discards = TaskSet(logger)

    def __iter__(self) -> Iterator[Sandbox]:
        return iter(self._all.values())

    def new(self, spec: SandboxSpec) -> Sandbox:
        """One that is yet to be built."""
        while (number := Network.at_random(self._installation).number) in self._all:
            pass
        record = Record(
            cgroup=self._cgroups.place(self._prefix + number, spec.namespace),
            runsc_version=spec.runsc.version,
            image_digest=spec.image.digest,
            other_images={each.key: each.image.digest for each in spec.others if each.image.digest},
            layers={each.key: each.image.layer for each in spec.containers if each.image.layer},
            pinned=bool(spec.task.cpu_pools),
            layer_in_memory=spec.layer_in_memory,
            address=spec.address,
            has_gateway=spec.caller is not None,
        )
        return self._add(number, record)

    async def build_unclaimed(self, spec: SandboxSpec) -> Sandbox:
        sandbox = self.new(spec)
        try:
            await sandbox.build(spec, None)
        except BaseException:
            self.discard(sandbox)
            raise
        return sandbox

    async def build_spare(self, spec: SandboxSpec, outbound: Outbound) -> Sandbox:
        sandbox = await self.build_unclaimed(spec)
        sandbox.prepare_network(outbound)
        return sandbox

    def recover(self) -> None:
        """Take on those that an earlier agent has left."""
        for number in names_in(self.folder) | self._cgroups.names(self._prefix):
            record = read_record(self.folder / number / "record.json", Record)
            self._add(number, record or Record(cgroup=self._cgroups.locate(self._prefix + number)))

    async def destroy(self, sandbox: Sandbox) -> None:
        await sandbox.destroy()
        self._all.pop(sandbox.number, None)

    def discard(self, sandbox: Sandbox, after: asyncio.Task[None] | None = None) -> None:
        """Destroy a sandbox that has no attempt, in the background. If that fails, what is left counts as leaked."""

        async def destroy() -> None:
            try:
                if after:
                    await asyncio.wait([after])
                await sandbox.destroy()
            except OSError as error:
                logger.warning("The spare sandbox %s could not be removed: %s", sandbox.number, error)
            finally:
                self._all.pop(sandbox.number, None)

        self.discards.start(destroy())

    async def leaks(self) -> list[str]:
        """What the host has under this installation's names that is no sandbox's."""
        links, known = await self._lingering_links(), self._all.keys()
        leaked = [f"folder {self.folder / number}" for number in names_in(self.folder) - known]
        leaked += [f"cgroup {self._prefix}{number}" for number in self._cgroups.names(self._prefix) - known]
        return sorted(leaked + [f"link {Network(self._installation, number).link}" for number in links])

    async def close(self) -> None:
        """Leave them to the next agent."""
        await self._lingering_links()
        for sandbox in list(self):
            await sandbox.close()

    def _add(self, number: str, record: Record) -> Sandbox:
        self._all[number] = Sandbox(number, self._prefix + number, record, self._shared)
        return self._all[number]

    async def _lingering_links(self) -> set[str]:
        """The links that outlast their sandboxes by more than the moment that the kernel needs."""
        ownerless = numbers_in_use(self._installation) - self._all.keys()
        await poll_until(lambda: ownerless.isdisjoint(numbers_in_use(self._installation)), _LINK_REMOVAL_TIMEOUT_S)
        return ownerless & numbers_in_use(self._installation)
