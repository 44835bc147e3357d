"""Many actors on stand-in nodes, woken and suspended in waves, and the CPU time that this costs a server."""

import asyncio
import random
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable
from typing import TypeVar

from benchmarks.harness.cluster import NEVER_IDLE, Cluster, document
from benchmarks.harness.processes import TIMEOUT_S
from benchmarks.harness.results import Failure
from benchmarks.harness.standins import Fleet
from benchmarks.harness.usage import cpu_s
from berth.client import Json
from berth.model.attempts import Launch
from berth.model.link.messages import NodeInfo
from berth.model.names import DEFAULT_NAMESPACE

T = TypeVar("T")

DOCUMENTS_PER_APPLY = 250
TEMPLATE = "crowd"


class Census:
    """Counts the tasks on the nodes."""

    def __init__(self) -> None:
        self.running = self.successes = 0

    def began(self, launch: Launch, node: NodeInfo) -> None:
        self.running += 1

    def ended(self, launch: Launch) -> None:
        self.running -= 1

    def succeeded(self, launch: Launch) -> None:
        self.successes += 1


class Crowd:
    """Actors of the default pool, which has no size of its own."""

    def __init__(self, berth: Cluster, fleet: Fleet, count: int, at_once: int) -> None:
        self.names = [f"a{number}" for number in range(count)]
        self._berth, self._fleet, self._at_once = berth, fleet, at_once
        self._random = random.Random(0)

    async def create(self) -> None:
        """Each is left suspended, with a snapshot of its own."""
        task = {"runtime": "process", "command": ["true"]}
        await apply_all(self._berth, [document("ActorTemplate", TEMPLATE, {"task": task, "idle": NEVER_IDLE})])
        await asyncio.to_thread(self._berth.client.wait, "template", TEMPLATE, "Ready")
        await apply_all(self._berth, [document("Actor", name, {"template": TEMPLATE}) for name in self.names])
        await self.wake()
        await self.suspend()

    async def wake(self) -> None:
        """Each by a request that enters at a node picked at random."""
        await in_parallel(lambda host: self._random.choice(self._fleet.nodes).wake(host), self._hosts(), self._at_once)

    async def suspend(self) -> None:
        awake = [self._fleet.awake[host] for host in self._hosts()]
        await in_parallel(lambda each: each[0].suspend(each[1].attempt), awake, self._at_once)

    async def check(self) -> None:
        actors = await asyncio.to_thread(self._berth.client.list, "actor")
        found = Counter((actor["status"]["state"], actor["status"]["rollbacks"]) for actor in actors)
        if found != {("Suspended", 0): len(self.names)}:
            raise Failure(f"All actors should be suspended, with no rollback, and the API lists {dict(found)}.")

    def _hosts(self) -> list[str]:
        return [f"{name}.{DEFAULT_NAMESPACE}" for name in self.names]


async def server_cpu_s(berth: Cluster, work: Awaitable[None]) -> float:
    """User and system time of all the server's threads, until what the work changed is committed."""
    before_s = cpu_s(berth.pid)
    await work
    await asyncio.to_thread(berth.client.status)
    return cpu_s(berth.pid) - before_s


async def apply_all(berth: Cluster, documents: list[Json], per_apply: int = DOCUMENTS_PER_APPLY) -> None:
    for first in range(0, len(documents), per_apply):
        await asyncio.to_thread(berth.client.apply, documents[first : first + per_apply])


async def in_parallel(act: Callable[[T], Awaitable[object]], items: Iterable[T], at_once: int) -> None:
    left = iter(items)

    async def work() -> None:
        for item in left:
            try:
                async with asyncio.timeout(TIMEOUT_S):
                    await act(item)
            except TimeoutError:
                raise Failure(f"An operation has not finished after {TIMEOUT_S} s.") from None

    await asyncio.gather(*(work() for _ in range(at_once)))
