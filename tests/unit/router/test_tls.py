"""TLS at the router's own port, with certificates from the cluster's real authority."""

import asyncio
import os
import socket
import ssl
from types import SimpleNamespace

import pytest

from berth.agent.link import router_certificates
from berth.agent.link.router_certificates import RouterCertificates
from berth.model.attempts import Address
from berth.model.errors import Forbidden
from berth.net import certificates
from berth.server.auth.authority import Authority
from berth.server.auth.router_names import names_for_router
from tests.unit.router.http2 import Http2Client
from tests.unit.router.rig import HOST, OK, Peer, limits, request, until

NAME = f"{HOST}.localhost"
SERVERS = ["https://api.prod.n1.example:7400", "https://10.0.0.1:7400"]


def node(router="n1.example", advertised=""):
    return SimpleNamespace(router=f"http://{router}:7401", peer=Address(advertised, 1))


class Server:
    """What the router's issuer sees of it."""

    def __init__(self, folder):
        self.authority, self.up, self.asked = Authority(folder), True, []

    async def certify_router(self, host, key):
        self.asked.append(host)
        names = names_for_router(node(), host, SERVERS, is_server=False)
        return self.authority.certify_router(key.public_key(), names)

    def pem_for(self, *names):
        key = certificates.new_key()
        return certificates.as_pem(key, self.authority.certify_router(key.public_key(), names))

    def client_context(self, *protocols):
        context = ssl.create_default_context(cadata=self.authority.certificate)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        context.set_alpn_protocols(protocols)
        return context


