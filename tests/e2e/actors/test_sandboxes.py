"""Sandboxes as the builder of an agent meets them: through the SDK, and through the MCP tools."""

import asyncio
import base64
import os
import random
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import Client, StdioServerParameters

import berth as sdk
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import BERTH, address_of, environment
from tests.paths import EXAMPLES

pytestmark = pytest.mark.gvisor
shared = pytest.mark.shares_berth

EVERY_BYTE = bytes(range(256))
SERVER = """
import http.server, pathlib
notes = []
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        notes.extend(self.path.split("/")[2:])
        name = pathlib.Path("/run/berth/actor").read_text().strip()
        print(name, self.path, flush=True)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(" ".join([name + ":", *notes]).encode())
    def log_message(self, *_): pass
server = http.server.HTTPServer(("127.0.0.1", 8000), Handler)
print("listening", flush=True)
server.serve_forever()
"""
# It runs in a process of its own, so that the peak of its memory is the client's alone.
BULK = """
import berth, hashlib, os
from tests.paths import EXAMPLES
def stream(megabytes, digest):
    block = os.urandom(2**20)
    for number in range(megabytes):
        digest.update(piece := b"%8d" % number + block[8:])
        yield piece
peak = lambda: int(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0]) * 1024
box = berth.connect().actors.get("box")
before, sent, read = peak(), hashlib.sha1(), hashlib.sha1()
box.write_file("/big", stream(1024, sent))
with box.open("/big") as file:
    assert hashlib.file_digest(file, "sha1").digest() == sent.digest()
box.remove("/big")
box.write_file("/less", stream(100, sent := hashlib.sha1()))
with box.stream(["cat", "/less"]) as command:
    for piece in command:
        read.update(piece.data)
assert (command.exit_code, read.digest()) == (0, sent.digest())
result = box.exec(["cat", "/less"], keep_bytes=2**20)
assert (len(result.stdout_bytes), result.dropped_bytes) == (2**20, 99 * 2**20)
print(peak() - before)
"""
MAX_GROWTH_BYTES = 48 * 2**20


@pytest.fixture
def client(berth, monkeypatch):
    monkeypatch.setenv("BERTH_DATA_DIR", str(berth.machines[0].folder))
    for name in ("BERTH_SERVER", "BERTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    with sdk.connect() as client:
        yield client


def visit(box, path="/"):
    endpoint = box.endpoint(8000)
    reply = fetch(address_of(endpoint.url), "GET", path, None, endpoint.headers)
    assert reply.status == 200, reply.body
    return reply.body.decode()


def contents(folder):
    """All that a copy must keep."""
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else path.is_dir() or (path.read_bytes(), path.stat().st_mode & 0o100)
        )
        for path in folder.rglob("*")
    }


def output_so_far(command, lines):
    text = ""
    for piece in command:
        if (text := text + piece.text).count("\n") >= lines:
            break
    return text.splitlines()


@pytest.mark.slow
def test_an_agents_day(berth, client, tmp_path):
    (project := tmp_path / "project").joinpath("data/empty").mkdir(parents=True)
    (project / "server.py").write_text(SERVER)
    (project / "server.py").chmod(0o755)
    (project / "data/blob").write_bytes(random.Random(0).randbytes(3_000_001))
    (project / os.fsdecode(b"data/\xff \n%41")).write_bytes(EVERY_BYTE)
    (project / "latest").symlink_to("data/blob")
    original = contents(project)

    box = client.actors.create("box", template="python")
    box.upload(project, "/project")
    server = box.start(["python3", "server.py"], cwd="/project")
    assert output_so_far(server, 1) == ["listening"]
    assert visit(box, "/note/morning") == "box: morning"
    box.suspend()

    a, b, c = forks = [box.fork(name) for name in "abc"]
    assert len({fork.exec("head -c 16 /dev/urandom").stdout_bytes for fork in forks}) == 3
    b.snapshot("noon")
    for fork in forks:
        visit(fork, f"/note/{fork.name}")
        fork.write_file("/project/mine", fork.name.encode() + EVERY_BYTE)
    a.exec("printf '\\377' >> data/blob", cwd="/project", check=True)
    b.remove("/project/data", recursive=True)
    b.rollback("noon")
    c.remove("/project/latest")
    c.suspend()

    with a.stream("echo before; read line; echo $line; echo once >> /runs", stdin=True) as waiting:
        assert output_so_far(waiting, 1) == ["before"]
        berth.node.kill()
        restarting = berth.meanwhile(berth.node.start)
        waiting.write("after\n")
        assert (waiting.result().stdout, waiting.exit_code, a.read_file("/runs")) == ("after\n", 0, b"once\n")
    restarting.result()

    expected = {
        box: original,
        a: original | {"mine": (b"a" + EVERY_BYTE, 0), "data/blob": (original["data/blob"][0] + b"\xff", 0)},
        b: original,
        c: {name: it for name, it in original.items() if name != "latest"} | {"mine": (b"c" + EVERY_BYTE, 0)},
    }
    for each, files in expected.items():
        assert each.download("/project", tmp_path / each.name) == []
        assert contents(tmp_path / each.name) == files
    assert [visit(each) for each in expected] == ["box: morning", "a: morning a", "b: morning", "c: morning c"]
    assert output_so_far(c.attach(server.id), 4) == ["listening", "box /note/morning", "c /note/c", "c /"]
    assert (list(b.info().snapshots), b.info().forked_from) == (["noon"], "box")


