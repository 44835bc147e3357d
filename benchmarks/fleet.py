"""The server's CPU time for an operation with 1,000 nodes and 50,000 live attempts, against a tenth of both.

The heartbeats that arrive meanwhile are counted with each operation, and the larger cluster has ten times as many.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable

import uvloop

from benchmarks.harness.cluster import Cluster, berth_server, document
from benchmarks.harness.crowd import Census, Crowd, apply_all, in_parallel, server_cpu_s
from benchmarks.harness.processes import TIMEOUT_S
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.standins import Fleet, Pulse, sleeper, stand_ins
from benchmarks.harness.usage import pss_mib
from berth.client import AsyncClient, connect_async
from berth.client.location import local_address, local_token
from berth.model.names import DEFAULT_POOL

ATTEMPTS_PER_NODE = 50
MEMBERS_PER_JOB = 10
JOBS_PER_APPLY = 50
CALLS_AT_ONCE = 16
WAKES_AT_ONCE = 100

_DAY_S = 86_400
_POLL_S = 0.02


def measure(quick: bool) -> list[Row]:
    few, many, samples = (5, 50, 100) if quick else (100, 1000, 400)
    (few_ms, _), (many_ms, pulse) = (_costs_ms(nodes, samples) for nodes in (few, many))
    size, against = (f"{nodes:,} nodes, {nodes * ATTEMPTS_PER_NODE:,} attempts" for nodes in (many, few))
    worst_ms, lease_ms = pulse.worst_s * 1000, pulse.lease_s * 1000
    return [
        *(Row(f"{size}: {what}", against, many_ms[what], few_ms[what], "ms", AtMost(2)) for what in many_ms),
        Row("Slowest heartbeat meanwhile", "a node's lease", worst_ms, lease_ms, "ms", AtMost(1)),
    ]


def _costs_ms(nodes: int, samples: int) -> tuple[dict[str, float], Pulse]:
    with berth_server() as berth:
        return uvloop.run(_run(berth, nodes, samples))


async def _run(berth: Cluster, nodes: int, samples: int) -> tuple[dict[str, float], Pulse]:
    census, attempts = Census(), nodes * ATTEMPTS_PER_NODE
    async with (
        stand_ins(berth, [{}] * nodes, census) as fleet,
        connect_async(local_address(berth.folder), local_token(berth.folder)) as client,
    ):
        began = time.monotonic()
        filling_s = await server_cpu_s(berth, _fill(berth, census, attempts))
        say(f"  {attempts:,} attempts on {nodes:,} nodes in {time.monotonic() - began:.1f} s, {filling_s:.1f} s of CPU")
        crowd = Crowd(berth, fleet, samples, WAKES_AT_ONCE)
        await crowd.create()
        costs_ms = {"placing one of them": filling_s * 1000 / attempts}
        for what, (count, work) in _operations(client, fleet, census, crowd).items():
            began = time.monotonic()
            costs_ms[what] = await server_cpu_s(berth, work()) * 1000 / count
            say(f"    {what}: {costs_ms[what]:.2f} ms of CPU each, {count:,} in {time.monotonic() - began:.1f} s")
        await crowd.check()
        if (ready := (await client.status())["readyNodes"]) != nodes or census.running != attempts:
            raise Failure(f"{ready:,} of {nodes:,} nodes are left, with {census.running:,} of {attempts:,} attempts.")
        say(f"    the server holds {pss_mib(berth.pid):.0f} MiB; {fleet.pulse}")
    return costs_ms, fleet.pulse


async def _fill(berth: Cluster, census: Census, attempts: int) -> None:
    spec = {"task": sleeper(1, _DAY_S), "count": MEMBERS_PER_JOB}
    jobs = [document("Job", f"long{number}", spec) for number in range(attempts // MEMBERS_PER_JOB)]
    await apply_all(berth, jobs, JOBS_PER_APPLY)
    await _until(lambda: census.running == attempts, "all attempts to run")


def _operations(
    client: AsyncClient, fleet: Fleet, census: Census, crowd: Crowd
) -> dict[str, tuple[int, Callable[[], Awaitable[None]]]]:
    """By name: how many are done, and what does them."""
    count, nodes = len(crowd.names), len(fleet.nodes)

    async def run_jobs() -> None:
        jobs = ([document("Job", f"short{number}", {"task": sleeper(1, 0.05)})] for number in range(count))
        await in_parallel(client.apply, jobs, CALLS_AT_ONCE)
        await _until(lambda: census.successes == count, "all jobs to succeed")

    def reads(call: Callable[[int], Awaitable[object]]) -> tuple[int, Callable[[], Awaitable[None]]]:
        return 3 * count, lambda: in_parallel(call, range(3 * count), CALLS_AT_ONCE)

    return {
        "a job of one task, from apply to success": (count, run_jobs),
        "waking an actor": (count, crowd.wake),
        "suspending an actor": (count, crowd.suspend),
        "reading a job": reads(lambda number: client.get("job", f"long{number % nodes}")),
        "reading a node": reads(lambda number: client.get("node", fleet.nodes[number % nodes].info.name)),
        "reading a pool": reads(lambda _: client.get("workerpool", DEFAULT_POOL)),
        "reading the server's status": reads(lambda _: client.status()),
    }


async def _until(is_done: Callable[[], bool], what: str) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not is_done():
        if time.monotonic() > deadline:
            raise Failure(f"Waited {TIMEOUT_S} s for {what}.")
        await asyncio.sleep(_POLL_S)
