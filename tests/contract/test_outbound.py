"""Where a sandbox may call. The node and every server are in namespaces of the test's, with no way to any other."""

import asyncio
import ctypes
import os
import socket
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from berth.agent.linux.spawn import TOOL_ENVIRONMENT
from berth.agent.runtimes.gvisor.network import forbidden
from berth.model.spec.tasks import Outbound
from tests import hosts
from tests.contract.node import eventually, kill
from tests.contract.test_gvisor import full_pool, spare_folders
from tests.e2e.harness.network import USER as NODE
from tests.e2e.harness.network import Network

pytestmark = pytest.mark.gvisor

NEAR, FAR, OTHER, LINK_LOCAL = "198.18.0.2", "203.0.113.7", "203.0.113.200", "169.254.77.7"
ALLOW = Outbound(allow=("0.0.0.0/0",))
PORT = 7000
CLONE_FS, CLONE_NEWNS = 0x200, 0x20000

CALL = """
def call(host, kind=socket.SOCK_STREAM, port=7000):
    try:
        with socket.socket(type=kind) as caller:
            caller.settimeout(20)
            caller.connect((host, port))
            caller.send(b"hello")
            return caller.recv(99).decode()
    except OSError as error:
        return type(error).__name__
"""
ANSWERED, REFUSED, UNKNOWN = "hello", "ConnectionRefusedError", "gaierror"
UDP = int(socket.SOCK_DGRAM)


class Echo(asyncio.DatagramProtocol):
    def __init__(self, answer=bytes):
        self.answer = answer

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.transport.sendto(self.answer(data), address)

    def data_received(self, data):
        self.transport.write(data)

    def eof_received(self):
        pass


class World:
    """Echo servers at each address, and a resolver on the node's loopback, as systemd's is."""

    def __init__(self, stack, network, resolv_conf):
        self.names = {"far.test": FAR}
        self.resolv_conf = resolv_conf
        self._stack, self._outside = stack, network["outside"]
        self._outside.ip(*(f"address add {address}/32 dev eth0" for address in (FAR, OTHER, LINK_LOCAL)))
        self.on_node("ip", "route", "add", "default", "via", NEAR)

    def on_node(self, *command):
        return subprocess.check_output(command, text=True)

    async def serve(self):
        loop = asyncio.get_running_loop()
        with entered(self._outside.path):
            outside = [bound(address, PORT, kind) for address in (NEAR, FAR, OTHER, LINK_LOCAL) for kind in (1, UDP)]
            resolvers = [bound(NEAR, 53, UDP)]
        for each in (*outside, bound("", PORT, 1)):
            if each.type == UDP:
                self._stack.callback((await loop.create_datagram_endpoint(Echo, sock=each))[0].close)
            else:
                self._stack.callback((await loop.create_server(Echo, sock=each)).close)
        for each in (*resolvers, bound("127.0.0.53", 53, UDP), bound(NODE, 53, UDP)):
            self._stack.callback((await loop.create_datagram_endpoint(lambda: Echo(self._resolve), sock=each))[0].close)
        self.node_udp = self._stack.enter_context(bound("", PORT, UDP))

    def _resolve(self, query):
        end = query.index(0, 12)
        name = ".".join("".join(chr(c) if c > 32 else " " for c in query[12:end]).split())
        address = self.names.get(name) if query[end + 2] == 1 else None
        record = b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + socket.inet_aton(address) if address else b""
        return query[:2] + b"\x81\x80\0\1\0" + bytes([bool(address)]) + bytes(4) + query[12 : end + 5] + record


def bound(host, port, kind):
    server = socket.socket(type=kind)
    server.bind((host, port))
    server.setblocking(False)
    return server


def libc(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), name)


@contextmanager
def entered(namespace):
    with Path("/proc/thread-self/ns/net").open() as before, namespace.open() as inside:
        libc("setns", inside.fileno(), 0)
        try:
            yield
        finally:
            libc("setns", before.fileno(), 0)


@contextmanager
def resolving_by(resolv_conf):
    """For this thread, and for what it starts."""
    folder = Path.cwd()
    with Path("/proc/thread-self/ns/mnt").open() as before:
        libc("unshare", CLONE_NEWNS)
        try:
            subprocess.run(["mount", "--make-rslave", "/"], check=True)
            subprocess.run(["mount", "--no-mtab", "--bind", resolv_conf, "/etc/resolv.conf"], check=True)
            yield
        finally:
            libc("unshare", CLONE_FS)
            libc("setns", before.fileno(), 0)
            os.chdir(folder)


