"""Sources that are silent. A test in which one held up the loop would never end."""

import asyncio
import gzip
import os
import threading
from contextlib import ExitStack, aclosing

import pytest
import uvloop

import berth
from berth.client.actors.sources import pieces
from berth.client.transport.aio import AsyncioIo
from tests.unit.scripted_api import STARTED, exited, frame

pytestmark = pytest.mark.timeout(60)

START = "POST /v1/actors/box/commands"
WRITE = "PUT /v1/actors/box/files"

FACES = {
    "buffered": lambda end: os.fdopen(end, "rb"),
    "raw": lambda end: os.fdopen(end, "rb", buffering=0),
    "text": lambda end: os.fdopen(end, "r"),
}


@pytest.fixture
def pipe():
    """Makes one, and gives its two ends."""
    with ExitStack() as files:

        def make(face="buffered"):
            ours, theirs = os.pipe()
            return files.enter_context(FACES[face](ours)), files.enter_context(os.fdopen(theirs, "wb", buffering=0))

        yield make


@pytest.mark.parametrize("face", FACES)
def test_a_command_ends_while_its_stdin_is_silent_and_takes_nothing_afterwards(api, box, pipe, face):
    source, writer = pipe(face)
    api.reply(START, [STARTED, frame("O", b"done"), exited()])
    threads = set(threading.enumerate())

    assert box.exec(["true"], stdin=source).stdout == "done"

    writer.write(b"for the next reader")
    writer.close()
    for feeder in (each for each in set(threading.enumerate()) - threads if "(run)" in each.name):
        feeder.join()
    assert os.read(source.fileno(), 100) == b"for the next reader"


@pytest.mark.parametrize("new_loop", [asyncio.new_event_loop, uvloop.new_event_loop])
def test_a_pipe_gives_what_it_had_buffered_and_then_each_write(pipe, new_loop):
    source, writer = pipe()
    writer.write(b"header\nbuffered")
    source.readline()

    async def read():
        async with aclosing(pieces(source, AsyncioIo())) as stream:
            filled = (piece async for piece in stream if piece)
            assert await anext(filled) == b"buffered"
            asyncio.get_running_loop().call_soon(writer.write, b"next")
            assert await anext(filled) == b"next"
            asyncio.get_running_loop().call_soon(writer.close)
            assert await anext(filled, None) is None

    with asyncio.Runner(loop_factory=new_loop) as runner:
        runner.run(read())
    assert os.get_blocking(source.fileno())


@pytest.mark.parametrize(
    ("wrap", "encode"),
    [(lambda file: iter(file.readline, b""), bytes), (lambda file: gzip.GzipFile(fileobj=file), gzip.compress)],
    ids=["iterator", "filter"],
)
async def test_the_loop_goes_on_while_any_other_source_blocks(pipe, wrap, encode):
    source, writer = pipe()
    asyncio.get_running_loop().call_soon(lambda: (writer.write(encode(b"late")), writer.close()))
    assert b"".join([piece async for piece in pieces(wrap(source), AsyncioIo())]) == b"late"


async def test_the_loop_goes_on_while_an_upload_waits_for_a_named_pipe(api, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    api.reply(WRITE, {})
    async with berth.connect_async() as client:
        upload = asyncio.create_task(client.actors.named("box").upload(path, "/a"))
        await asyncio.sleep(0)
        await asyncio.to_thread(path.write_bytes, b"late")
        await upload
    assert api.sent(WRITE)[0].body == b"late"


def test_a_source_that_never_speaks_does_not_keep_the_loop_from_ending(api):
    api.reply(START, [STARTED, (asked := threading.Event()).wait, exited()])
    ended = threading.Event()

    def source():
        asked.set()
        ended.wait()
        yield b"too late"

    async def work():
        async with berth.connect_async() as client:
            return await client.actors.named("box").exec(["true"], stdin=source())

    assert asyncio.run(work()).ok
    ended.set()
