"""An actor's guest, as each runtime starts it and keeps it."""

import asyncio
import hashlib
import socket
from contextlib import suppress
from pathlib import Path

import pytest

from berth.agent.host import HostError
from berth.agent.linux.processes import is_alive
from berth.model.api.status import Reason
from berth.model.attempts import ActorLaunch
from tests.contract.guest import Guest, passive, serving
from tests.contract.node import eventually
from tests.guest_calls import gather

gvisor_only = pytest.mark.gvisor
TERMINAL = {"rows": 24, "cols": 80}


@pytest.fixture(params=["process", "process-no-cgroups", pytest.param("gvisor", marks=gvisor_only)])
async def node(request, new_node):
    return await new_node(request.param)


async def test_one_guest_serves_concurrent_first_calls_and_the_next_agent_and_is_replaced_if_killed(node):
    guest = await serving(node, env={"MODE": "test", "a.b": "odd"})
    (first,) = set(await asyncio.gather(*(guest.says("echo $PPID") for _ in range(4))))
    assert await guest.says('echo $MODE; ls; cat "$BERTH_ACTOR_FILE"') == "test\nactor.py\na"
    assert await node.ask(guest.attempt, "os.environ['a.b']") == "odd"
    await guest.run(["cat"], id="cat", stdin=True, background=True)

    await node.restart()
    await node.runtime.adopt(node.launches[guest.attempt])
    await guest.feed("cat", b"still here", close=True)
    assert (await guest.output("cat")).out == b"still here"

    await node.ask(guest.attempt, f"os.kill({first.strip()}, 9)")
    assert await guest.says("echo $PPID") != first
    assert len(await guest.commands()) == 1


async def test_commands_run_as_the_tasks_user(node):
    if node.flavor != "gvisor" and not (Path("/usr/bin/python3").exists() and Path.home() == Path("/root")):
        pytest.skip("needs root, and a Python that anyone may run")
    actor = ActorLaunch(name="a", revision="r")
    guest = Guest(node, await node.start(node.launch("sleep", "600", actor=actor, user="65534")))
    await guest.call("PUT", "/files", b"mine", path="note")
    assert await guest.says("id -u; stat -c %u note") == "65534\n65534\n"


async def test_a_time_limit_kills_even_a_daemon_and_spares_other_commands(node):
    guest = await serving(node)
    await guest.run(["sleep", "600"], id="other", background=True)
    ran = await guest.run("(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600", timeout=1)
    assert (ran.code, ran.timed_out) == (137, True)
    await guest.says(f"while grep -qs '(sleep) [^Z]' /proc/{int(ran.out)}/stat; do :; done")
    assert (await guest.commands())["other"]["running"]


@pytest.mark.parametrize("flavor", ["process", "process-no-cgroups"])
async def test_a_plain_process_keeps_its_files_but_not_its_commands_and_has_no_ports(new_node, flavor):
    guest = await serving(node := await new_node(flavor))
    await guest.call("PUT", "/files", b"kept", path="note")
    pids = [(await guest.run(["sleep", "600"], background=True)).pid, int(await guest.says("sleep 600 & echo $!"))]
    assert await guest.refusal("CONNECT", ":80") == "Invalid"
    snapshot = await node.suspend(guest.attempt)
    await eventually(lambda: not any(map(is_alive, pids)))
    with pytest.raises(HostError, match="stopped"):
        await guest.commands()
    guest = await serving(node, snapshot)
    assert (await guest.commands(), await guest.call("GET", "/files", path="note")) == ({}, b"kept")


async def test_a_destroy_in_the_middle_of_a_guests_start_leaves_nothing(node):
    actor = await node.actor()
    calling = asyncio.create_task(node.runtime.call_guest(actor))
    await eventually(lambda: any(node.home.folder.rglob("settings.json")))
    await node.runtime.destroy(actor)
    with suppress(HostError):
        (await calling).close()
    with pytest.raises(HostError, match="stopped"):
        await node.runtime.call_guest(actor)


