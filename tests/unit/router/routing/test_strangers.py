"""Who gets in under `access: auto`, what is believed of a proxy, and what a caller is told."""

import json
import os
import socket
from hashlib import sha256
from ipaddress import ip_network

import pytest

from berth.model.guards import Access, Guard
from berth.router.errors import HttpError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from tests.unit.router.rig import HOST, request, until

TOKEN = "berth_actor_0123"
AUTO = Guard(Access.AUTO, sha256(TOKEN.encode()).hexdigest())
OWN = "Host: c1.default.localhost:7401"
TARGET = "ate-target-actor: default/c1"


def head(*fields, address="127.0.0.1", router_port=7401, version="1.1", **sender):
    data = "\r\n".join([f"GET / HTTP/{version}", *fields, "", ""]).encode()
    return RequestHead(data, Sender(address.encode(), router=("127.0.0.1", router_port), **sender))


def forwarding(read):
    lines = read.forwarded.decode().split("\r\n")
    return sorted(line for line in lines if "forwarded" in line.lower() or "real" in line.lower())


@pytest.mark.parametrize(
    "fields",
    [
        (OWN,),
        ("Host: c1.default",),
        ("Host: C1.Default.p80.LOCALHOST",),
        ("Host: 80-c1.default.p.localhost:7401",),
        ("Host: c1.default.actors.resources.substrate.ate.dev",),
        ("Host: localhost:7401", TARGET),
        (OWN, "Sec-Fetch-Site: none"),
        (OWN, "Sec-Fetch-Site: same-origin", "Origin: null"),
        (OWN, "Origin: http://c1.default.localhost:7401"),
        (OWN, "Sec-Fetch-Site: same-site", "Origin: http://c1.default.p3000.localhost:7401"),
        (OWN, "Origin: http://127.0.0.1:7401"),
    ],
)
def test_a_user_of_this_machine_is_local(fields):
    assert (head(*fields).host, head(*fields).is_local()) == (HOST, True)


@pytest.mark.parametrize(
    "fields",
    [
        ("Host: c1.default.example.com",),
        ("Host: c1.default.localhost.example.com:7401",),
        ("Host: c1.shop:7401",),
        ("Host: c1.localhost.example",),
        ("Host: example.com:7401", TARGET),
        ("Host: web.default.localhost", TARGET),
        *((OWN, f"{name}: x") for name in ("Forwarded", "X-Forwarded-For", "x-forwarded-port", "X-Real-IP", "Via")),
        (OWN, "Connection: x-forwarded-for", "X-Forwarded-For: x"),
        (OWN, "Sec-Fetch-Site: cross-site"),
        (OWN, "Sec-Fetch-Site: same-site", "Referer: http://c2.default.localhost:7401/"),
        (OWN, "Referer: https://example.com/c1.default.localhost:7401"),
        (OWN, "Origin: null"),
        (OWN, "Origin: http://c2.default.localhost:7401"),
        (OWN, "Origin: http://c1.default.localhost:8000"),
        (OWN, "Origin: http://c1.default.example.com:7401"),
        (OWN, "Origin: http://localhost:8000"),
    ],
)
def test_a_proxy_or_another_sites_page_is_not(fields):
    assert not head(*fields).is_local()


def test_nor_is_a_bare_name_on_a_browsers_port_or_the_request_of_an_unconfigured_nginx():
    assert not head("Host: c1.shop", router_port=80).is_local()
    assert not head(OWN, "Connection: close", version="1.0").is_local()
    assert head(OWN, version="1.0").is_local()


@pytest.mark.skipif(os.geteuid() != 0, reason="takes root to act as another user")
@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
@pytest.mark.parametrize(("uid", "local"), [(0, True), (33, False), (1000, True), (65534, False)])
def test_a_daemons_connection_is_not_a_users(host, uid, local):
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, 0), family=family) as listener, socket.socket(family) as client:
        os.fchown(client.fileno(), uid, -1)
        client.connect(listener.getsockname())
        sender = Sender(host.encode(), port=client.getsockname()[1], router=listener.getsockname()[:2])
        assert sender.is_local_user is local


async def test_a_stranger_needs_the_token_and_wakes_nothing_without_it(rig):
    stranger = await rig.client(request("GET /", "Origin: https://example.com"))
    await until(lambda: rig.table.waiting)
    assert rig.table.wanted_by_stranger(HOST)
    rig.table.guard(HOST, AUTO)
    assert (await stranger.message()).error == (401, "Unauthorized")
    assert rig.agent.calls == [f"wanted {HOST}", f"unwanted {HOST}"]

    program = await rig.program(guard=AUTO)
    assert (await rig.ask(request("GET /", "X-Real-IP: 192.0.2.1"))).status == 401
    await rig.client(request("GET /", "X-Real-IP: 192.0.2.1", f"X-Berth-Token: {TOKEN}"))
    assert "x-real-ip" not in (await (await program.accept()).answer()).fields


