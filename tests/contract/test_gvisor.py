"""What only a sandbox promises: isolation, whole snapshots, spares, and knowing what a snapshot needs."""

import asyncio
import shlex
import socket
import subprocess
from pathlib import Path

import pytest
from msgspec.structs import replace

from berth.agent.host import HostError
from berth.agent.runtimes.gvisor.images import host_image
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.agent.runtimes.gvisor.start import planner, spare_pool
from berth.model.api.status import Reason
from berth.model.names import Key, Kind
from tests import hosts
from tests.contract.node import ask_over, eventually, kill

pytestmark = pytest.mark.gvisor


def sandboxes(node):
    return set((node.home.folder / "gvisor/sandboxes").iterdir())


def spare_folders(node):
    return {folder for folder in sandboxes(node) if not (folder / "attempt").is_symlink()}


async def full_pool(node):
    """Wait until one revision's spares have been created."""
    wanted = spare_pool.MAX_PER_REVISION
    await eventually(lambda: sum((folder / "pid").exists() for folder in spare_folders(node)) == wanted)
    return spare_folders(node)


def wrap_runsc(path, monkeypatch, script):
    path.write_text(f'#!/bin/sh\n{script}\nexec {shlex.quote(str(find_runsc().path))} "$@"\n')
    path.chmod(0o755)
    monkeypatch.setenv("BERTH_RUNSC", str(path))


async def test_a_sandbox_reaches_neither_the_host_nor_another_sandbox(new_node):
    node, neighbour = await new_node("gvisor"), await new_node("gvisor")
    actor, other = await asyncio.gather(node.actor(), neighbour.actor())
    host = await node.ask(actor, "caller")
    # Bound to the sandbox's link and to loopback alone, so that no other machine could call them.
    (link,) = hosts.links(node.home.installation)
    with (
        socket.socket() as tcp,
        socket.socket(type=socket.SOCK_DGRAM) as udp,
        socket.create_server(("127.0.0.1", 0)) as local,
    ):
        port = local.getsockname()[1]
        for listener in (tcp, udp):
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, link.encode())
            listener.bind(("", 0))
            listener.setblocking(False)
        tcp.listen()
        targets = [(host, tcp.getsockname()[1]), (host, port), ("127.0.0.1", port), ("::1", port)]
        targets.append((neighbour.addresses[other].host, neighbour.addresses[other].port))
        assert await node.ask(actor, f"[target for target in {targets} if reaches(*target)]") == []
        await node.ask(actor, f"reaches(caller, {udp.getsockname()[1]}, socket.SOCK_DGRAM)")
        assert await node.ask(actor, "reaches('127.0.0.1', int(os.environ['PORT']))")
        with pytest.raises(BlockingIOError):
            udp.recv(99)


async def test_not_even_a_call_from_the_tasks_own_port_gets_out(gvisor):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        program = f"""
import os, socket
caller = socket.socket()
caller.settimeout(0.5)
caller.bind(("", int(os.environ["PORT"])))
caller.connect(("198.19.0.1", {listener.getsockname()[1]}))
"""
        _, output = await gvisor.run("python3", "-S", "-c", program)
    assert "Connection refused" in output


CALLER = """
import os, socket, sys
for port in sys.argv[1:]:
    try:
        print(socket.create_connection((os.environ["DB_HOST"], int(port)), 1).makefile().read(), flush=True)
    except OSError as error:
        print(error, flush=True)
"""


async def test_a_sandbox_reaches_its_port_forwards_and_no_other_port_whatever_its_variables_say(gvisor):
    def greet(_, writer):
        writer.write(b"hello")
        writer.close()

    async with (
        await asyncio.start_server(greet, "127.0.0.1", 0) as forward,
        await asyncio.start_server(greet, "127.0.0.1", 0) as other,
    ):
        ports = [server.sockets[0].getsockname()[1] for server in (forward, other)]
        env = {"DB_HOST": "127.0.0.1", "DB_PORT": str(ports[1]), "DB_ADDR": f"127.0.0.1:{ports[1]}"}
        after = (Key.of(Kind.SERVICE, "db"),)
        launch = gvisor.launch("python3", "-S", "-c", CALLER, *map(str, ports), env=env, after=after)
        attempt = await gvisor.start(launch.completed({}, forwarded_ports=(ports[0],)))
        await gvisor.runtime.wait(attempt)
    assert gvisor.log(attempt).splitlines() == ["hello", "[Errno 111] Connection refused"]


