"""What every runtime does for a task of several programs."""

import asyncio
import base64

import pytest
from msgspec.structs import replace

from berth.agent.host import NotStarted
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.gvisor.images.host_image import host_image
from berth.model.api.status import Reason
from berth.model.attempts import Resumable, Secrets
from berth.model.runtimes import RuntimeName
from berth.model.spec.tasks import Bounds, Companion, Mount, PortMapping
from tests.contract.conftest import GVISOR, PODMAN
from tests.contract.node import eventually, free_port

FOREVER = "echo {0} is up; trap 'echo {0} was told; exit {1}' TERM; sleep 600 & wait"
COUNTER = """
import os, socket
server = socket.create_server(("127.0.0.1", 9000)); print("counting", flush=True)
for count in range(1, 99):
    with server.accept()[0] as caller:
        caller.send(f"{count} {open('/run/ate/id').read()} {sorted(os.listdir('/run/berth'))}".encode())
"""


@pytest.fixture(params=["process", "process-no-cgroups", GVISOR, PODMAN])
async def node(request, new_node):
    return await new_node(request.param)


def program(node, name, script, **fields):
    if node.name is RuntimeName.PODMAN:
        mounts = tuple(Mount(host=path, path=path, read_only=True) for path in host_image().host_paths)
        fields = {"image": node.image, "mounts": mounts} | fields
    elif node.name is RuntimeName.GVISOR:
        fields = {"image": "host"} | fields
    return Companion(name=name, command=("sh", "-c"), args=(script,), **fields)


def place(node, name):
    return name if node.name is RuntimeName.PROCESS else f"/{name}"


async def test_a_job_runs_its_init_programs_in_order_and_does_not_wait_for_its_sidecar(node):
    here, there = place(node, "here"), place(node, "over/there")
    blob = {"blob": base64.b64encode(b"\xff\x00").decode()}
    last = f"until [ -e {there}/done ]; do sleep 0.02; done; echo last: $KEY. $OWN. $BERTH_TOKEN $BERTH_INDEX"
    launch = node.launch(
        *("sh", "-c"),
        args=("echo task: $(cat order) $KEY $OWN; touch done",),
        working_folder=here,
        scratch={"data": here},
        env={"OWN": "own", "BERTH_INDEX": "7"},
        private_env=("OWN", "KEY"),
        secrets=Secrets(env={"KEY": "a", "BERTH_TOKEN": "t"}, companions={"last": Secrets(env={"KEY": "b"})}),
        init=(
            program(node, "one", f"od -An -tx1 blob >{there}/order", scratch={"data": there}, binary_files=blob),
            program(node, "two", f"echo two $KEY >>{here}/order", scratch={"data": here}),
        ),
        companions=(
            program(node, "last", last, scratch={"data": there}),
            program(node, "side", "sleep 600", sidecar=True),
        ),
    )
    assert await node.runtime.wait(attempt := await node.start(launch)) == Exit(0)
    assert node.log(attempt) == "task: ff 00 two a own\nlast: b. . t 7\n"


async def test_a_failed_init_program_fails_the_start(node):
    launch = node.launch("echo", "ran", init=(program(node, "migrate", "echo no table; exit 3"),))
    error = await node.refusal(launch)
    assert isinstance(error, NotStarted)
    assert (error.reason, str(error)) == (Reason.START_FAILED, 'The init program "migrate" exited with code 3.')
    assert node.log(launch.attempt) == "no table\n"


async def test_a_start_may_be_given_up_during_an_init_program(node):
    launch = node.launch("true", init=(program(node, "slow", FOREVER.format("slow", 0)),))
    starting = asyncio.create_task(node.start(launch))
    await eventually(lambda: node.home.log(launch.attempt).exists() and node.log(launch.attempt))
    starting.cancel()
    await asyncio.wait([starting])
    assert starting.cancelled()


async def test_a_companions_failure_ends_the_task_with_its_code(node):
    ended, _ = await node.run("sleep", "600", companions=(program(node, "side", "exit 5", sidecar=True),))
    assert ended == Exit(5)


async def test_a_new_agent_adopts_and_stops_them_all(node):
    others = {
        "init": (program(node, "first", "true"),),
        "companions": (program(node, "side", FOREVER.format("side", 4)),),
    }
    launch = node.launch("sh", "-c", FOREVER.format("task", 4), env={"WHO": "task"}, private_env=("WHO",), **others)
    attempt = await node.start(launch)
    await eventually(lambda: node.log(attempt).count("is up") == 2)
    assert await node.restart() == {attempt}
    assert await node.runtime.adopt(launch) == node.addresses[attempt]
    assert await node.runtime.probe(attempt, ["sh", "-c", '[ "$WHO" = task ]'])
    await node.runtime.stop(attempt, 30)
    assert node.log(attempt).count("was told") == 2
    assert await node.runtime.wait(attempt) == Exit(4)


