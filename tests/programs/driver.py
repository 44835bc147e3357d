"""Takes one actor of a program through cycles. Each is an interruption, and then the same checks."""

import asyncio
import copy
import inspect
import itertools
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from berth import connect_async
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.client.location import local_token
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.machine import kill_each
from tests.e2e.harness.waiting import PATIENCE_S
from tests.programs import outside
from tests.programs.activity import is_at_rest
from tests.programs.ledger import Ledger

WRITERS = 2
PAUSE_S = 0.02
"""Between a busy client's requests, so that several programs can share two cores."""
START_TIMEOUT_S = 120
"""As long as Berth gives a program to start. Several do so at once."""
CYCLE_TIMEOUT_S = 5 * PATIENCE_S


async def until(ask, wanted=True):
    """Wait for a function, plain or asynchronous, to give this value."""
    answer = "no answer"
    with suppress(TimeoutError):
        async with asyncio.timeout(PATIENCE_S):
            while True:
                asked = ask()
                answer = await asked if inspect.isawaitable(asked) else asked
                if answer == wanted:
                    return
                await asyncio.sleep(0.05)
    raise AssertionError(f"{ask.__name__} gave {answer}, and not {wanted}, for {PATIENCE_S} s")


def connect(cluster):
    return connect_async(cluster.api_url, local_token(cluster.node.folder))


async def create_actor(cluster, sdk, program, name, **spec):
    """Its template has the default settings, but for `spec`. The actor may call the peer, and nothing else."""
    cluster.apply(manifests.document("Quota", "limits", {"privateNetworks": [f"{outside.HOST}/32"]}))
    cluster.apply(manifests.document("ActorTemplate", "program", {"task": program.task(), **spec}))
    await sdk.wait("template", "program", "Ready", timeout_s=START_TIMEOUT_S)
    actor = await sdk.actors.create(name, template="program", outbound=[f"{outside.HOST}/32"])
    await actor.resume(timeout_s=START_TIMEOUT_S)
    return actor


class Connections:
    """Some clients of one actor, and the requests that they keep making."""

    def __init__(self, new_client):
        self._new_client, self._stack, self._load = new_client, AsyncExitStack(), []

    async def open(self):
        return await self._new_client().open(self._stack)

    async def keep_busy(self, request):
        """Another client repeats this until it fails. Returns once it has worked."""
        await request(client := await self.open())

        async def repeat():
            while self._load:  # Some clients swallow a cancellation.
                await request(client)
                await asyncio.sleep(PAUSE_S)

        self._load.append(asyncio.create_task(repeat()))

    async def rest(self, *, strictly=False):
        """`strictly`: each request is seen to its end, and none may have failed."""
        load, self._load = self._load, []
        for task in () if strictly else load:
            task.cancel()
        await asyncio.gather(*load, return_exceptions=not strictly)

    async def close(self):
        await self.rest()
        await self._stack.aclose()