async def test_the_link_has_no_address_and_the_sandbox_no_ipv6(gvisor):
    actor = await gvisor.actor()
    (link,) = hosts.links(gvisor.home.installation)
    shown = await asyncio.to_thread(subprocess.check_output, ["ip", "-oneline", "address", "show", link])
    assert shown == b""
    assert gvisor.addresses[actor].host.startswith("127.")
    assert "eth0" not in await gvisor.ask(actor, "Path('/proc/net/if_inet6').read_text()")


async def test_a_late_caller_is_refused(gvisor):
    actor = await gvisor.actor()
    await gvisor.runtime.destroy(actor)
    await eventually(lambda: not hosts.links(gvisor.home.installation))
    with pytest.raises(ConnectionRefusedError):
        await gvisor.ask(actor, "1")


async def test_a_caller_of_a_killed_sandbox_is_reset_by_its_next_keepalive(gvisor):
    actor = await gvisor.actor()
    async with gvisor.connection(actor) as (reader, writer):
        await ask_over((reader, writer), "1")
        caller = writer.get_extra_info("socket")
        caller.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option in (socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL):
            caller.setsockopt(socket.IPPROTO_TCP, option, 1)
        await gvisor.runtime.destroy(actor)
        with pytest.raises(ConnectionResetError):
            await reader.read()


async def test_large_bodies_cross_the_filter_whole(gvisor):
    text = "x" * (5 << 20)
    assert await gvisor.ask(await gvisor.actor(env={"PORT": "80"}), repr(text)) == text


async def test_the_host_image_shows_usr_and_python_and_nothing_else(gvisor, tmp_path):
    (tmp_path / "secret").touch()
    hidden = [str(tmp_path / "secret"), __file__, "/etc/shadow", "/var", "/etc/apt"]
    actor = await gvisor.actor()
    assert await gvisor.ask(actor, f"[path for path in {hidden} if os.path.exists(path)]") == []
    assert await gvisor.ask(actor, "shell('echo a b | awk \"{print NF}\"')") == "2\n"


async def test_writes_anywhere_survive_a_suspend_and_never_reach_the_host(gvisor):
    name = f"berth-test-{gvisor.home.installation}"
    paths = " ".join(f"{folder}/{name}" for folder in ("", "/tmp", "/usr/lib", "/dev/shm", "/root"))
    actor = await gvisor.actor()
    await gvisor.ask(actor, f"shell('echo x | tee {paths}')")
    actor = await gvisor.actor("a", await gvisor.suspend(actor))
    assert await gvisor.ask(actor, f"shell('cat {paths}')") == "x\n" * 5
    assert not any(Path(path).exists() for path in paths.split())


async def test_files_can_be_placed_among_the_hosts(gvisor):
    name = f"berth-test-{gvisor.home.installation}"
    files = {f"/bin/{name}": "#!/bin/sh\ncat /tmp/note; stat -c %a /tmp", "/tmp/note": "mode "}
    assert (await gvisor.run(name, files=files))[1] == "mode 1777\n"
    assert not Path("/bin", name).exists()


async def test_a_snapshot_with_open_connections_restores_and_answers_at_once(gvisor):
    actor = await gvisor.actor()
    async with gvisor.connection(actor) as talking, gvisor.connection(actor):
        await ask_over(talking, "memory.append(1)")
        snapshot = await gvisor.suspend(actor)
    assert await gvisor.ask(await gvisor.actor("a", snapshot), "memory") == [1]