@pytest.mark.slow
@shared
def test_commands_take_and_give_any_bytes(client):
    box = client.actors.create("box", template="python")
    result = box.exec(["python3", "-c", "print(6 * 7)"])
    assert (result.exit_code, result.stdout, result.stderr) == (0, "42\n", "")

    data = EVERY_BYTE * 20_000
    result = box.exec("tee /copy; cat /copy >&2; exit 3", stdin=data)
    assert (result.exit_code, result.stdout_bytes == data, result.stderr_bytes == data) == (3, True, True)
    assert box.exec("echo $A; pwd", env={"A": "é"}, cwd="/tmp").stdout == "é\n/tmp\n"
    assert box.exec(["head", "-c", "1"], stdin=iter(lambda: b"y" * 100_000, None)).stdout == "y"
    assert box.exec(["no-such-program"]).exit_code == 127

    result = box.exec("echo begun; sleep 600 & sleep 600", timeout_s=0.5)
    assert (result.timed_out, result.stdout) == (True, "begun\n")

    box.make_folder("/a/b")
    assert [(entry.path, entry.type) for entry in box.list_files("/a")] == [("/a/b", "folder")]
    with pytest.raises(sdk.NotFound, match="/a/c"):
        box.read_file("/a/c")


@pytest.mark.slow
@shared
def test_a_command_outlasts_a_suspend_and_a_fork_and_not_a_rollback(client):
    box = client.actors.create("box")
    box.snapshot("empty")
    with box.stream(["cat"], stdin=True) as cat:
        for line, interruption in (("one", box.suspend), ("two", box.fork)):
            interruption()
            cat.write(line + "\n")
            assert output_so_far(cat, 1) == [line]
        box.rollback("empty")
        with pytest.raises(sdk.NotFound):
            cat.result()
    assert box.commands() == []


@shared
def test_the_asynchronous_client_runs_many_commands_at_once_and_kills_what_is_cancelled(berth):
    over_tls = berth.api_url.replace("http:", "https:")

    async def work():
        async with sdk.connect_async(over_tls, berth.token("editor")) as client:
            box = await client.actors.create()
            results = await asyncio.gather(*(box.exec(["cat"], stdin=str(number)) for number in range(20)))
            assert [result.stdout for result in results] == list(map(str, range(20)))

            await box.write_file("/a", data := EVERY_BYTE * 40_000)
            assert await box.read_file("/a") == data

            heard = asyncio.Queue()
            task = asyncio.create_task(box.exec("echo up; sleep 600", on_stdout=heard.put))
            await heard.get()
            task.cancel()
            await asyncio.wait([task])
            assert await box.attach((await box.commands())[-1].id).wait(timeout_s=20) == 137

    asyncio.run(work())