@gvisor_only
@pytest.mark.parametrize("start", [passive, serving])
async def test_no_command_spoils_a_snapshot_and_each_copy_carries_them_all_on(gvisor, start):
    guest = await start(gvisor, await gvisor.suspend((await start(gvisor)).attempt))
    orphan = int(await guest.says("sleep 100 3</run/berth/key & echo $!"))
    await guest.run(["sh"], id="shell", tty=TERMINAL, stdin=True, background=True)
    await guest.feed("shell", b"kept=41\n")
    with await asyncio.to_thread(guest.calls.connect) as upload:
        await guest.run(["cat"], id="cat", stdin=True, background=True)
        upload.sendall(b"POST /commands/cat/stdin HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n7\r\nbefore \r\n")
        await guest.output("cat", until=b"before")
        snapshot = await gvisor.suspend(guest.attempt)

    for word in (b"one", b"two"):
        guest = await start(gvisor, snapshot)
        await guest.feed("cat", word, close=True)
        assert (await guest.output("cat")).out == b"before " + word
        await guest.feed("shell", b"exit $((kept + 1))\n")
        assert (await guest.wait("shell")).code == 42
        assert await guest.says(f"cat /proc/{orphan}/cmdline") == "sleep\x00100\x00"
        assert await guest.says("ls /run/berth") == "actor\nalarms\nkey\n"


@gvisor_only
async def test_a_suspend_waits_for_a_guest_that_is_starting(gvisor):
    actor = await gvisor.actor()
    calling = asyncio.create_task(gvisor.runtime.call_guest(actor))
    await eventually(lambda: any(gvisor.home.folder.rglob("settings.json")))
    snapshot = await gvisor.suspend(actor)
    await asyncio.gather(calling, return_exceptions=True)
    assert await (await serving(gvisor, snapshot)).says("echo well") == "well\n"


@gvisor_only
async def test_a_passive_sandbox_outlasts_a_massacre_reaps_orphans_and_stops_at_once(gvisor):
    guest = await passive(gvisor)
    await guest.run(["sleep", "600"], id="victim", background=True)
    # The first words prove that this is the sandbox, where the guest is process 1.
    await guest.run('test "$PPID" = 1 && { pkill -9 "pyth[o]n"; pkill -9 -f "pyth[o]n"; kill 1; kill -9 -1; }')
    assert (await guest.wait("victim")).code == 137
    orphan = int(await guest.says("sh -c 'exit 0' & echo $!"))
    await guest.says(f"while test -e /proc/{orphan}; do :; done")
    await asyncio.wait_for(gvisor.runtime.stop(guest.attempt, 600), 30)


@gvisor_only
@pytest.mark.slow
async def test_a_sandbox_that_has_lost_its_launcher_still_gets_a_guest_after_each_wake(gvisor):
    guest = await serving(gvisor)
    await gvisor.ask(guest.attempt, "os.getpid() == 1 and os.kill(-1, 9)")
    await guest.says("echo kept >note; sleep 100 &")
    assert await (await serving(gvisor, await gvisor.suspend(guest.attempt))).says("cat note") == "kept\n"


@gvisor_only
async def test_only_the_present_attempts_key_opens_the_guest(gvisor):
    guest = await passive(gvisor)
    old_key = await guest.call("GET", "/files", path="/run/berth/key")
    guest = await passive(gvisor, await gvisor.suspend(guest.attempt))
    address = gvisor.runtime._attempts[guest.attempt].network.guest_address
    for _before_and_after_it_has_a_key in range(2):
        for line in (old_key, b"", b"GET /commands HTTP/1.1\r"):
            reader, writer = await asyncio.open_connection(address.host, address.port)
            writer.write(line + b"\n")
            assert await reader.read() == b""
            writer.close()
        assert await guest.commands() == {}


