"""Processes, files and watches through E2B's own client, and the requests that no client of theirs would send."""

import asyncio
import base64
import gzip
import json
import os
from urllib.parse import urlsplit

import pytest
from e2b import (
    AsyncSandbox,
    AuthenticationException,
    CommandExitException,
    FileNotFoundException,
    InvalidArgumentException,
    PtySize,
    Sandbox,
    TimeoutException,
)

from berth.server.e2b.envd.envelopes import envelope
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.e2b import E2b
from tests.e2e.harness.machine import address_of

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]

STREAM = {"Content-Type": "application/connect+json"}
BYTES = {"Content-Type": "application/octet-stream"}


def framed(*messages):
    return b"".join(envelope(json.dumps(each).encode()) for each in messages)


def unframed(body):
    messages = []
    while body:
        end = 5 + int.from_bytes(body[1:5])
        messages.append(json.loads(body[5:end]))
        body = body[end:]
    return messages


def visit(url, method="GET", body=None, headers=None):
    return fetch(address_of(url), method, f"{urlsplit(url).path}?{urlsplit(url).query}", body, headers)


def test_processes_have_their_user_their_input_and_their_ending(e2b):
    sandbox = Sandbox.create(envs={"A": "sandbox", "B": "sandbox"})
    run = sandbox.commands.run

    assert run("echo $USER $PWD $A $B ${PORT-none}", envs={"B": "own"}).stdout == "user /home/user sandbox own none\n"
    assert run("id -un; pwd", user="root").stdout == "root\n/root\n"
    with pytest.raises(AuthenticationException, match="no user"):
        run("true", user="nobody-at-all")
    with pytest.raises(InvalidArgumentException, match="/home/user/missing"):
        run("true", cwd="missing")
    with pytest.raises(TimeoutException):
        run("echo $$ >pid; exec sleep 600", timeout=0.5)
    run("while kill -0 $(cat pid); do :; done")

    cat = run("cat; echo $X >&2; exit 3", background=True, stdin=True, envs={"X": "x"})
    cat.disconnect()
    assert [(each.pid, each.envs) for each in sandbox.commands.list()] == [(cat.pid, {"X": "x"})]
    again = sandbox.commands.connect(cat.pid)
    pieces = [{"data": {"input": {"stdin": base64.b64encode(each).decode()}}} for each in (b"one ", b"two ")]
    body = framed({"start": {"process": {"pid": cat.pid}}}, pieces[0], {"keepalive": {}}, pieces[1])
    assert unframed(e2b.envd(sandbox, "POST", "/process.Process/StreamInput", body, STREAM).body) == [{}, {}]
    again.send_stdin("three")
    again.close_stdin()
    with pytest.raises(CommandExitException) as failed:
        again.wait()
    assert (failed.value.exit_code, failed.value.stdout, failed.value.stderr) == (3, "one two three", "x\n")
    assert not sandbox.commands.kill(cat.pid)

    terminal, shown = sandbox.pty.create(PtySize(rows=24, cols=80)), []
    sandbox.pty.resize(terminal.pid, PtySize(rows=7, cols=99))
    sandbox.pty.send_stdin(terminal.pid, b"stty size; kill -KILL $$\n")
    with pytest.raises(CommandExitException) as failed:
        terminal.wait(on_pty=shown.append)
    assert (failed.value.exit_code, failed.value.error, b"7 99" in b"".join(shown)) == (-1, "signal: killed", True)

    start = {"process": {"cmd": "sleep", "args": ["600"]}, "tag": "mine"}
    headers = STREAM | {"Keepalive-Ping-Interval": "1", "Connect-Timeout-Ms": "1500"}
    *events, ending = unframed(e2b.envd(sandbox, "POST", "/process.Process/Start", framed(start), headers).body)
    assert ({"event": {"keepalive": {}}} in events, ending["error"]["code"]) == (True, "deadline_exceeded")

    bad = (b"", b"\0\0", b"\1" + framed(start)[1:], b"\0\xff\xff\xff\xff", framed(start, start), framed({"x": 1}))
    for body in bad:
        (ending,) = unframed(e2b.envd(sandbox, "POST", "/process.Process/Start", body, STREAM).body)
        assert ending["error"]["code"] == "invalid_argument"
    assert e2b.envd(sandbox, "POST", "/process.Process/List", b"", {"Content-Type": "application/proto"}).status == 415


