"""A router on loopback, with a stand-in for the agent and peers that a test drives byte by byte."""

import asyncio
import json
import socket
import threading
from contextlib import AsyncExitStack
from dataclasses import dataclass

import aiohttp
import pytest
from aiohttp import web

from berth.model.attempts import Address
from berth.model.guards import Guard
from berth.model.link.messages import Endpoint
from berth.net.sockets import reset
from berth.router.limits import Limits
from berth.router.routing.table import RouteTable
from berth.router.server import Router

HOST = "c1.default"
OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok"
PATIENCE_S = 20
PUBLIC = Guard()


def limits(**bounds):
    return pytest.mark.parametrize("rig", [bounds], indirect=True, ids=[""])


def request(line="GET /", *fields, host=HOST, version="1.1", body=b""):
    lines = [f"{line} HTTP/{version}", f"Host: {host}.localhost:7401", *fields, "", ""]
    return "\r\n".join(lines).encode() + body


async def until(condition):
    async with asyncio.timeout(PATIENCE_S):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


@dataclass
class Message:
    line: str
    fields: dict
    body: bytes = b""
    trailers: bytes = b""

    @property
    def status(self):
        return int(self.line.split()[1])

    @property
    def error(self):
        return self.status, json.loads(self.body)["reason"]


class Peer:
    """One end of a connection: a client's, or a program's."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer
        self.send = writer.write
        self.close = writer.close

    def reset(self):
        reset(self.writer.transport)

    async def read(self, count):
        return await asyncio.wait_for(self.reader.readexactly(count), PATIENCE_S)

    async def rest(self):
        return await asyncio.wait_for(self.reader.read(), PATIENCE_S)

    async def through(self, end):
        return await asyncio.wait_for(self.reader.readuntil(end), PATIENCE_S)

    async def head(self):
        line, *fields = (await self.through(b"\r\n\r\n")).decode().split("\r\n")[:-2]
        return Message(line, {name.lower(): value for name, value in (f.split(": ", 1) for f in fields)})

    async def message(self):
        message = await self.head()
        if "transfer-encoding" not in message.fields:
            message.body = await self.read(int(message.fields.get("content-length", 0)))
            return message
        while size := int(await self.through(b"\r\n"), 16):
            message.body += (await self.read(size + 2))[:-2]
        while (line := await self.through(b"\r\n")) != b"\r\n":
            message.trailers += line
        return message

    async def answer(self, response=OK):
        message = await self.message()
        self.send(response)
        return message

    async def flood(self, most=256 * 2**20):
        """Send until the other side stops taking it, and return how much that was."""
        sent, block = 0, bytes(2**16)
        while sent < most:
            self.send(block)
            sent += len(block)
            try:
                await asyncio.wait_for(self.writer.drain(), 0.2)
            except TimeoutError:
                break
        return sent


class Program:
    """A listener whose connections the test takes one by one."""

    def __init__(self):
        self.peers = []
        self._new = asyncio.Queue()

    def on_connection(self, reader, writer):
        self.peers.append(Peer(reader, writer))
        self._new.put_nowait(self.peers[-1])

    async def accept(self):
        return await asyncio.wait_for(self._new.get(), PATIENCE_S)


class Agent:
    """Records what the table reports, and reacts as `on` says."""

    def __init__(self):
        self.calls, self.on = [], {}
        self.hosts, self.attempts = set(), set()
        self.faults = []

    def _note(self, call, name, names, present):
        if (name in names) == present:
            self.faults.append(f"{call}({name}) out of turn")
        (names.add if present else names.discard)(name)
        self.calls.append(f"{call} {name}")
        if react := self.on.get(call):
            react(name)

    def wanted(self, host):
        self._note("wanted", host, self.hosts, True)

    def authorized(self, host):
        if host not in self.hosts:
            self.faults.append(f"authorized({host}) out of turn")
        self.calls.append(f"authorized {host}")

    def unwanted(self, host):
        self._note("unwanted", host, self.hosts, False)

    def busy(self, attempt):
        self._note("busy", attempt, self.attempts, True)

    def idle(self, attempt):
        self._note("idle", attempt, self.attempts, False)


class Rig(AsyncExitStack):
    def __init__(self, **bounds):
        super().__init__()
        self.agent = Agent()
        self.table = RouteTable(self.agent, Limits(**bounds))
        self.router = Router(self.table)

    async def __aenter__(self):
        asyncio.get_running_loop().set_exception_handler(lambda _, fault: self.agent.faults.append(fault))
        self.port = await self.router.listen("127.0.0.1", 0)
        return self

    async def __aexit__(self, *error):
        await self.router.close()
        await super().__aexit__(*error)
        left_over = [*self.agent.faults, *self.agent.hosts, *self.agent.attempts]
        assert not left_over, left_over

    async def client(self, first=b"", address="127.0.0.1", port=None):
        peer = Peer(*await asyncio.open_connection(address, port or self.port))
        self.callback(peer.writer.transport.abort)
        peer.send(first)
        return peer

    async def ask(self, data):
        return await (await self.client(data)).message()

    async def waiter(self, host=HOST):
        """A client whose request has joined the queue."""
        before = self.table.waiting
        client = await self.client(request(host=host))
        await until(lambda: self.table.waiting > before)
        return client

    def bound_socket(self):
        """A port of our own on which nothing listens yet."""
        sock = self.enter_context(socket.socket())
        sock.bind(("127.0.0.1", 0))
        return sock

    async def program(self, attempt="a1", host=HOST, sock=None, exclusive=True, guard=PUBLIC):
        program, sock = Program(), sock or self.bound_socket()
        server = await asyncio.start_server(program.on_connection, sock=sock)
        self.callback(server.close)
        self.callback(lambda: [peer.writer.transport.abort() for peer in program.peers])
        program.address = Address(*sock.getsockname())
        self.table.open(host, attempt, program.address, exclusive, guard)
        return program

    async def guest(self):
        """The guest of every actor here. Each of its connections is the router's call."""
        guest = Program()

        async def call_guest(attempt):
            ours, theirs = socket.socketpair()
            guest.on_connection(*await asyncio.open_unix_connection(sock=theirs))
            ours.setblocking(False)
            return ours

        self.callback(lambda: [peer.writer.transport.abort() for peer in guest.peers])
        self.table.call_guest = call_guest
        return guest

    async def connected(self, first):
        """A client that has sent `first`, and the program's end of the connection that carries it."""
        program = await self.program()
        return await self.client(first), await program.accept()

    async def aiohttp_program(self, handler):
        runner, sock = web.ServerRunner(web.Server(handler), shutdown_timeout=0.1), self.bound_socket()
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.SockSite(runner, sock).start()
        self.table.open(HOST, "a1", address := Address(*sock.getsockname()))
        return address

    def threaded_program(self, server_class, handler):
        server = self.enter_context(server_class(("127.0.0.1", 0), handler))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        self.push_async_callback(asyncio.to_thread, server.shutdown)
        self.table.open(HOST, "a1", Address(*server.server_address))

    async def session(self):
        session = aiohttp.ClientSession(f"http://127.0.0.1:{self.port}", headers={"Host": HOST})
        return await self.enter_async_context(session)

    async def replica(self, attempt, sock=None):
        return await self.program(attempt, sock=sock, exclusive=False)

    def dead_end(self, *, swallows):
        """An address that refuses connections, or leaves them unanswered."""
        sock = self.bound_socket()
        if swallows:
            sock.listen(0)
            self.enter_context(socket.create_connection(sock.getsockname()))
        return Address(*sock.getsockname())

    async def join(self, name, authority):
        self.name, self.tls = name, authority.node(name)
        self.peer = Address("127.0.0.1", await self.router.listen_peers("127.0.0.1", 0, self.tls))

    def endpoint(self, attempt="a1", guard=PUBLIC):
        return Endpoint(attempt, self.name, self.peer, guard)

    async def caller(self, first=b""):
        """A plain TCP client of the host."""
        listener = await self.router.listen_tcp("127.0.0.1", 0, HOST)
        self.callback(listener.close)
        return await self.client(first, port=listener.sockets[0].getsockname()[1])
