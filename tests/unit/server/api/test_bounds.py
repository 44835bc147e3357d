"""What one caller can take of the API: its connections, its time, and its patience with bodies."""

import asyncio
import gzip
import json
import random
import zlib
from contextlib import AsyncExitStack
from types import SimpleNamespace

import aiohttp
import pytest

from berth.model.errors import Invalid
from berth.model.names import Key, Kind
from berth.server import turns
from berth.server.api import bodies, connections, listener
from tests.unit.server.rig import job, trusting, until


@pytest.fixture
async def dial(rig):
    async with AsyncExitStack() as stack:

        async def dial(sent, token=None, **tls):
            reader, writer = await asyncio.open_connection("127.0.0.1", rig.port, **tls)
            stack.callback(writer.close)
            writer.write(
                f"{sent} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {token}\r\n\r\n".encode() if token else sent
            )
            return reader

        yield dial


async def status_of(reader):
    return int((await reader.readline()).split()[1])


@pytest.mark.parametrize("secure", [False, True])
async def test_half_a_head_times_out_and_a_watch_does_not(rig, dial, monkeypatch, secure):
    monkeypatch.setattr(connections, "HEAD_TIMEOUT_S", 0.2)
    monkeypatch.setattr(connections, "SWEEP_S", 0.05)
    tls = {"ssl": trusting(rig.folder / "ca.crt"), "server_hostname": "localhost"} if secure else {}
    watch = await dial("GET /v1/watch/jobs", rig.admin_token, **tls)
    assert await status_of(watch) == 200

    answer = await (await dial(b"GET /v1/status HTTP/1.1\r\nHo", **tls)).read()

    assert (answer.split()[1], b'"code": "Invalid"' in answer) == (b"408", True)
    await rig.admin.apply([job()])
    await watch.readuntil(b"CHANGED")


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET / HTTP/1.1\r\nAuthorization: " + b"secret" * 2000, 431),
        (b"GET /" + b"secret" * 2000 + b" HTTP/1.1", 431),
        (b"GET / HTTP/1.1" + b"\r\nX: secret" * 200, 431),
        (b"GET / HTTP/1.1\r\nsecret", 400),
        (b"secret\0", 400),
    ],
    ids=["long header", "long target", "many headers", "no colon", "not HTTP"],
)
async def test_a_head_that_cannot_be_read_gets_a_json_refusal_and_no_traceback(dial, caplog, head, status):
    answer = await (await dial(head + b"\r\n\r\n")).read()

    assert (int(answer.split()[1]), json.loads(answer.partition(b"\r\n\r\n")[2])["error"]["code"]) == (
        status,
        "Invalid",
    )
    assert (b"secret" in answer, [each for each in caplog.records if each.exc_info]) == (False, [])


async def test_a_namespaces_watches_and_slow_bodies_leave_room_for_anothers_and_outlast_a_flood(rig, dial, monkeypatch):
    noisy, quiet = [await rig.token("editor", namespace=name) for name in ("noisy", "quiet")]
    monkeypatch.setattr(listener, "connection_budget", lambda: 16)
    await rig.start()
    slow = f"POST /v1/apply HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {noisy}\r\nContent-Length: 99\r\n\r\n{{"
    for _ in range(4):
        await dial(slow.encode())
    await until(lambda: sum(map(len, rig.context.tokens._in_use.values())) == 4)

    watches = [await status_of(await dial("GET /v1/watch/jobs?namespace=noisy", noisy)) for _ in range(6)]
    assert watches == [200] * 4 + [429] * 2

    watch = await dial("GET /v1/watch/jobs?namespace=quiet", quiet)
    assert await status_of(watch) == 200
    for _ in range(50):
        await dial(b"GET /")
    await rig.user(quiet).apply([job(namespace="quiet")])
    await watch.readuntil(b"CHANGED")


async def test_a_body_that_never_ends_is_refused(rig, dial, monkeypatch):
    monkeypatch.setattr(bodies, "WHOLE_TIMEOUT_S", 0.05)
    head = (
        f"POST /v1/apply HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {rig.admin_token}\r\nContent-Length: 99\r\n\r\n"
    )
    assert await status_of(await dial(head.encode())) == 400


async def test_a_namespace_applies_a_thousand_documents_at_once(rig):
    editor = rig.user(await rig.token("editor", namespace="default"))
    configs = [job(f"c{number}") | {"kind": "Config", "spec": {}} for number in range(1001)]
    with pytest.raises(Invalid, match="up to 1,000 documents"):
        await editor.apply(configs)
    assert len(await editor.apply(configs[:1000])) == 1000


async def test_a_gzip_body_counts_only_if_it_is_whole(rig):
    body = gzip.compress(json.dumps({"items": [job()]}).encode())
    headers = {"Authorization": f"Bearer {rig.admin_token}", "Content-Encoding": "gzip"}
    async with aiohttp.ClientSession(f"http://{rig.address}", headers=headers) as session:
        assert [(await session.post("/v1/apply", data=data)).status for data in (body[:-4], body)] == [400, 200]


@pytest.mark.parametrize("seed", range(30))
async def test_gzip_is_read_the_same_however_it_is_cut_and_never_if_it_is_cut_short(seed):
    chance = random.Random(seed)
    members = [chance.choice([bytes, chance.randbytes])(chance.choice([0, 9, 2**18, 700_000])) for _ in range(2)]
    whole = b"".join(packed := [gzip.compress(each, 1) for each in members])

    async def read(data):
        rest = memoryview(data)

        async def read_some(_):
            nonlocal rest
            size = chance.choice([1, 5, 4096, 2**18])
            piece, rest = rest[:size], rest[size:]
            return bytes(piece)

        http = SimpleNamespace(headers={"Content-Encoding": "gzip"}, content=SimpleNamespace(read=read_some))
        return await bodies.read_whole(http, 2**30)

    assert await read(whole) == b"".join(members)
    for length in {0, len(whole) - 1, len(whole) - 8, chance.randrange(len(whole))} - {len(packed[0])}:
        with pytest.raises(Invalid, match="cut short"):
            await read(whole[:length])
    with pytest.raises(Invalid):
        await read(whole[:-8] + (zlib.crc32(members[1]) ^ 1).to_bytes(4, "little") + whole[-4:])


async def test_a_namespace_waits_for_what_it_has_overspent_only_while_another_is_active(monkeypatch):
    clock = SimpleNamespace(cpu_s=0)
    monkeypatch.setattr(turns, "thread_time", lambda: clock.cpu_s)
    shares, served = turns.Turns(), []

    def call(namespace, cpu_s):
        async def work():
            await shares.begin(namespace)
            await asyncio.sleep(0)
            clock.cpu_s += cpu_s
            served.append(namespace)

        async def request():
            await turns.metered(work())

        return asyncio.create_task(request())

    await call("noisy", 100)
    await call("noisy", 100)
    shares.note_changes([Key.of(Kind.ACTOR, "woken", "quiet")])
    await call("noisy", 100)
    held = [call("noisy", 0) for _ in range(100)]
    for _ in range(200):
        await call("quiet", 0)

    assert served == ["noisy"] * 3 + ["quiet"] * 200
    for each in held:
        each.cancel()
    await asyncio.wait(held)
