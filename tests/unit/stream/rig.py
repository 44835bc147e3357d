"""Real workers, on real sockets, in the test's own event loop. The test plays the server and the router."""

import asyncio
import json
import socket
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count

import aiohttp

from berth.model.api.streams import Counters, Discovery, StageWorkers, VersionWorkers, WorkerAddress
from berth.stream.worker.app import Worker
from berth.stream.worker.identity import WorkerIdentity

KEY = "ab" * 32
PATIENCE_S = 30


async def eventually(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not (value := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return value


class Rig(AsyncExitStack):
    def __init__(self):
        super().__init__()
        self.http = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE_S))
        self.push_async_callback(self.http.close)
        self.attempts = count()
        self.versions = defaultdict(list)
        self._watchers = defaultdict(list)

    async def start(self, pipeline, name="logs", generation=1):
        version = Version(self, pipeline, name, generation)
        self.versions[name].append(version)
        for stage in pipeline.stages:
            for index in range(stage.workers):
                await version.launch(stage.name, index)
        version.serving, self.versions[name] = True, [version]
        self.announce(name)
        return version

    async def watch(self, name, namespace, see):
        self._watchers[name].append(see)
        asyncio.get_running_loop().call_soon(self.announce, name)

    def announce(self, name):
        view = Discovery(versions=[version.view for version in self.versions[name]])
        for see in self._watchers[name]:
            see(view)

    def forget(self, worker):
        for name, watchers in self._watchers.items():
            self._watchers[name] = [see for see in watchers if see.__self__ not in (worker, worker._input)]


class Version:
    def __init__(self, rig, pipeline, name, generation):
        self.rig, self.pipeline, self.name, self.generation = rig, pipeline, name, generation
        self.serving = False
        self.sizes = {stage.name: stage.workers for stage in pipeline.stages}
        self.listed, self.done, self.all = {}, set(), []

    def __getitem__(self, place):
        return self.listed[place]

    @property
    def last(self):
        return self[self.pipeline.stages[-1].name, 0]

    @property
    def view(self):
        stages = [
            StageWorkers(
                name=name,
                size=size,
                done=[index for stage, index in self.done if stage == name],
                workers=[member.address for (stage, _), member in self.listed.items() if stage == name],
            )
            for name, size in self.sizes.items()
        ]
        return VersionWorkers(generation=self.generation, serving=self.serving, stages=stages)

    def counters(self, stage=None):
        return sum((each.worker.stats.counters for each in self.all if stage in (None, each.me.stage)), Counters())

    async def launch(self, stage, index):
        member = Member(self, stage, index)
        self.all.append(member)
        self.rig.push_async_callback(member.kill)
        await member.come_up()
        self.listed[stage, index] = member
        self.rig.announce(self.name)
        return member

    async def scale(self, stage, size):
        before, self.sizes[stage] = self.sizes[stage], size
        for index in range(before, size):
            await self.launch(stage, index)
        await self.stop(*(self[stage, index] for index in range(size, before)))

    def unlist(self, member):
        self.listed = {place: each for place, each in self.listed.items() if each is not member}
        self.rig.announce(self.name)

    async def stop(self, *members):
        for member in members:
            member.stopped = True
            self.unlist(member)
            member.worker.stop()
        await self.ended(*members)

    async def ended(self, *members):
        await asyncio.wait_for(asyncio.gather(*(member.task for member in members)), PATIENCE_S)


class Member:
    def __init__(self, version, stage, index):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.version, self.rig, self.url, self.stopped = version, version.rig, f"http://127.0.0.1:{port}", False
        self.me = WorkerIdentity(
            stream=version.name,
            namespace="default",
            generation=version.generation,
            stage=stage,
            index=index,
            attempt=f"a{next(self.rig.attempts)}",
            host="127.0.0.1",
            port=port,
            parameters={},
            key=KEY,
        )
        self.worker = Worker(version.pipeline, self.me, self.rig.watch)
        self.task = asyncio.create_task(self._live())

    async def _live(self):
        try:
            await self.worker.run()
        finally:
            self.rig.forget(self.worker)
        if not self.stopped:
            self.version.done.add((self.me.stage, self.me.index))
            self.version.unlist(self)

    async def come_up(self):
        await eventually(lambda: any(see.__self__ is self.worker for see in self.rig._watchers[self.me.stream]))
        me, data_port = self.me, (await self.heartbeat())[1]["dataPort"]
        self.address = WorkerAddress(
            index=me.index, attempt=me.attempt, node="n1", host=me.host, port=me.port, data_port=data_port
        )

    async def kill(self):
        self.task.cancel()
        await asyncio.wait([self.task])

    async def request(self, method, path, **options):
        async with self.rig.http.request(method, self.url + path, **options) as response:
            return response.status, await response.json()

    async def heartbeat(self):
        return await self.request("GET", "/berth/heartbeat")

    async def push(self, events):
        return (await self.request("POST", "/events", json=list(events)))[1]

    async def subscribe(self, **query):
        response = await self.rig.enter_async_context(self.rig.http.get(self.url, params=query))
        assert await response.content.readuntil(b"\n\n") == b": subscribed\n\n"
        return Subscriber(response)


class Subscriber:
    def __init__(self, response):
        self.response, self.lost, self._events, self._rest = response, 0, [], b""

    async def take(self, wanted=None):
        """So many events, or else all until the connection ends."""
        while (wanted is None or len(self._events) < wanted) and (chunk := await self.response.content.readany()):
            *records, self._rest = (self._rest + chunk).split(b"\n\n")
            for record in records:
                if record.startswith(b"event: lost"):
                    self.lost += json.loads(record.partition(b"data:")[2])["count"]
                elif record.startswith(b"data:"):
                    self._events.append(json.loads(record[5:]))
        taken = self._events[:wanted]
        del self._events[:wanted]
        return taken
