"""Where a request for a Route's host goes."""

import posixpath
import random
import socket
from unittest.mock import Mock
from urllib.parse import unquote

import pytest

from berth.model.directory import Call, Listing, listing_id
from berth.model.link.sites import Site, SitePath
from berth.model.names import Key, Kind
from berth.router.errors import HttpError
from berth.router.http.heads import RequestHead
from berth.router.http.sender import Sender
from berth.router.routing.sites import INTERPRETER, Sites
from tests.unit.router.rig import limits, until

SHOP = "shop.example.com"
PATHS = {"/": "web", "/api": "api", "/api/admin": "admin"}

SITES = Sites()
SITES.put(SHOP, Site("team", tuple(SitePath(*each) for each in PATHS.items()), challenges={"token": "proof"}))
SITES.put("open.example.com", Site("team", (SitePath("/only", "box", "3000", allow_http=True),)))
SITES.put("*.apps.example.com", Site("team", (SitePath("/", ""),)))
SITES.put("own.apps.example.com", Site("team", (SitePath("/", "web"),)))


def directed(host, target="/", *, secure=True, fields=""):
    head = RequestHead(f"GET {target} HTTP/1.1\r\nHost: {host}\r\n{fields}\r\n".encode(), Sender(b"192.0.2.1", secure))
    SITES.direct(head)
    return head


def answer(*arguments, **options):
    with pytest.raises(HttpError) as raised:
        directed(*arguments, **options)
    return raised.value


@pytest.mark.parametrize(
    ("host", "target", "workload", "port"),
    [
        (SHOP, "/api", "api.team", None),
        (SHOP, "/apiary", "web.team", None),
        (SHOP, "/api?next=/../admin", "api.team", None),
        (SHOP, "/api/admin/", "admin.team", None),
        (SHOP, "/api/group%2Fproject/.hidden", "api.team", None),
        ("SHOP.example.com.:7401", "/api/x", "api.team", None),
        ("open.example.com", "/only/x", "box.team", 3000),
        ("box.apps.example.com", "/a/../b", "box.team", None),
        ("3000-my-box.apps.example.com", "/", "my-box.team", 3000),
        ("49999-box.apps.example.com", "/contexts/../../../v1/tokens", "box.team", 49999),
        ("49999-box.apps.example.com", "/execute", f"{INTERPRETER}.team", None),
        ("own.apps.example.com", "/", "web.team", None),
        ("a.b.apps.example.com", "/", "a.b", None),
    ],
)
def test_the_longest_prefix_of_whole_segments_wins(host, target, workload, port):
    head = directed(host, target)
    assert (head.host, head.port) == (workload, port)


def test_a_path_is_never_passed_to_a_program_that_could_take_it_for_anothers():
    chance, passed = random.Random(1), 0
    pieces = ["/", "/", "/api", "/admin", "/x", "/..", "/.", "%2F", "%2e", "%61pi", "\\", ";v", "admin", "api"]
    for _ in range(3000):
        target = "/" + "".join(chance.choices(pieces, k=chance.randint(1, 5))).removeprefix("/")
        try:
            chosen = directed(SHOP, target).host
        except HttpError:
            continue
        passed += 1
        for reading in (target, unquote(target), posixpath.normpath("/" + unquote(target).lstrip("/"))):
            prefix = max((each for each in PATHS if f"{reading}/".startswith(each.rstrip("/") + "/")), key=len)
            assert chosen == f"{PATHS[prefix]}.team", target
    assert 1000 < passed < 2500


def test_plain_http_from_elsewhere_is_redirected_but_for_challenges_and_routes_that_allow_it():
    assert f"Location: https://{SHOP}/a?b\r\n".encode() in answer(SHOP, "/a?b", secure=False).response(connection=b"")
    assert answer(SHOP, "/.well-known/acme-challenge/token", secure=False).response(connection=b"").endswith(b"\nproof")
    assert directed("open.example.com", "/only", secure=False).host == "box.team"


def test_what_a_route_does_not_name_is_not_looked_for_elsewhere():
    assert answer("open.example.com", "/other").status == 404
    assert answer("0-box.apps.example.com").status == 404
    assert answer(SHOP, fields="ate-target-actor: other/box\r\n").status == 421
    assert directed(SHOP, fields="ate-target-actor: team/box\r\n").host == "web.team"


def get(host, target="/"):
    return f"GET {target} HTTP/1.1\r\nHost: {host}\r\n\r\n".encode()


async def test_requests_reach_an_aliass_port_on_connections_that_no_fresh_call_is_given(rig):
    program, dialled = await rig.program(host="web.team", exclusive=False), []

    class Callees:
        def socket_to(self, attempt, call):
            dialled.append(call.port)
            return socket.socket(), program.address

    alias = Listing(key=Key(Kind.SERVICE_ALIAS, "team", "front"), to="web", ports={80: "9090"})
    rig.table.callees = Callees()
    rig.table.sites.directory.update({listing_id(alias.key): alias})
    rig.table.sites.put(SHOP, Site("team", (SitePath("/", "front", "80"), SitePath("/shut", "front", "9090"))))

    client = await rig.client(get(SHOP) * 2)
    connection = await program.accept()
    for _ in range(2):
        await connection.answer()
        assert (await client.message()).status == 200
    assert dialled == [9090]
    assert (await rig.ask(get(SHOP, "/shut"))).error == (404, "NotFound")

    client.send(get(SHOP))
    await connection.message()
    pool = next(iter(rig.table.route_of.values())).pool_for(9090)
    pool.acquire(fresh := Mock(fresh=True, call=Call(9090)))
    (held,) = rig.table.route_of
    assert pool._next(held.channel) is None
    pool.cancel(fresh)


async def test_a_wildcard_publishes_no_service(rig):
    await rig.program("a1", "internal.team", exclusive=False)
    rig.table.sites.put("*.apps.test", Site("team", (SitePath("/", ""),)))

    assert (await rig.ask(get("internal.apps.test", "/"))).error == (404, "NotFound")


@limits(interpreter_calls=4)
async def test_a_namespace_has_a_share_of_the_calls_that_pass_through_to_the_server(rig):
    server = await rig.program(INTERPRETER, INTERPRETER, exclusive=False)
    for namespace in ("hog", "quiet"):
        rig.table.sites.put(f"*.{namespace}.test", Site(namespace, (SitePath("/", ""),)))
    hogs, quiets = (get(f"49999-box.{namespace}.test", "/execute") for namespace in ("hog", "quiet"))
    callers = [await rig.client(hogs) for _ in range(3)]
    for _ in callers:
        await (await server.accept()).message()

    assert (await rig.ask(hogs)).error == (503, "TooManyConnections")
    quiet = await rig.client(quiets)
    await (await server.accept()).answer()
    assert (await quiet.message()).status == 200

    for caller in callers:
        caller.reset()
    await until(lambda: not rig.table.interpreter_calls.total)