@pytest.fixture
async def world(tmp_path):
    (resolv_conf := tmp_path / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    with Network() as network, resolving_by(resolv_conf), ExitStack() as stack:
        world = World(stack, network, resolv_conf)
        await world.serve()
        yield world
        assert world.on_node("nft", "list", "tables") == ""


@pytest.fixture
async def node(world, new_node):
    return await new_node("gvisor")


async def call(node, actor, *arguments):
    return await node.ask(actor, f"exec({CALL!r}, names := {{'socket': socket}}) or names['call'](*{arguments})")


async def comes_to(outcome, *arguments):
    async with asyncio.timeout(30):
        while await call(*arguments) != outcome:
            pass


def pid_of(node, program):
    return next((pid for pid, command in node.processes().items() if command.startswith(program)), None)


async def test_each_wake_has_its_own_rule_and_takes_a_spare_whatever_that_is(node):
    golden = await node.actor()
    assert [await call(node, golden, *to) for to in ([FAR], [FAR, UDP], ["far.test"])] == [REFUSED, REFUSED, UNKNOWN]
    assert not pid_of(node, "slirp4netns")
    snapshot = await node.suspend(golden)
    pool = await full_pool(node)

    some = await node.actor("some", snapshot, outbound=Outbound(allow=("203.0.113.0/25",)))
    assert len(pool & spare_folders(node)) == len(pool) - 1
    assert [await call(node, some, *to) for to in ([FAR], [FAR, UDP], ["far.test"])] == [ANSWERED] * 3
    assert [await call(node, some, *to) for to in ([OTHER], [OTHER, UDP], [NEAR, UDP, 53])] == [REFUSED] * 3
    assert await call(node, some, FAR, 1, PORT + 1) == REFUSED
    await node.ask(some, f"memory.append(socket.create_connection(({FAR!r}, {PORT})))")
    snapshot = await node.suspend(some)

    nameless = await node.actor("nameless", snapshot, outbound=Outbound(allow=ALLOW.allow, dns=False))
    assert [await call(node, nameless, to) for to in (OTHER, "far.test")] == [ANSWERED, UNKNOWN]
    assert await call(node, await node.actor("denied", snapshot), FAR) == REFUSED


@pytest.mark.parametrize("resolver", [NEAR, NODE])
@pytest.mark.slow
async def test_a_jobs_first_step_can_be_a_large_call_by_name(node, world, resolver):
    world.resolv_conf.write_text(f"nameserver {resolver}\n")
    node.runtime.forbid({resolver})
    program = f"""
import os, socket, threading
caller, sent = socket.create_connection(("far.test", {PORT})), os.urandom(4 << 20)
threading.Thread(target=caller.sendall, args=[sent]).start()
print(caller.makefile("rb").read(len(sent)) == sent)
"""
    ending, output = await node.run("python3", "-S", "-c", program, outbound=ALLOW)
    assert (ending.code, output) == (0, "True\n")
    await eventually(lambda: not hosts.links(node.home.installation))


async def test_no_rule_opens_the_host_a_neighbour_or_a_link_local_address(node, world):
    actor, neighbour = await asyncio.gather(node.actor(outbound=ALLOW), node.actor(outbound=ALLOW))
    world.on_node("ip", "address", "add", "192.0.2.9/32", "dev", "switch")
    world.on_node("nft", "flush", "ruleset")
    for host in (NODE, "192.0.2.9", LINK_LOCAL, "198.19.0.1", "198.19.1.2", "198.19.1.3"):
        assert await call(node, actor, host) == REFUSED, host
        await node.ask(actor, f"reaches({host!r}, {PORT}, socket.SOCK_DGRAM)")
    assert await call(node, actor, LINK_LOCAL, UDP) == REFUSED
    assert await call(node, actor, node.addresses[neighbour].host, 1, node.addresses[neighbour].port) == REFUSED
    assert await call(node, actor, FAR, UDP) == ANSWERED
    with pytest.raises(BlockingIOError):
        world.node_udp.recv(99)


@pytest.mark.slow
async def test_forbidden_hosts_change_under_a_sandbox_that_is_frozen_or_adopted(node, world, monkeypatch):
    monkeypatch.setattr(forbidden, "REFRESH_S", 0.05)
    node.runtime.forbid({"far.test", "nowhere.test", "::1"})
    actor = await node.actor(outbound=ALLOW)
    assert [await call(node, actor, host) for host in (FAR, OTHER)] == [REFUSED, ANSWERED]
    world.names["far.test"] = OTHER
    await comes_to(REFUSED, node, actor, OTHER)

    node.runtime.freeze(actor)
    node.runtime.forbid({NEAR})
    node.runtime.thaw(actor)
    await comes_to(ANSWERED, node, actor, FAR)
    await node.ask(actor, f"memory.append(socket.create_connection(({FAR!r}, {PORT})))")

    await node.restart()
    await node.runtime.adopt(node.launches[actor])
    assert await node.ask(actor, "memory[0].send(b'still') and memory[0].recv(9)") == b"still"
    newcomer = await node.actor(outbound=ALLOW)
    assert [await call(node, each, NEAR) for each in (actor, newcomer)] == [REFUSED, REFUSED]
    node.runtime.forbid({FAR})
    await comes_to(REFUSED, node, actor, FAR)
    node.runtime.freeze(actor)


@pytest.mark.parametrize(("victim", "partner"), [("nft", "slirp4netns"), ("slirp4netns", "nft")])
@pytest.mark.slow
async def test_the_relay_and_its_host_table_die_together_and_the_agent_brings_them_back(node, victim, partner):
    actor = await node.actor(outbound=ALLOW)
    await node.runtime.close()
    kill(pid_of(node, victim))
    await eventually(lambda: not pid_of(node, partner))
    assert not await node.ask(actor, f"reaches({NODE!r}, {PORT})")
    await node.restart()
    await node.runtime.adopt(node.launches[actor])
    await comes_to(ANSWERED, node, actor, FAR)
    assert await call(node, actor, NODE) == REFUSED


async def test_a_sandbox_whose_host_table_cannot_be_made_is_not_started(node, tmp_path, monkeypatch):
    (nft := tmp_path / "nft").write_text(
        '#!/bin/sh\n[ "$1" = --interactive ] && echo "Error: too old" && exec cat\nPATH=${PATH#*:} exec nft "$@"\n'
    )
    nft.chmod(0o755)
    monkeypatch.setitem(TOOL_ENVIRONMENT, "PATH", f"{tmp_path}:{TOOL_ENVIRONMENT['PATH']}")
    assert "too old" in str(await node.refusal(node.launch("true", outbound=ALLOW)))
    assert node.processes() == {}
