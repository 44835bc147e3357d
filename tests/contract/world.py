"""What sandboxes call. The node and every server are in namespaces of the test's, with no way to any other."""

import asyncio
import ctypes
import os
import socket
import subprocess
from contextlib import ExitStack, asynccontextmanager, closing, contextmanager, suppress
from pathlib import Path

import dns.message
import dns.rcode
import dns.rdatatype
import dns.rrset

from berth.model.spec.tasks import Outbound
from tests.e2e.harness.network import USER as NODE
from tests.e2e.harness.network import Network

NEAR, FAR, OTHER, LINK_LOCAL = "198.18.0.2", "203.0.113.7", "203.0.113.200", "169.254.77.7"
PRIVATE = ("10.9.8.7", "100.64.8.7", "172.16.8.7", "192.168.8.7")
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
    """Echo and web servers at each address, and a resolver on the node's loopback, as systemd's is."""

    def __init__(self, stack, network, resolv_conf):
        self.names, self.aliases, self.bare_aliases, self.asked = {"far.test": FAR}, {}, {}, []
        self.resolv_conf = resolv_conf
        self._stack, self._outside = stack, network["outside"]
        self._outside.ip(*(f"address add {address}/32 dev eth0" for address in (FAR, OTHER, LINK_LOCAL, *PRIVATE)))
        self.on_node("ip", "route", "add", "default", "via", NEAR)

    def on_node(self, *command):
        return subprocess.check_output(command, text=True)

    async def serve(self):
        loop = asyncio.get_running_loop()
        with entered(self._outside.path):
            addresses = (NEAR, FAR, OTHER, LINK_LOCAL, *PRIVATE)
            outside = [bound(address, PORT, kind) for address in addresses for kind in (1, UDP)]
            resolvers, sites = [bound(NEAR, 53, UDP)], [bound(address, 80, 1) for address in addresses]
        for each in (*outside, bound("", PORT, 1)):
            if each.type == UDP:
                self._stack.callback((await loop.create_datagram_endpoint(Echo, sock=each))[0].close)
            else:
                self._stack.callback((await loop.create_server(Echo, sock=each)).close)
        for each in (*resolvers, bound("127.0.0.53", 53, UDP), bound(NODE, 53, UDP)):
            self._stack.callback((await loop.create_datagram_endpoint(lambda: Echo(self._resolve), sock=each))[0].close)
        for each in sites:
            self._stack.callback((await asyncio.start_server(_serve_page, sock=each)).close)
        self.node_udp = self._stack.enter_context(bound("", PORT, UDP))

    def _resolve(self, wire):
        """It follows an alias, unless that is in `bare_aliases`."""
        response = dns.message.make_response(query := dns.message.from_wire(wire), recursion_available=True)
        name, kind = query.question[0].name.to_text(omit_final_dot=True), query.question[0].rdtype
        self.asked.append(name)
        while target := self.aliases.get(name) or self.bare_aliases.get(name):
            response.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", "CNAME", f"{target}."))
            if name in self.bare_aliases:
                return response.to_wire()
            name = target
        if name not in self.names:
            response.set_rcode(dns.rcode.NXDOMAIN)
        elif kind == dns.rdatatype.A:
            response.answer.append(dns.rrset.from_text(f"{name}.", 0, "IN", "A", self.names[name]))
        return response.to_wire()


async def _serve_page(reader, writer):
    """It has the server's address."""
    with closing(writer), suppress(asyncio.IncompleteReadError):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(f"HTTP/1.0 200 OK\r\n\r\n{writer.get_extra_info('sockname')[0]}".encode())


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


@asynccontextmanager
async def world_around_this_thread(folder):
    (resolv_conf := folder / "resolv.conf").write_text("nameserver 127.0.0.53\n")
    with Network() as network, resolving_by(resolv_conf), ExitStack() as stack:
        world = World(stack, network, resolv_conf)
        await world.serve()
        yield world
        assert world.on_node("nft", "list", "tables") == ""


async def call(node, actor, *arguments):
    return await node.ask(actor, f"exec({CALL!r}, names := {{'socket': socket}}) or names['call'](*{arguments})")


async def comes_to(outcome, *arguments):
    async with asyncio.timeout(30):
        while await call(*arguments) != outcome:
            pass


def pid_of(node, program):
    return next((pid for pid, command in node.processes().items() if command.startswith(program)), None)