class Driver:
    def __init__(self, cluster, program, library, peer):
        self._cluster, self._program, self._library, self._peer = cluster, program, library, peer
        self._names = (f"{program.name()}-{number}" for number in itertools.count())
        self._name = next(self._names)
        self._ledger, self._connections = Ledger(), Connections(self._new_client)
        self._old_calls = set()
        self._rollbacks = 0
        self._sdk = connect(cluster)

    @classmethod
    @asynccontextmanager
    async def started(cls, cluster, site, program, **spec):
        with outside.serving(site, program.peer) as peer:
            async with program.library() as library:
                driver = cls(cluster, program, library, peer)
                try:
                    async with asyncio.timeout(CYCLE_TIMEOUT_S):
                        await driver._start(spec)
                    yield driver
                except BaseException:
                    driver._report()
                    raise
                finally:
                    await driver._connections.close()
                    await driver._sdk.close()

    async def _start(self, spec):
        self._cluster.apply(manifests.pool("default", workers=1))
        await create_actor(self._cluster, self._sdk, self._program, self._name, **spec)
        self.client = await self._connections.open()
        await self.client.set_up()
        await self._check()

    async def cycle(self, interruption, *, loaded):
        """It begins and ends with one client connected, and the program connected to its peer."""
        print(f"{self._name}: {interruption.__name__}, {'under load' if loaded else 'idle'}", flush=True)
        async with asyncio.timeout(CYCLE_TIMEOUT_S):
            self._old_calls = self._peer.callers()
            if loaded:
                requests = [self._ledger.write] * WRITERS + [self._program.call_out]
                await asyncio.gather(*map(self._connections.keep_busy, requests))
            await interruption(self)
            await self._wake()

    async def check_every_entry(self):
        await self._ledger.check(self.client, start=0)

    # The interruptions.

    async def suspend(self):
        await self._sdk.suspend(self._name)
        await self._check_asleep()

    async def evict(self):
        """Another actor wants the worker. It gets it the moment that the clients, who keep the program busy, leave."""
        self._cluster.apply(manifests.template("process", "rival"))
        rival = self._cluster.actor("rival", "rival")
        answer = asyncio.create_task(asyncio.to_thread(rival.ask))
        await until(lambda: rival.state, "Pending")
        await self._connections.close()
        await answer
        await self._check_asleep()

    async def drain(self):
        """An eviction that does not wait for clients."""
        await self._sdk.drain(self._cluster.node.name)
        await self._check_asleep()
        await self._sdk.uncordon(self._cluster.node.name)

    async def fork(self):
        """The original is checked and deleted, and the fork takes its place."""
        twin = await self._sdk.actors.named(self._name).fork(next(self._names))
        await self._connections.rest()
        as_forked = copy.deepcopy(self._ledger)
        await self._wake()
        await self._connections.close()
        self._old_calls = self._peer.callers()
        await self._sdk.delete("actor", self._name)
        await self._sdk.wait("actor", self._name, "deleted")
        self._name, self._ledger = twin.name, as_forked

    async def down(self):
        node = self._cluster.node
        await asyncio.to_thread(node.run, "down")
        assert (node.process.wait(PATIENCE_S), node.leftovers()) == (0, [])
        node.start()
        await self._sdk.close()
        self._sdk = connect(self._cluster)
        await self._check_asleep()

    async def crash(self):
        """Once all its writes are saved, which must have cost it no connection. An old gVisor cannot do that."""
        await self._connections.rest(strictly=True)
        if not find_runsc().saves_open_connections:
            await until(lambda: "would cut" in (self._actor.status.get("saveProblem") or ""))
            assert (await self.client.call_out(), self._peer.callers()) == (True, self._old_calls)
            await self.suspend()
            return
        await asyncio.to_thread(self._actor.until_saved, 4 * PATIENCE_S)  # One long pause delays the next.
        assert (await self.client.call_out(), self._peer.callers()) == (True, self._old_calls)
        kill_each(self._cluster.node.processes(self._actor.attempt))
        self._rollbacks += 1
        await until(lambda: self._actor.state, "Suspended")

    # The checks.

    async def _check_asleep(self):
        assert self._actor.state == "Suspended"
        await until(self._peer.callers, set())

    async def _wake(self):
        """The old clients stay until the end, so that it is not they who tell the program that they are gone."""
        old, self._connections = self._connections, Connections(self._new_client)
        try:
            await old.rest()
            self.client = await self._connections.open()
            await self._check()
        finally:
            await old.close()

    async def _check(self):
        await until(self.client.clients, 1)
        await until(self._has_called_again)
        await until(self.client.call_out)
        await self._ledger.write(self.client)
        await self._ledger.check(self.client)
        await until(self._is_at_rest)
        status = self._actor.status
        assert (status["state"], status["rollbacks"]) == ("Running", self._rollbacks), status

    def _has_called_again(self):
        calls = self._peer.callers()
        return len(calls) == 1 and calls.isdisjoint(self._old_calls)

    async def _is_at_rest(self):
        return await is_at_rest(self._actor)

    def _report(self):
        """pytest shows this if the test has failed."""
        if self._cluster.node.running:
            for command in (["why"], ["logs", "--tail=40"]):
                print(self._cluster.follow(*command, "actor", self._name).stdout.read())

    @property
    def _actor(self):
        return Actor(self._cluster, self._name)

    def _new_client(self):
        return self._program(self._sdk.actors.named(self._name), self._library)
