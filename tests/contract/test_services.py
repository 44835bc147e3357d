"""What every runtime does for tasks that last: ports, restarts in place, probes, users, mounts and secrets."""

import asyncio
import os
import pwd
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from secrets import token_hex

import pytest

from berth.agent.runtimes.base import Exit
from berth.model.api.status import Reason
from berth.model.attempts import Secrets
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Mount
from tests.contract.node import eventually, free_port

FOREVER = "echo ready; exec sleep 600"
SERVER = """
import http.server, os, signal, sys
signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
open("port", "w").write(os.environ["PORT"])
http.server.HTTPServer(("0.0.0.0" if {boxed} else "127.0.0.1", int(os.environ["PORT"])), {handler}).serve_forever()
"""

as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can be another user")


def server(node):
    return SERVER.format(boxed=node.name is RuntimeName.GVISOR, handler="http.server.SimpleHTTPRequestHandler")


async def test_a_service_listens_on_the_port_that_it_chose_and_is_told_to_stop(node):
    port = str(free_port())
    attempt = await node.start(node.launch("python3", "-S", "-c", server(node), env={"PORT": port}, service=True))
    assert await node.get(attempt, "/port") == port
    await node.runtime.stop(attempt, grace_s=60)
    assert await node.runtime.wait(attempt) == Exit(7)


async def test_a_service_is_not_started_where_another_program_would_answer_for_it(node):
    if node.name is RuntimeName.GVISOR:
        pytest.skip("a sandbox has its own ports")
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", port := free_port()):
        error = await node.refusal(node.launch("sleep", "600", env={"PORT": str(port)}, service=True))
    assert (error.reason, f"Port {port} is already in use" in str(error)) == (Reason.START_FAILED, True)


async def test_an_attempt_can_be_started_again_afresh_and_adds_to_its_log(node):
    launch = node.launch("sh", "-c", "test -e mark && echo stale; touch mark; echo ran; exit 4", service=True)
    for _ in range(2):
        await node.start(launch)
        assert await node.runtime.wait(launch.attempt) == Exit(4)
        await node.runtime.destroy(launch.attempt)
    assert node.log(launch.attempt) == "ran\nran\n"


async def test_a_cancelled_probe_is_killed_with_its_children_and_spares_the_others(node):
    attempt, nap = await node.script(FOREVER, service=True), f"600.{int(token_hex(3), 16)}"
    hung = asyncio.create_task(node.runtime.probe(attempt, ["sh", "-c", f"sleep {nap} & touch hung; wait"]))
    while not await node.runtime.probe(attempt, ["test", "-e", "hung"]):
        pass
    napping = ["sh", "-c", f"cat /proc/[0-9]*/cmdline | tr '\\0' ' ' | grep -q 'slee[p] {nap}'"]
    assert await node.runtime.probe(attempt, napping)
    hung.cancel()
    await asyncio.wait([hung])
    async with asyncio.timeout(30):
        while await node.runtime.probe(attempt, napping):
            pass


@pytest.mark.slow
async def test_probes_leave_nothing_behind_whenever_they_are_cancelled(node):
    attempt = await node.script(FOREVER, service=True)

    def held():
        files = [path for path in node.home.folder.rglob("*") if "probe" in path.name]
        return len(list(Path("/proc/self/fd").iterdir())), len(files)

    assert await node.runtime.probe(attempt, ["true"])
    before = held()
    for patience_s in (0, 0.002, 0.01, 0.03, 0.06, 0.1):
        with suppress(TimeoutError):
            await asyncio.wait_for(node.runtime.probe(attempt, ["sleep", "601"]), patience_s)
    await eventually(lambda: held() == before and not any("601" in line.split() for line in node.processes().values()))


@as_root
async def test_a_task_runs_as_its_user_in_a_folder_of_its_own(node):
    node.home.folder.mkdir(mode=0o700, exist_ok=True)
    script = f'id -u; id -G; echo more >>"$PWD/mine" && cat mine && touch "$PWD/new" && {FOREVER}'
    attempt = await node.script(script, user="4321:4322", files={"mine": "some "})
    assert node.log(attempt) == "4321\n4322\nsome more\nready\n"
    assert await node.runtime.probe(attempt, ["sh", "-c", 'test "$(id -u)" = 4321 -a -e new'])
    assert not await node.runtime.probe(attempt, ["ls", str(node.home.logs)])


async def test_an_unknown_user_is_the_tasks_fault(node):
    error = await node.refusal(node.launch("true", user="no-such-user"))
    assert (error.reason, "no-such-user" in str(error)) == (Reason.START_FAILED, True)