@shared
@pytest.mark.slow
def test_a_client_inside_a_sandbox_outlasts_its_wakes(client):
    task = {"image": "host", "passive": True, "api": {"role": "viewer"}}
    client.apply(
        [{"apiVersion": "berth/v1", "kind": "ActorTemplate", "metadata": {"name": "t"}, "spec": {"task": task}}]
    )
    box = client.actors.create("box", template="t")
    box.upload(Path(sdk.__file__).parent, "/lib-here/berth")
    code = "import berth\nclient = berth.connect()\nwhile input(): print(len(client.actors.list()))"
    with box.stream(["python3", "-uc", code], cwd="/lib-here", stdin=True) as inner:
        for count in "12":
            inner.write("go\n")
            assert output_so_far(inner, 1) == [count]
            box.fork()


@shared
@pytest.mark.slow
def test_the_example_agent_finds_the_fix(client):
    example = EXAMPLES / "agent.py"
    printed = subprocess.run([sys.executable, example], capture_output=True, text=True, check=True).stdout
    assert printed.endswith("return sum(numbers) / len(numbers)\n")
    assert client.actors.list() == []


@shared
def test_a_model_works_through_the_mcp_tools(client):
    async def work():
        async with Client(
            StdioServerParameters(command=BERTH[0], args=[*BERTH[1:], "mcp"], env=dict(os.environ))
        ) as mcp:

            async def call(tool, **arguments):
                reply = await mcp.call_tool(tool, arguments)
                assert not reply.is_error, reply.content
                return reply.structured_content

            box = await call("create_sandbox")
            await call("write_file", **box, path="/p/a", content="/wA=", encoding="base64")
            job = await call("exec", **box, command="echo up; sleep 600", background=True)
            twin = await call("fork_sandbox", **box, name="twin")
            assert (await call("exec", **twin, command="cat > /p/a; ls /p", stdin="hé"))["stdout"] == "a\n"
            assert [(await call("read_file", **each, path="/p/a"))["content"] for each in (box, twin)] == ["/wA=", "hé"]
            assert (await call("read_file", **twin, path="/p/a", offset=1))["content"] == "é"
            assert (await call("list_files", **twin, path="/p"))["entries"] == [
                {"name": "a", "type": "file", "size": 3}
            ]
            so_far = await call("command_output", **twin, command_id=job["command_id"])
            assert (so_far["stdout"], so_far["exit_code"]) == ("up\n", None)
            await call("kill_command", **twin, command_id=job["command_id"])
            assert (await call("command_output", **twin, command_id=job["command_id"], wait_s=60))["exit_code"] == 143
            await call("delete_sandbox", **box)
            assert (await call("list_sandboxes"))["sandboxes"] == ["twin"]

    asyncio.run(work())


@pytest.mark.slow
@shared
def test_a_model_runs_code_through_mcp_and_gets_images_as_images(client):
    drawing = "from PIL import Image; x = 2; print('drawn'); Image.new('RGB', (x, x))"

    async def work():
        async with Client(
            StdioServerParameters(command=BERTH[0], args=[*BERTH[1:], "mcp"], env=dict(os.environ))
        ) as mcp:
            box = (await mcp.call_tool("create_sandbox", {})).structured_content
            runs = ({"code": drawing}, {"code": "x"}, {"code": "x", "restart": True})
            return [(await mcp.call_tool("run_code", box | each)).content for each in runs]

    (text, image), (kept,), (forgotten,) = asyncio.run(work())

    assert (text.text, kept.text) == ("[stdout]\ndrawn\n", "[result]\n2")
    assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
    assert forgotten.text.endswith("NameError: name 'x' is not defined")


def peak_bytes(machine):
    status = Path(f"/proc/{machine.process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.slow
def test_a_gigabyte_file_and_100_mb_of_output_pass_in_bounded_memory(cluster):
    server, agent = cluster.server(), cluster.agent()
    box = cluster.client.actors.create("box")
    box.exec(["true"], check=True)
    for machine in (server, agent):
        Path(f"/proc/{machine.process.pid}/clear_refs").write_text("5")  # Forget the peak of its start-up.
    before = {machine: peak_bytes(machine) for machine in (server, agent)}

    done = subprocess.run([sys.executable, "-c", BULK], env=environment(**server.env), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    growth = {"client": int(done.stdout)} | {each.name: peak_bytes(each) - peak for each, peak in before.items()}
    print("Growth of peak memory, in bytes:", growth)
    assert max(growth.values()) < MAX_GROWTH_BYTES
    box.delete()