def test_files_go_in_and_out_in_each_form_and_by_signed_urls(berth, e2b):
    sandbox = Sandbox.create()
    files, data = sandbox.files, bytes(range(256)) * 4000

    written = files.write_files([{"path": "/srv/a b;c", "data": data}, {"path": "d/é\\", "data": ""}])
    assert [each.path for each in written] == ["/srv/a b;c", "/home/user/d/é\\"]
    assert (files.read("/srv/a b;c", format="bytes"), files.get_info("/srv").owner) == (data, "user")
    files.write("/tmp/zipped", data, gzip=True, metadata={"by": "me"}, user="root")
    moved = files.rename("/tmp/zipped", "/tmp/below/moved")
    assert (moved.size, moved.owner, moved.metadata) == (len(data), "root", {"by": "me"})
    assert (files.make_dir("d/e/f"), files.make_dir("d")) == (True, False)
    assert [each.path.removeprefix("/home/user/d/") for each in files.list("d", depth=2)] == ["e", "e/f", "é\\"]
    for _ in range(2):
        files.remove("d")
    assert not files.exists("/srv/a b;c/below")
    with pytest.raises(FileNotFoundException):
        files.read("d")
    with pytest.raises(InvalidArgumentException):
        files.write("/srv", "a folder is there")

    form = {"Content-Type": "multipart/form-data; boundary=x"}
    cut = b'--x\r\nContent-Disposition: form-data; name="file"; filename="bad"\r\n\r\nhalf'
    zipped = BYTES | {"Content-Encoding": "gzip"}
    for body, headers in (
        (cut, form),
        (b"--x--\r\n", form),
        (b"no gzip", zipped),
        (gzip.compress(os.urandom(100_000))[:50_000], zipped),
        (gzip.compress(b"no checksum")[:-8], zipped),
        (gzip.compress(cut + os.urandom(100_000) + b"\r\n--x--\r\n")[:50_000], zipped | form),
        (b"", {"Content-Type": "text/plain"}),
    ):
        assert e2b.envd(sandbox, "POST", "/files?path=bad", body, headers).status == 400
    assert not files.exists("bad")

    whole = gzip.compress(cut + bytes(3_000_000) + b"\r\n--x--\r\n")
    assert e2b.envd(sandbox, "POST", "/files?path=form", whole, zipped | form).status == 200
    assert files.get_info("form").size == 3_000_004

    page = b"<script>alert(1)</script>"
    assert visit(sandbox.upload_url("page.html"), "POST", gzip.compress(page), zipped).status == 200
    box, url = berth.client.actors.named(sandbox.sandbox_id), sandbox.download_url("page.html", None, 600)
    box.suspend()
    reply = visit(url)
    assert (reply.body, reply.headers["Content-Type"]) == (page, "application/octet-stream")
    assert reply.headers["Content-Security-Policy"].startswith("sandbox")
    assert visit(url, headers={"Range": "bytes=1-6"}).body == b"script"
    others = (url.replace("page.html", "other"), url + "&username=root", url.partition("&")[0], url + "0")
    assert {visit(each).status for each in (*others, sandbox.download_url("page.html", None, -5))} == {401}
    assert visit(url, "POST", b"", BYTES).status == 401
    stranger = {"X-Access-Token": E2b(berth, "other").key}
    assert e2b.envd(sandbox, "GET", "/files?path=page.html", headers=stranger).status == 401


async def test_streams_last_through_a_suspend_and_a_fork_and_end_with_the_sandbox(berth, e2b):
    sandbox, output, changes = await AsyncSandbox.create(), [], asyncio.Queue()
    box = berth.client.actors.named(sandbox.sandbox_id)
    watch = await sandbox.files.watch_dir(".", changes.put_nowait, recursive=True)
    counting = "seq 1 20000; head -1; seq 20001 40000"
    command = await sandbox.commands.run(counting, background=True, stdin=True, on_stdout=output.append)
    doomed = await sandbox.commands.run("sleep 600", background=True)

    await asyncio.to_thread(box.suspend)
    twin = await asyncio.to_thread(box.fork)
    assert len(twin.commands()) == 2
    await sandbox.files.make_dir("made")
    await command.send_stdin("between\n")

    numbers = [str(number) for number in range(1, 40001)]
    assert (await command.wait()).stdout.split() == [*numbers[:20000], "between", *numbers[20000:]]
    assert (await changes.get()).name == "made"
    await watch.stop()
    await sandbox.kill()
    with pytest.raises(TimeoutException, match="was killed"):
        await doomed.wait()