@gvisor_only
async def test_a_terminal_has_a_size_that_can_change_and_takes_an_interrupt(gvisor):
    guest = await passive(gvisor)
    script = "trap 'stty size' WINCH; trap 'exit 7' INT; stty size; while :; do read x; done"
    await guest.run(script, id="t", tty=TERMINAL, stdin=True, background=True)
    await guest.output("t", until=b"24 80\r\n")
    await guest.call("POST", "/commands/t/resize", rows=50, cols=132)
    await guest.output("t", until=b"50 132\r\n")
    await guest.feed("t", b"\x03")
    assert (await guest.wait("t")).code == 7
    await guest.run(["cat"], id="cat", tty=TERMINAL, stdin=True, background=True)
    await guest.feed("cat", b"half a line", close=True)
    assert (await guest.wait("cat")).code == 0
    assert await guest.says("echo brief", tty=TERMINAL) == "brief\r\n"


DIGESTER = """\
import hashlib, socket, sys
places = [(host, port) for port, host in enumerate(sys.argv[1:], 9000)]
listeners = [socket.create_server(at, family=socket.AF_INET6 if ":" in at[0] else socket.AF_INET) for at in places]
print("ready", flush=True)
for listener in listeners:
    with listener.accept()[0] as caller:
        caller.sendall(hashlib.sha256(caller.makefile("rb").read()).digest())
"""


@gvisor_only
async def test_any_port_is_reached_with_half_close(gvisor):
    guest, hosts, data = await passive(gvisor), ["127.0.0.1", "::1", "198.19.0.2"], bytes(range(256)) * 8000
    await guest.run(["python3", "-S", "-c", DIGESTER, *hosts], id="server", background=True)
    assert (await guest.output("server", until=b"ready")).err == b""

    def digest(port):
        connection, answer = guest.calls.tunnel(port)
        with connection:
            assert answer == b"HTTP/1.1 200 OK\r\n\r\n"
            connection.sendall(data)
            connection.shutdown(socket.SHUT_WR)
            return connection.makefile("rb").read()

    for port in (9000, 9001, 9002):
        assert await asyncio.to_thread(digest, port) == hashlib.sha256(data).digest()
    connection, answer = await guest.tunnel(9003)
    with connection:
        assert answer.startswith(b"HTTP/1.1 502")


@gvisor_only
async def test_a_flood_of_output_arrives_whole(gvisor):
    guest = await passive(gvisor)

    def count():
        with guest.calls.start(["head", "-c", str(20 << 20), "/dev/zero"]) as stream:
            return sum(len(value) for kind, value in stream if kind == "O"), gather(stream).lost

    assert await asyncio.to_thread(count) == (20 << 20, 0)


@gvisor_only
@pytest.mark.parametrize("command", [(), ("httpd", "-f", "-p", "$(PORT)")])
@pytest.mark.slow
async def test_an_image_without_python_gets_a_copy_that_its_snapshot_holds(gvisor, layout, command):
    async def start(restore=None):
        actor = ActorLaunch(name="a", revision="r", restore=restore)
        launch = gvisor.launch(*command, actor=actor, image=layout.reference, passive=not command)
        return Guest(gvisor, await gvisor.start(launch))

    guest = await start()
    assert await guest.says("echo $FROM $PWD $(id -u)") == "image /srv 1000\n"
    await guest.run(["cat"], id="cat", stdin=True, background=True)
    guest = await start(await gvisor.suspend(guest.attempt))
    await guest.feed("cat", b"alive", close=True)
    assert (await guest.output("cat")).out == b"alive"
    await guest.call("PUT", "/archive", await guest.call("GET", "/archive", path="/srv"), path="/tmp/copy")
    assert await guest.call("GET", "/files", path="/tmp/copy/srv/index.html") == b"first"
    await guest.call("DELETE", "/files", path="/tmp/copy", recursive="true")


@gvisor_only
async def test_an_actor_is_still_process_1_and_a_missing_program_still_fails_its_start(gvisor):
    assert await gvisor.ask(await gvisor.actor(), "os.getpid(), 'PWD' in os.environ") == (1, False)
    error = await gvisor.refusal(gvisor.launch("no-such-program", actor=ActorLaunch(name="a", revision="r")))
    assert error.reason is Reason.START_FAILED