async def test_any_exit_ends_a_service(new_node):
    node = await new_node("process")
    ended, _ = await node.run("sleep", "600", service=True, companions=(program(node, "side", "true", sidecar=True),))
    assert ended == Exit(0)


@pytest.mark.slow
async def test_each_has_its_own_image_and_all_have_one_network(boxed, layout):
    ports = (PortMapping(host=free_port(), container=8000),) if boxed.name is RuntimeName.PODMAN else ()
    web = Companion(name="web", image=layout.reference, args=("exec httpd -f -p $PORT",), sidecar=True)
    script = "until wget -qO- 127.0.0.1:$PORT 2>/dev/null; do :; done"
    fetch = Companion(name="fetch", image=layout.reference, args=(script,))
    attempt = await boxed.start(boxed.launch("true", ports=ports, companions=(web, fetch)))
    assert (await boxed.runtime.wait(attempt), boxed.log(attempt)) == (Exit(0), "first")
    assert await boxed.get(attempt) == "first"


@pytest.mark.parametrize("flavor", ["process", GVISOR])
async def test_an_actor_keeps_its_scratch_and_is_not_initialised_again(new_node, flavor):
    node = await new_node(flavor)
    data, name = place(node, "a/data"), place(node, "run/ate/id")
    task = {
        "scratch": {"data": data},
        "actor_file": name,
        "init": (program(node, "fill", f"echo init >>{data}/notes", scratch={"data": data}),),
        "companions": (program(node, "side", "sleep 600"),),
    }
    golden = await node.actor(**task)
    await node.ask(golden, f"shell('echo golden >>{data}/notes')")
    actor = await node.actor("a", await node.suspend(golden), **task)
    assert await node.ask(actor, f"shell('cat {data}/notes {name}')") == "init\ngolden\na"


@pytest.mark.gvisor
async def test_a_sandboxs_companions_wake_with_their_memory(gvisor, layout):
    counter = replace(program(gvisor, "count", COUNTER), command=("python3", "-Sc"))
    web = Companion(name="web", image=layout.reference, args=("exec httpd -f -p 9001",), sidecar=True)
    task = {"companions": (counter, web), "actor_file": "/run/ate/id"}
    count = "socket.create_connection(('127.0.0.1', 9000)).recv(99).decode()"
    actor = await gvisor.actor(**task)
    await eventually(lambda: "counting" in gvisor.log(actor))
    assert await gvisor.ask(actor, count) == "1 golden ['actor', 'alarms']"
    for number, name in enumerate("ab", 2):
        snapshot = await gvisor.suspend(actor)
        await gvisor.runtime.retain({snapshot.needs.image, "r1"})
        layout.build(name)  # The tag moves.
        actor = await gvisor.actor(name, snapshot, **task)
        assert await gvisor.ask(actor, count) == f"{number} {name} ['actor', 'alarms']"
    assert await gvisor.ask(actor, "reaches('127.0.0.1', 9001)")
    (await gvisor.runtime.call_guest(actor)).close()
    await gvisor.kill(actor)
    assert (await gvisor.runtime.wait(actor)).code != 0


@pytest.mark.gvisor
async def test_a_job_goes_on_from_its_checkpoint_with_its_companion(gvisor, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    script = "word=memory; echo ready; until [ -e /shared/go ]; do sleep 0.05; done; echo $word; exit 7"
    side = program(gvisor, "side", script, mounts=(Mount(host=str(shared), path="/shared"),))
    snapshot = await gvisor.suspend(await gvisor.script("sleep 600", resumable=Resumable(), companions=(side,)))
    (shared / "go").touch()
    resumed = await gvisor.run("sh", "-c", "sleep 600", resumable=Resumable(restore=snapshot), companions=(side,))
    assert resumed == (Exit(7), "memory\n")


@pytest.mark.gvisor
async def test_a_sandboxs_limits_count_its_companions(gvisor):
    side = program(gvisor, "side", "for i in $(seq 20); do sleep 20 & done; wait")
    ended, _ = await gvisor.run("sleep", "20", limits=Bounds(processes=16), companions=(side,))
    assert ended.exceeded is Reason.TOO_MANY_PROCESSES
