"""A real server in this process, with clients and nodes that reach it over loopback."""

import asyncio
import ssl
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import replace

import pytest
from msgspec import structs

from berth.agent.link.credentials import Credentials
from berth.agent.link.uplink import JoinSettings, Uplink
from berth.agent.machine.events import FrameArrived, LinkOpened
from berth.client import Client
from berth.model.attempts import Address
from berth.model.link.messages import Hello, NodeFrame, NodeInfo, Orders, Welcome
from berth.model.runtimes import RuntimeName
from berth.net.addresses import ServerAddress
from berth.server.app import ServerSettings, running_server


async def until(condition):
    async with asyncio.timeout(30):
        while not (found := condition()):  # noqa: ASYNC110
            await asyncio.sleep(0.005)
    return found


def job(name="j", namespace="default", **task):
    spec = {"task": {"runtime": "gvisor", "command": ["true"], **task}}
    return {"apiVersion": "berth/v1", "kind": "Job", "metadata": {"name": name, "namespace": namespace}, "spec": spec}


def secret(name="db", **data):
    return {"apiVersion": "berth/v1", "kind": "Secret", "metadata": {"name": name}, "spec": {"data": data}}


class User:
    """The real client, which blocks, on a thread."""

    def __init__(self, server, token):
        self.blocking = Client([server], token)

    def __getattr__(self, method):
        return lambda *args, **options: asyncio.to_thread(getattr(self.blocking, method), *args, **options)


class Node:
    """A real uplink. In place of a machine it has a list of what the machine would be told."""

    def __init__(self, folder, name, server, token, installation, cluster=None, **info):
        folder.mkdir(exist_ok=True)
        self.folder, self.credentials, self.told = folder, Credentials(folder), []
        usual = NodeInfo(
            name=name,
            installation=installation,
            capacity={"cpu": 8000, "memory": 2**34, "tasks": 10},
            runtimes=frozenset(RuntimeName),
            peer=Address("", 4000),
        )
        self.info = structs.replace(usual, **info.get("claiming", {}))
        settings = JoinSettings(
            name=name,
            installation=installation,
            cluster=lambda: cluster,
            servers=[ServerAddress.parse(server)],
            credentials=self.credentials,
            join_token=token,
        )
        self.uplink = Uplink(settings, self._tell, None)
        self.running = asyncio.create_task(self.uplink.run())

    def _tell(self, event):
        self.told.append(event)
        if isinstance(event, LinkOpened):
            self.uplink.send(NodeFrame(1, Hello(self.info, cluster=None, era="", revision=0, stamp=0.0, reports=[])))

    def heard(self, sort):
        messages = (event.frame.message for event in self.told if isinstance(event, FrameArrived))
        return [message for message in messages if isinstance(message, sort)]

    def launches(self):
        batches = [welcome.everything for welcome in self.heard(Welcome)] + self.heard(Orders)
        return [order.launch for batch in batches for order in batch.orders if order.launch]

    async def welcomed(self, times=1):
        await until(lambda: len(self.heard(Welcome)) >= times or self.running.done())
        if self.running.done():
            self.running.result()
        return self

    async def stop(self):
        self.running.cancel()
        await asyncio.gather(self.running, return_exceptions=True)


class Rig:
    def __init__(self, folder, stack):
        self.folder, self._stack, self._serving = folder / "server", stack, None
        self.settings = ServerSettings(folder=self.folder, port=0, lease_s=60)

    async def start(self, **settings):
        """Starts the server or, on the same port, starts it again."""
        await self.stop()
        self.settings, started = replace(self.settings, **settings), asyncio.Future()
        self.settings.folder.mkdir(exist_ok=True)

        async def serve():
            async with asyncio.TaskGroup() as tasks, running_server(self.settings, tasks) as context:
                started.set_result(context)
                await asyncio.Future()

        self._serving = asyncio.create_task(serve())
        await asyncio.wait([started, self._serving], return_when=asyncio.FIRST_COMPLETED)
        if self._serving.done():
            raise self._serving.exception().exceptions[0]
        self.context = started.result()
        self.port = ServerAddress.parse(self.context.local_address).port
        self.address, self.settings = f"127.0.0.1:{self.port}", replace(self.settings, port=self.port)
        self.admin = self.user(self.admin_token)

    async def stop(self):
        if self._serving:
            self._serving.cancel()
            await asyncio.gather(self._serving, return_exceptions=True)

    @property
    def admin_token(self):
        return (self.settings.folder / "admin.token").read_text().strip()

    def user(self, token, server=None):
        user = User(server or self.address, token)
        self._stack.callback(user.blocking.close)
        return user

    async def token(self, role, **options):
        return (await self.admin.create_token(role, **options))["token"]

    def node(self, name, token="", installation="aa", **options):
        node = Node(self.folder.parent / f"{name}-{installation}", name, self.address, token, installation, **options)
        self._stack.push_async_callback(node.stop)
        return node

    async def joined(self, name, **options):
        return await self.node(name, await self.token("agent"), **options).welcomed()


@pytest.fixture
async def rig(tmp_path):
    async with AsyncExitStack() as stack:
        rig = Rig(tmp_path, stack)
        stack.push_async_callback(rig.stop)
        await rig.start()
        yield rig


@asynccontextmanager
async def listening(context, reply=b"hello"):
    """A TLS server that answers what it is sent. Gives its port, and a list of all that it has been sent."""
    received = []

    async def answer(reader, writer):
        received.append(await reader.read(65536))
        writer.write(reply)
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0, ssl=context) as server:
        yield server.sockets[0].getsockname()[1], received


async def exchange(port, context, name=None, request=b"hi"):
    reader, writer = await asyncio.open_connection("127.0.0.1", port, ssl=context, server_hostname=name)
    try:
        writer.write(request)
        return await reader.read(65536)
    finally:
        writer.close()


def trusting(path):
    context = ssl.create_default_context(cafile=path)
    context.verify_flags |= ssl.VERIFY_X509_STRICT
    return context