@pytest.mark.slow
async def test_an_actor_goes_round_many_times_with_connections_in_every_state(gvisor):
    actor = await gvisor.actor()
    for round_number in range(8):
        async with gvisor.connection(actor) as kept_alive, gvisor.connection(actor) as (_, half_sent):
            await ask_over(kept_alive, f"memory.append({round_number})")
            await gvisor.ask(actor, "reaches('127.0.0.1', int(os.environ['PORT']))")
            half_sent.write(b"POST /")
            snapshot = await gvisor.suspend(actor)
        actor = await gvisor.actor("a", snapshot)
    assert await gvisor.ask(actor, "memory") == list(range(8))


@pytest.mark.slow
async def test_an_actor_near_its_memory_limit_can_be_saved_and_restored(gvisor):
    resources = {"memory": "200Mi", "cpu": "500m"}
    actor = await gvisor.actor(resources=resources)
    await gvisor.ask(actor, "memory.append(b'x' * (170 << 20))")
    snapshot = await gvisor.suspend(actor)
    assert await gvisor.ask(await gvisor.actor("a", snapshot, resources=resources), "len(memory[0])") == 170 << 20
    gvisor.snapshots.remove(snapshot.id)


async def test_a_probe_cannot_make_a_snapshot_unrestorable(gvisor):
    actor = await gvisor.actor()
    hung = asyncio.create_task(gvisor.runtime.probe(actor, ["sh", "-c", "touch hung; exec sleep 600"]))
    await gvisor.ask(actor, "shell('until test -e hung; do sleep 0.02; done')")
    await eventually(lambda: any(list(folder.glob("probe*.pid")) for folder in sandboxes(gvisor)))
    hung.cancel()
    await asyncio.wait([hung])
    actor = await gvisor.actor("a", await gvisor.suspend(actor))
    assert await gvisor.runtime.probe(actor, ["sh", "-c", "sleep 600 &"])
    with pytest.raises(HostError, match="left behind by the readiness probe"):
        await gvisor.runtime.checkpoint(actor, "refused")
    assert await gvisor.ask(actor, "1") == 1


async def test_a_wake_uses_a_spare_and_spares_are_not_leaks(gvisor):
    golden = await gvisor.suspend(await gvisor.actor())
    pool = await full_pool(gvisor)
    assert await gvisor.runtime.inventory() == {}
    await gvisor.actor("a", golden)
    assert len(pool - spare_folders(gvisor)) == 1
    await full_pool(gvisor)
    await gvisor.runtime.retain({"r1"})
    assert len(spare_folders(gvisor)) == spare_pool.MAX_PER_REVISION
    await gvisor.runtime.retain(set())
    assert spare_folders(gvisor) == set()


@pytest.mark.slow
async def test_the_least_recently_used_revision_loses_its_spares(gvisor, monkeypatch):
    monkeypatch.setattr(spare_pool, "MAX_REVISIONS", 1)
    golden = await gvisor.suspend(await gvisor.actor())
    first = await full_pool(gvisor)
    await gvisor.actor("a", golden, revision="r2")
    await eventually(lambda: not first & sandboxes(gvisor))
    assert await full_pool(gvisor)


@pytest.mark.parametrize("victim", ["runsc-sandbox", "runsc-gofer", "bootstrap.sh"])
@pytest.mark.slow
async def test_a_dead_spare_is_not_the_actors_fault(gvisor, victim):
    golden = await gvisor.suspend(await gvisor.actor())
    await full_pool(gvisor)
    victims = {pid for pid, line in gvisor.processes().items() if victim in line}
    assert len(victims) >= spare_pool.MAX_PER_REVISION
    for pid in victims:
        kill(pid)
    await eventually(lambda: not victims & gvisor.processes().keys())
    assert await gvisor.ask(await gvisor.actor("a", golden), "1") == 1