CLAIMS = (
    "X-Forwarded-For: 192.0.2.1",
    "X-Forwarded-Host: shop.example",
    "X-Forwarded-Proto: https",
    "X-Forwarded-Port: 443",
    "X_Forwarded_For: 192.0.2.9",
    "Forwarded: for=192.0.2.1",
    "X-Real-IP: 192.0.2.1",
)


def test_forwarded_headers_are_replaced_unless_a_listed_proxy_sends_them():
    assert forwarding(head("Host: a.b", *CLAIMS, address="10.0.0.1")) == [
        "X-Forwarded-For: 10.0.0.1",
        "X-Forwarded-Host: a.b",
        "X-Forwarded-Proto: http",
    ]
    assert forwarding(head("Host: a.b", *CLAIMS, address="10.0.0.1", trusted=True)) == [
        "Forwarded: for=192.0.2.1",
        "X-Forwarded-For: 192.0.2.1, 10.0.0.1",
        "X-Forwarded-Host: shop.example",
        "X-Forwarded-Port: 443",
        "X-Forwarded-Proto: https",
        "X-Real-Ip: 192.0.2.1",
    ]
    assert "X-Forwarded-Proto: https" in forwarding(head("Host: a.b", secure=True))


def test_the_program_sees_where_a_browsers_request_comes_from():
    fields = ("Origin: http://a.b", "Referer: http://a.b/c", "Sec-Fetch-Site: same-origin", "Via: 1.1 c")
    assert set(fields) < set(head("Host: a.b", *fields).forwarded.decode().split("\r\n"))


@pytest.mark.parametrize(("listed", "proto"), [("127.0.0.0/8", "https"), ("10.0.0.0/8", "http"), ("::1", "http")])
async def test_a_proxy_is_known_by_its_address(rig, listed, proto):
    rig.table.proxies = [ip_network(listed)]
    _, program = await rig.connected(request("GET /", "X-Forwarded-Proto: https"))
    assert (await program.answer()).fields["x-forwarded-proto"] == proto


@pytest.mark.parametrize(
    "token", [f"X-Berth-Token: {TOKEN}", f"Authorization: Bearer {TOKEN}", f"E2B-Traffic-Access-Token: {TOKEN}.pass"]
)
@pytest.mark.parametrize(
    ("sender", "fields", "taken"),
    [
        ({}, (), True),
        ({"address": "10.0.0.1"}, (), False),
        ({"address": "10.0.0.1", "secure": True}, (), True),
        ({"address": "10.0.0.1"}, ("X-Forwarded-Proto: https",), False),
        ({"address": "10.0.0.1", "trusted": True}, (), False),
        ({"address": "10.0.0.1", "trusted": True}, ("X-Forwarded-Proto: https",), True),
        ({"address": "10.0.0.1", "trusted": True}, ("X-Forwarded-Proto: https, http",), False),
        ({"address": "10.0.0.1", "trusted": True}, ('Forwarded: for=a;proto=http, for=b;proto="https"',), True),
        ({"trusted": True}, ("X-Forwarded-Proto: http", "X-Forwarded-For: 127.0.0.1, 192.0.2.1"), False),
        ({"trusted": True}, ("X-Forwarded-Proto: http", "X-Forwarded-For: 127.0.0.1"), True),
    ],
)
def test_a_token_is_taken_only_over_tls_or_loopback(token, sender, fields, taken):
    if taken:
        assert head(OWN, token, *fields, **sender).token_digests == (AUTO.digest,)
    else:
        with pytest.raises(HttpError, match="in the clear"):
            head(OWN, token, *fields, **sender)


async def test_substrates_header_names_an_actor_and_nothing_else(rig):
    def addressed(target):
        return f"GET / HTTP/1.1\r\nHost: 127.0.0.1:{rig.port}\r\nAte-Target-Actor: {target}\r\n\r\n".encode()

    program, client = await rig.program(guard=AUTO), await rig.client(addressed("default/c1"))
    await (await program.accept()).answer()
    assert (await client.message()).status == 200

    await rig.program("a2", host="web.default", exclusive=False)
    assert (await rig.ask(addressed("default/web"))).error == (404, "NotFound")
    for wrong in ("c1", "default/c1/x", "/c1", "default/c1.x", "default/c1\r\nate-target-actor: default/c2"):
        assert (await rig.ask(addressed(wrong))).error == (400, "BadRequest")


async def test_a_caller_is_told_the_reason_alone(rig):
    client = await rig.waiter()
    rig.table.refuse(HOST, 502, "Exited", "Its log ends: password=hunter2")
    assert json.loads((await client.message()).body) == {
        "reason": "Exited",
        "message": f'"{HOST}" cannot be served (Exited). Ask `berth why`.',
    }