@as_root
async def test_a_process_has_given_up_root_before_its_variables_apply(new_node):
    node = await new_node("process")
    _, output = await node.run("/usr/bin/id", "-u", user="nobody", env={"LD_PRELOAD": "/no/such/library.so"})
    assert output.count("/no/such/library.so") == 1  # The loader's complaint, for the task's program alone.
    assert output.endswith(f"{pwd.getpwnam('nobody').pw_uid}\n")


async def test_an_agent_that_is_not_root_cannot_run_a_task_as_another(new_node, monkeypatch):
    node = await new_node("process")
    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    error = await node.refusal(node.launch("true", user="4321"))
    assert (error.reason, "root" in str(error)) == (Reason.START_FAILED, True)


@pytest.fixture
def shared(tmp_path):
    (folder := tmp_path / "shared, with: all").mkdir()
    (folder / "given").write_text("given")
    return folder


async def test_a_mount_is_shared_with_the_host_and_outlasts_the_task(node, shared):
    mounts = (Mount(host=str(shared), path="in/data"), Mount(host=str(shared / "given"), path="single"))
    ending = await node.run("sh", "-c", "cat in/data/given single; echo made >in/data/made", mounts=mounts)
    assert ending == (Exit(0), "givengiven")
    await node.runtime.destroy("attempt0")
    assert {path.name: path.read_text() for path in shared.iterdir()} == {"given": "given", "made": "made\n"}


@as_root
async def test_a_users_task_does_not_take_over_what_is_mounted(node, shared):
    await node.run("true", user="4321", mounts=(Mount(host=str(shared), path="data"),))
    assert [path.stat().st_uid for path in (shared, shared / "given")] == [0, 0]


async def test_a_read_only_mount_is_never_written_to(node, shared):
    mounts = (Mount(host=str(shared), path="data", read_only=True),)
    if node.name is RuntimeName.PROCESS:
        assert (await node.refusal(node.launch("true", mounts=mounts))).reason is Reason.START_FAILED
    else:
        _, output = await node.run("sh", "-c", "cat data/given; touch data/made", mounts=mounts)
        assert (output.startswith("given"), "Read-only" in output) == (True, True)


async def test_a_mount_of_what_the_host_lacks_is_the_tasks_fault(node, tmp_path):
    error = await node.refusal(node.launch("true", mounts=(Mount(host=str(tmp_path / "absent"), path="data"),)))
    assert (error.reason, "absent" in str(error)) == (Reason.START_FAILED, True)


async def test_a_process_mount_is_not_made_within_another(new_node, shared):
    node = await new_node("process")
    mounts = (Mount(host=str(shared), path="a"), Mount(host=str(shared), path="a/b/c"))
    assert (await node.refusal(node.launch("true", mounts=mounts))).reason is Reason.START_FAILED
    assert [path.name for path in shared.iterdir()] == ["given"]


async def test_secrets_reach_the_task_and_no_command_line_and_leave_no_trace(node, monkeypatch):
    word, spawned, posix_spawn = token_hex(12), [], os.posix_spawn
    monkeypatch.setattr(os, "posix_spawn", lambda *all_, **more: spawned.append(all_[1]) or posix_spawn(*all_, **more))
    secrets = Secrets(env={"KEY": f"{word}\nline 2", "odd.name": word, "EMPTY": ""}, files={"key": word})
    check = 'test "$KEY" = "$(cat key; echo; echo line 2)" -a "${EMPTY-unset}" = "" -a "$0" = \'$\'"(KEY)"'
    attempt = await node.start(node.launch("sh", "-c", f"{check}; echo $?; {FOREVER}", "$(KEY)", secrets=secrets))
    await eventually(lambda: "ready" in node.log(attempt))
    assert node.log(attempt) == "0\nready\n"
    assert await node.runtime.probe(attempt, ["sh", "-c", check, "$(KEY)"])
    assert word not in repr([spawned, node.processes()])
    assert not [path for path in holding(word, node) if open_to_others(path, node.home.folder)]
    await node.runtime.destroy(attempt)
    assert holding(word, node) == []


def holding(word, node):
    podmans = ["/var/lib/containers", "/run/containers", "/run/libpod", "/run/runc"] if node.flavor == "podman" else []
    skipped = ["--exclude-dir=overlay", "--devices=skip"]  # Images' layers.
    search = [shutil.which("grep"), "-rlsZ", *skipped, "-f", "-", node.home.folder, *podmans]
    found = subprocess.run(search, input=word, capture_output=True, text=True).stdout
    return [Path(name) for name in found.split("\0") if name]


def open_to_others(path, data_folder):
    guards = [parent for parent in path.parents if parent not in data_folder.parents]
    return path.stat().st_mode & 0o044 and all(parent.stat().st_mode & 0o011 for parent in guards)