@pytest.mark.parametrize("moment", ["booted", "restored", "adopted", "between agents"])
@pytest.mark.slow
async def test_a_sandbox_dies_with_its_gofer(gvisor, moment):
    actor = await gvisor.actor()
    if moment != "booted":
        actor = await gvisor.actor("a", await gvisor.suspend(actor))
    await gvisor.runtime.retain(set())
    (gofer,) = (pid for pid, line in gvisor.processes().items() if line.startswith("runsc-gofer"))

    if moment == "between agents":
        await gvisor.runtime.close()
        kill(gofer)
        await eventually(lambda: gofer not in gvisor.processes())
    if moment in ("adopted", "between agents"):
        await gvisor.restart(cleanly=moment == "adopted")
        await gvisor.runtime.adopt(gvisor.launches[actor])
    if moment != "between agents":
        kill(gofer)

    with pytest.raises(HostError, match="has exited"):
        await gvisor.runtime.checkpoint(actor, "too-late")
    assert (await asyncio.wait_for(gvisor.runtime.wait(actor), 60)).code != 0
    await eventually(lambda: not gvisor.processes())


async def test_the_next_agent_clears_the_spares_of_one_that_died(gvisor):
    await gvisor.suspend(await gvisor.actor())
    await full_pool(gvisor)
    dead = gvisor.runtime
    assert await gvisor.restart(cleanly=False) == set()
    assert gvisor.leftovers() == []
    await dead.close()


async def test_a_restore_can_be_cancelled_at_any_moment(gvisor):
    golden = await gvisor.suspend(await gvisor.actor())
    for delay_s in (0, 0.01, 0.05, 0.1, 0.2):
        launch = gvisor.actor_launch("a", golden)
        starting = asyncio.create_task(gvisor.runtime.start(launch))
        await asyncio.sleep(delay_s)
        starting.cancel()
        await asyncio.wait([starting])
        await gvisor.runtime.destroy(launch.attempt)
    await gvisor.runtime.retain(set())
    assert gvisor.leftovers() == []


async def test_a_failed_restore_carries_runscs_own_words(new_node, tmp_path, monkeypatch):
    broken = tmp_path / "broken"
    failing = f'case " $* " in *" restore "*) test -e {broken} && echo "out of sorts" >&2 && exit 128;; esac'
    wrap_runsc(tmp_path / "runsc", monkeypatch, failing)
    node = await new_node("gvisor")
    golden = await node.suspend(await node.actor())
    broken.touch()
    error = await node.refusal(node.actor_launch("a", golden))
    assert (error.reason, "128: out of sorts" in str(error)) == (Reason.RESTORE_FAILED, True)
    broken.unlink()
    assert await node.ask(await node.actor("a", golden), "1") == 1


@pytest.mark.slow
async def test_the_runsc_that_a_snapshot_needs_is_kept_for_as_long_as_it_is_wanted(gvisor, tmp_path, monkeypatch):
    golden = await gvisor.suspend(await gvisor.actor())
    wrap_runsc(tmp_path / "newer", monkeypatch, 'echo "runsc version release-20990101.0"; exit')
    monkeypatch.setenv("BERTH_LIB_DIR", str(tmp_path / "nothing"))
    await gvisor.restart()
    await gvisor.runtime.retain({golden.needs.runtime_version})
    actor = await gvisor.actor("a", golden)
    assert (await gvisor.suspend(actor)).needs == golden.needs
    await gvisor.runtime.retain(set())
    error = await gvisor.refusal(gvisor.actor_launch("a", golden))
    assert (error.reason, golden.needs.runtime_version in str(error)) == (Reason.HOST_ERROR, True)


async def test_a_snapshot_for_another_cpu_or_image_is_unfit(gvisor):
    golden = await gvisor.suspend(await gvisor.actor())
    for change in ({"cpu": "riscv64"}, {"image": "host:0000"}):
        error = await gvisor.refusal(gvisor.actor_launch("a", replace(golden, needs=replace(golden.needs, **change))))
        assert (error.reason, *(value in str(error) for value in change.values())) == (Reason.SNAPSHOT_UNFIT, True)


async def test_the_data_folder_is_hidden_even_within_what_the_image_shows(gvisor, tmp_path, monkeypatch):
    real = host_image.host_image()
    image = replace(real, host_paths={**real.host_paths, str(tmp_path): str(tmp_path)})
    monkeypatch.setattr(planner, "host_image", lambda: image)
    _, output = await gvisor.run("find", str(tmp_path), "-mindepth", "1")
    assert output == f"{gvisor.home.folder}\n"
