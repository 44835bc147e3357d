"""Warm instances: a new actor gets a program that has started for it alone, and none is left behind."""

import asyncio
from pathlib import Path

import pytest
from msgspec.structs import replace

from berth.agent.runtimes.common.reservations import OVERHEAD_BYTES
from berth.agent.runtimes.gvisor.start import pool_size, pools, warm_pool
from berth.model.attempts import ActorLaunch, current_mark
from berth.model.spec.tasks import Companion, Probe
from tests.contract.guest import Guest
from tests.contract.node import ACTOR_PROGRAM, eventually, kill

pytestmark = pytest.mark.gvisor

NAMELESS = ACTOR_PROGRAM.replace("held_open.read()\n", 'import random\nprint("started", flush=True)\n')
"""It does not read its name until it is asked to."""


def launch_of(node, name, program=NAMELESS, *, routed=True, actor=None, **task):
    command = () if task.get("passive") else ("python3", "-S", "actor.py")
    actor = ActorLaunch(name=name, **{"revision": "r1", "warm": 1} | (actor or {}))
    return replace(node.launch(*command, actor=actor, files={"actor.py": program}, **task), routed=routed)


async def pass_trial(node, program=NAMELESS, **options):
    attempt = await node.start(launch_of(node, "golden", program, routed=False, **options))
    if not options.get("passive"):
        await node.listening(attempt)
    return await node.suspend(attempt)


def unowned(node):
    return [sandbox for sandbox in node.runtime._sandboxes if not sandbox.attempt]


async def warm_instance(node):
    """Wait until one is ready, which is when it is frozen."""
    return await eventually(lambda: next((each for each in unowned(node) if each.cgroup.is_frozen()), None))


async def from_warm(node, name, **options):
    instance = await warm_instance(node)
    attempt = await node.start(launch_of(node, name, **options))
    assert instance.attempt == attempt
    return attempt


async def test_each_new_actor_takes_an_instance_of_its_own_and_can_then_be_saved(gvisor):
    await pass_trial(gvisor)
    actors = {name: await from_warm(gvisor, name) for name in "ab"}

    drawn = [await gvisor.ask(actor, "NAME_FILE.read_text(), random.random()") for actor in actors.values()]

    assert [name for name, _ in drawn] == ["a", "b"]
    assert drawn[0][1] != drawn[1][1]
    assert gvisor.log(actors["a"]) == "started\n"
    assert set(await gvisor.runtime.inventory()) == set(actors.values())
    assert await Guest(gvisor, actors["a"]).says("cat /run/berth/actor") == "a"
    await gvisor.ask(actors["a"], "memory.append(1)")
    saved = {"restore": await gvisor.suspend(actors["a"]), "warm": 0}
    woken = await gvisor.start(launch_of(gvisor, "a", actor=saved))
    assert await gvisor.ask(woken, "memory") == [1]


async def test_a_passive_actor_takes_an_instance_that_was_restored_from_the_golden_snapshot(gvisor):
    golden = await pass_trial(gvisor, passive=True, actor={"golden": True})

    actor = await from_warm(gvisor, "a", passive=True, actor={"golden": True, "restore": golden})

    assert await Guest(gvisor, actor).says("cat /run/berth/actor") == "a"


@pytest.mark.slow
async def test_an_instance_has_its_companions_its_durable_folder_and_its_probe(gvisor):
    task = {
        "companions": (Companion(name="idle", command=("sleep", "600")),),
        "durable": "/app",
        "ready": Probe(exec=("test", "-e", "actor.py")),
    }
    await pass_trial(gvisor, **task)
    actor = await from_warm(gvisor, "a", **task)
    await gvisor.listening(actor)

    assert await gvisor.ask(actor, "NAME_FILE.read_text(), os.listdir()") == ("a", ["actor.py"])


async def test_a_program_that_reads_its_name_as_it_starts_is_started_when_it_has_one(gvisor, caplog):
    program = NAMELESS.replace("memory = []", "memory = [NAME_FILE.read_text()]")
    await pass_trial(gvisor, program)
    await eventually(lambda: "reads its name" in caplog.text)

    actor = await gvisor.start(launch_of(gvisor, "a", program))
    await gvisor.listening(actor)

    assert await gvisor.ask(actor, "memory") == ["a"]


