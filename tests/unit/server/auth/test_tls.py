"""Which server a client trusts, what the server shows, and how certificates are renewed."""

import asyncio
import ssl
from datetime import timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.api.access import node_hostname
from berth.model.errors import Invalid, Unauthorized, Unavailable
from berth.net import certificates, trust
from berth.net.addresses import ServerAddress, is_loopback
from berth.server.auth.authority import Authority
from berth.server.auth.tls import UserCertificate
from tests.unit.server.rig import exchange, listening, trusting, until

REQUEST = b"GET /v1/ca HTTP/1.1\r\nHost: a\r\n\r\n"


def another_authority(folder):
    folder.mkdir()
    return Authority(folder)


def own_certificate(folder, authority):
    key = certificates.new_key()
    certificates.save(folder / "mine.pem", key, authority.certify_server(key.public_key(), ["berth.example"]))
    return UserCertificate(folder / "mine.pem", folder / "mine.pem")


def http_reply(text):
    return f"HTTP/1.1 200 OK\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def long_ago(patch):
    then = certificates.now() - timedelta(days=100)
    patch.setattr(certificates, "now", lambda: then)


@pytest.mark.parametrize("scheme", ["", "http://", "https://"])
async def test_an_address_and_a_token_are_all_that_a_client_needs(rig, scheme):
    viewer = rig.user(await rig.token("viewer"), scheme + rig.address)
    assert (await viewer.status())["api"] == f"http://{rig.address}"


@pytest.mark.parametrize("text", ["http://10.0.0.1:7400", "server.example", "http://localhost.example", "[::1]:1"])
def test_only_http_on_loopback_is_plain(text):
    assert ServerAddress.parse(text).tls


@settings(derandomize=True, max_examples=300, deadline=None)
@given(
    st.lists(st.sampled_from(["http://", "https://", "[", "]", ":", "::1", "127.0.0.1", "a", ".", "@", "/", "7", " "]))
)
def test_any_address_is_refused_or_reads_back_the_same(parts):
    try:
        address = ServerAddress.parse("".join(parts))
    except Invalid:
        return
    assert ServerAddress.parse(address.url) == address
    assert address.tls or is_loopback(address.host)


async def test_a_server_that_does_not_match_the_pin_never_sees_the_token(rig, tmp_path):
    other = another_authority(tmp_path / "other")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(own_certificate(tmp_path, other).certificate)
    async with listening(context, http_reply(other.certificate)) as (port, received):
        with pytest.raises(Unauthorized, match="does not match the token's pin"):
            await rig.user(rig.admin_token, f"127.0.0.1:{port}").status()
        rig.address = f"127.0.0.1:{port}"
        with pytest.raises(Unauthorized, match="does not match the token's pin"):
            await rig.node("a", rig.admin_token).welcomed()
    assert len(received) == 2
    assert not any(b"berth_" in request for request in received)


async def test_a_node_cannot_pass_for_the_server(rig):
    node, context = await rig.joined("server"), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(node.folder / "certificate.pem")
    async with listening(context, http_reply(rig.context.authority.certificate)) as (port, received):
        with pytest.raises(Unavailable, match="certificate is refused: Hostname mismatch"):
            await rig.user(rig.admin_token, f"127.0.0.1:{port}").status()
    assert not any(b"berth_" in request for request in received)


async def test_a_token_without_its_pin_is_not_sent(rig):
    with pytest.raises(Unauthorized, match="does not end in the pin"):
        await rig.user(trust.without_pin(rig.admin_token)).status()


async def test_other_clients_trust_the_file_in_the_data_folder(rig):
    reply = await exchange(rig.port, trusting(rig.folder / "ca.crt"), "127.0.0.1", REQUEST)
    assert reply.startswith(b"HTTP/1.1 200")


async def test_a_users_certificate_is_shown_to_others_and_old_tokens_go_on_working(rig, tmp_path, monkeypatch):
    monkeypatch.setattr(certificates, "CHECK_PERIOD_S", 0.01)
    token = await rig.token("viewer")
    await rig.start(certificate=own_certificate(tmp_path, another_authority(tmp_path / "first")))
    reply = await exchange(rig.port, trusting(tmp_path / "first/ca.crt"), "berth.example", REQUEST)
    assert reply.startswith(b"HTTP/1.1 200")
    assert (await rig.user(token).status())["api"] == f"https://{rig.address}"
    with pytest.raises(Invalid, match="only TLS"):
        await rig.user(token, f"http://{rig.address}").status()

    renewed = own_certificate(tmp_path, another_authority(tmp_path / "second")).certificate
    await until(lambda: (rig.folder / "tls/chain.pem").read_bytes() == renewed.read_bytes())
    assert await exchange(rig.port, trusting(tmp_path / "second/ca.crt"), "berth.example", REQUEST)


async def test_a_certificate_with_the_wrong_key_stops_the_start(rig):
    with pytest.raises(Invalid, match="cannot be used for TLS"):
        await rig.start(certificate=UserCertificate(rig.folder / "ca.crt", rig.folder / "tls/server.pem"))


async def test_the_server_renews_its_certificate_as_it_runs(rig, monkeypatch):
    monkeypatch.setattr(certificates, "CHECK_PERIOD_S", 0.01)
    with monkeypatch.context() as patch:
        long_ago(patch)
        await rig.start()
        with pytest.raises(Unavailable, match="has expired"):
            await rig.admin.status()
    await until(lambda: not certificates.needs_renewal(rig.folder / "tls/server.pem"))
    assert (await rig.admin.status())["ready"]


async def test_routers_accept_each_other_and_nobody_else(rig):
    a, b = await rig.joined("a"), await rig.joined("b")
    async with listening(a.credentials.tls.server) as (port, received):
        assert await exchange(port, b.credentials.tls.client, node_hostname("a")) == b"hello"
        with pytest.raises(ssl.SSLCertVerificationError):
            await exchange(port, b.credentials.tls.client, node_hostname("c"))
        stranger = exchange(port, trusting(rig.folder / "ca.crt"), node_hostname("a"))
        assert await asyncio.gather(stranger, return_exceptions=True) != [b"hello"]
    assert len(received) == 1


async def test_a_certificate_that_expired_while_its_node_was_off_is_renewed_in_place(rig, monkeypatch):
    b = await rig.joined("b")
    with monkeypatch.context() as patch:
        long_ago(patch)
        await (await rig.joined("a")).stop()
    await rig.stop()
    a = rig.node("a")
    async with listening(a.credentials.tls.server) as (port, _):
        with pytest.raises(ssl.SSLCertVerificationError, match="expired"):
            await exchange(port, b.credentials.tls.client, node_hostname("a"))
        await rig.start()
        await until(lambda: not a.credentials.certificate_is_due)
        assert await exchange(port, b.credentials.tls.client, node_hostname("a")) == b"hello"