@pytest.fixture
def server(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(router_certificates, "PAUSE_S", 0)
    monkeypatch.setattr(router_certificates, "PERIOD_S", 0.01)
    server = Server(tmp_path)
    server.new_issuer = lambda: RouterCertificates(tmp_path / "kept", server, ["n1.example"], lambda: server.up)
    rig.router.certificates.issuer = server.new_issuer()
    return server


@pytest.fixture
def connect(rig, server):
    async def connect(name=NAME, *protocols):
        context = server.client_context(*protocols)
        peer = Peer(*await asyncio.open_connection("127.0.0.1", rig.port, ssl=context, server_hostname=name))
        rig.callback(peer.writer.transport.abort)
        return peer

    return connect


def names_shown_to(peer):
    return [name for _, name in peer.writer.get_extra_info("peercert")["subjectAltName"][1:]]


async def test_one_port_takes_both_versions_with_and_without_tls(rig, connect):
    program = await rig.program()
    (await connect(NAME, "http/1.1")).send(request())
    upstream = await program.accept()
    schemes = [(await upstream.answer()).fields["x-forwarded-proto"]]
    await until(lambda: not rig.agent.attempts)
    for peer in (await connect(NAME, "h2", "http/1.1"), await rig.client()):
        stream = (client := await Http2Client.of(rig, peer)).open()
        schemes.append((await upstream.answer()).fields["x-forwarded-proto"])
        assert (await client.answer(stream)).body == b"ok"
    assert schemes == ["https", "https", "http"]


async def test_tunnel_is_paced_and_ends_in_good_order(rig, connect):
    program, client, data = await rig.program(), await connect(), os.urandom(2**20)
    client.send(request("GET /", "Connection: Upgrade", "Upgrade: websocket"))
    upstream = await program.accept()
    await upstream.answer(b"HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n")
    assert (await client.head()).status == 101
    client.send(data)
    assert await upstream.read(len(data)) == data
    sent = await upstream.flood()
    assert len(await client.read(sent)) < 32 * 2**20
    upstream.close()
    assert await client.rest() == b""


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_end_of_a_response_is_told_from_a_cut(rig, server, version):
    (context := server.client_context()).maximum_version = version

    def download():
        plain = socket.create_connection(("127.0.0.1", rig.port))
        with context.wrap_socket(plain, server_hostname=NAME, suppress_ragged_eofs=False) as secure:
            secure.sendall(request(version="1.0"))
            return b"".join(iter(secure.recv, b""))

    program, data = await rig.program(), os.urandom(8 * 2**20)
    downloading, upstream = asyncio.create_task(asyncio.to_thread(download)), await program.accept()
    await upstream.answer(b"HTTP/1.0 200 OK\r\n\r\n" + data)
    upstream.close()
    assert (await downloading).endswith(data)

    downloading, upstream = asyncio.create_task(asyncio.to_thread(download)), await program.accept()
    await upstream.answer(OK[:-1])
    upstream.close()
    with pytest.raises((ConnectionResetError, ssl.SSLError)):
        await downloading


@pytest.mark.parametrize(
    ("host", "certified"),
    [
        ("A.Team.localhost", "*.team.localhost"),
        ("a.team.p3000.localhost", "*.team.p3000.localhost"),
        ("3000-a.team.p.localhost", "*.team.p.localhost"),
        ("a.team.n1.example", "*.team.n1.example"),
        ("a_b.team.localhost", "a_b.team.localhost"),
        ("n1.example", "n1.example"),
    ],
)
async def test_host_without_a_route_is_certified_once(server, connect, host, certified):
    for peer in await asyncio.gather(connect(host), connect(host)):
        assert names_shown_to(peer) == [certified]
    assert len(server.asked) == 1


@pytest.mark.parametrize(
    "host", ["server.berth", "x.node.berth", "www.bank.example", "api.prod.n1.example", "localhost"]
)
async def test_router_passes_for_nobody_else(connect, host):
    await connect("n1.example")
    with pytest.raises(ssl.SSLCertVerificationError):
        await connect(host)


@pytest.mark.parametrize("claimed", ["berth", "server.berth", "Node.Berth.", "10.0.0.1", "localhost", "127.0.0.1"])
def test_node_gets_no_servers_or_nodes_name_by_advertising_it(claimed):
    liar = node(claimed, claimed)
    assert names_for_router(liar, None, SERVERS, is_server=False) == []
    for host in ("x.node.berth", "*.node.berth", "a.b.node.berth", "a.b.10.0.0.1", "a.b.c.localhost", "*.*.localhost"):
        with pytest.raises(Forbidden):
            names_for_router(liar, host, SERVERS, is_server=False)


async def test_installed_certificates_go_first_and_change_live(rig, server, connect):
    installed = rig.router.certificates
    installed.install("*.shop.example", server.pem_for("*.shop.example"))
    before = await connect("www.shop.example")
    installed.install("www.shop.example", server.pem_for("www.shop.example"))
    with pytest.raises(ssl.SSLError):
        installed.install("www.shop.example", b"no PEM")
    assert names_shown_to(await connect("WWW.shop.example")) == ["www.shop.example"]
    installed.remove("www.shop.example")
    assert names_shown_to(await connect("www.shop.example")) == ["*.shop.example"]
    before.send(request(host="x" * 64))
    assert ((await before.message()).status, server.asked) == (404, [])


async def test_certificates_are_fetched_ahead_and_outlast_server_and_agent(rig, server, connect, tmp_path):
    await rig.program()
    running = asyncio.create_task(rig.router.certificates.issuer.run(rig.table.namespaces))
    await until(lambda: len(list(tmp_path.glob("kept/*.pem"))) == 3)
    running.cancel()
    server.up, rig.router.certificates.issuer = False, server.new_issuer()
    for host in (NAME, f"{HOST}.n1.example", "n1.example"):
        await connect(host)
    assert len(server.asked) == 3


async def test_made_up_names_take_bounded_room(connect, tmp_path, monkeypatch):
    monkeypatch.setattr(router_certificates, "MAX_CERTIFICATES", 2)
    for number in range(4):
        await connect(f"a.n{number}.localhost")
    assert sorted(path.name for path in tmp_path.glob("kept/*")) == ["@.n2.localhost.pem", "@.n3.localhost.pem"]


@limits(handshakes=2)
async def test_stalled_handshakes_give_way_to_new_ones(rig, connect):
    stalled = [await rig.client(b"\x16\x03\x01") for _ in range(2)]
    await connect()
    with pytest.raises(ConnectionResetError):
        await stalled[0].rest()


@limits(head_s=0.01)
async def test_handshake_that_stalls_or_makes_no_sense_is_ended(rig):
    with pytest.raises(ConnectionResetError):
        await (await rig.client(b"\x16\x03\x01")).rest()
    assert (await (await rig.client(b"\x16\x03\x01\x00\x04junk")).rest())[:1] == b"\x15"