async def test_warm_ups_that_keep_failing_are_given_up(gvisor, caplog):
    await gvisor.start(launch_of(gvisor, "a", "raise SystemExit(1)"))

    await eventually(lambda: caplog.text.count("It exited") == warm_pool.MAX_FAILURES and not unowned(gvisor))

    assert not gvisor.runtime.pools.warm._refills


async def test_a_dead_instance_is_not_the_actors_fault(gvisor):
    await pass_trial(gvisor)
    instance = await warm_instance(gvisor)
    kill(instance.kernel.pid)
    instance.cgroup.thaw()
    await eventually(lambda: not instance.kernel.pid)

    actor = await gvisor.start(launch_of(gvisor, "a"))
    await gvisor.listening(actor)

    assert await gvisor.ask(actor, "NAME_FILE.read_text()") == "a"


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["unused", "retired", "too large", "agent killed"])
async def test_an_instance_goes_when_it_has_no_place(gvisor, monkeypatch, cause):
    await pass_trial(gvisor)
    instance = await warm_instance(gvisor)

    if cause == "unused":
        monkeypatch.setattr(pools, "UNUSED_AFTER_S", 0)
        await eventually(lambda: not gvisor.leftovers())
    elif cause == "retired":
        await gvisor.runtime.retain({"r1", current_mark("r1")})
        assert instance.folder.exists()
        await gvisor.runtime.retain({"r1"})
    elif cause == "too large":
        gvisor.runtime.pools.offer({"memory": 2 * OVERHEAD_BYTES, "tasks": 9}, {})
    else:
        dead = gvisor.runtime
        assert await gvisor.restart(cleanly=False) == set()
        await dead.close()

    await eventually(lambda: not instance.folder.exists())


async def grown(node, actors, **options):
    """Have more actors come at once than there are instances."""
    await pass_trial(node, **options)
    await warm_instance(node)
    await asyncio.gather(*(node.start(launch_of(node, f"a{number}", **options)) for number in range(actors)))
    await eventually(lambda: node.runtime.pools.usage().instances == actors)


@pytest.mark.slow
async def test_a_pool_that_has_grown_shrinks_back_to_its_floor(gvisor, monkeypatch):
    await grown(gvisor, 4)

    monkeypatch.setattr(pool_size, "SHRINK_EVERY_S", 0)

    await eventually(lambda: len(unowned(gvisor)) == 1 + gvisor.runtime.pools.usage().spares)
    await from_warm(gvisor, "b")


@pytest.mark.slow
async def test_one_templates_growth_gives_way_to_anothers_floor(gvisor, monkeypatch):
    monkeypatch.setattr(pool_size, "SHRINK_EVERY_S", 3600)
    await grown(gvisor, 4)
    usage = gvisor.runtime.pools.usage
    room = 4 + usage().spares
    gvisor.runtime.pools.offer({"memory": 1 << 40, "tasks": room}, {})

    await gvisor.start(launch_of(gvisor, "b", actor={"revision": "r2"}))

    await eventually(lambda: gvisor.runtime.pools.warm._revisions["r2"].ready)
    assert usage().instances + usage().spares == room


@pytest.mark.slow
async def test_a_revision_can_be_dropped_at_any_moment_of_a_warm_up(gvisor):
    for delay_s in (0, 0.1, 0.2, 0.3, 0.5, 0.8):
        await pass_trial(gvisor, ready=Probe(exec=("sleep", "1")))
        await asyncio.sleep(delay_s)
        await gvisor.runtime.retain(set())
        assert gvisor.leftovers() == []


async def test_an_instance_gives_way_for_a_moment_and_never_once_it_is_taken(gvisor):
    await pass_trial(gvisor)
    instance = await warm_instance(gvisor)
    idle = Path(instance.cgroup.paths.get("cpu", "/nowhere"), "cpu.idle")
    if not idle.exists():
        pytest.skip("This host's cgroups cannot be idle.")

    instance.resources.give_way()
    assert idle.read_text() == "1\n"
    await eventually(lambda: idle.read_text() == "0\n")

    instance.resources.give_way()
    await from_warm(gvisor, "a")
    instance.resources.give_way()
    assert idle.read_text() == "0\n"
