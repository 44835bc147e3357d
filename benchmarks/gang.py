"""Deciding where a gang goes: 1,000 members on 5,000 nodes, against 100 on 500.

One cluster is measured after the other, since the larger one's heartbeats would slow the smaller.
"""

import asyncio
import time
from statistics import median

import uvloop

from benchmarks.harness.cluster import Cluster, berth_server, document
from benchmarks.harness.processes import TIMEOUT_S
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.standins import NODE_CPUS, Pulse, sleeper, stand_ins
from benchmarks.harness.timing import milliseconds
from berth.model.attempts import Launch
from berth.model.link.messages import NodeInfo

NODES_PER_MEMBER = 5
BLOCKS = 4
NODES_PER_RACK = 25
RUN_S = 0.5

_NAME = "gangs"


def measure(quick: bool) -> list[Row]:
    few, many, rounds = (10, 100, 2) if quick else (100, 1000, 5)
    (few_ms, _), (many_ms, pulse) = (_decision_ms(members, rounds) for members in (few, many))
    what, against = (f"{members:,} members on {members * NODES_PER_MEMBER:,} nodes" for members in (many, few))
    worst_ms, period_ms = pulse.worst_s * 1000, pulse.period_s * 1000
    return [
        Row(f"Placing {what}, p50", against, many_ms, few_ms, "ms", AtMost(15)),
        Row("Slowest heartbeat meanwhile", "the time between heartbeats", worst_ms, period_ms, "ms", AtMost(1)),
    ]


class _Roll:
    """Where the members of one gang ran."""

    def __init__(self, members: int) -> None:
        self.members = members
        self.finished = asyncio.Event()
        self._nodes: list[NodeInfo] = []
        self._succeeded = 0

    def began(self, launch: Launch, node: NodeInfo) -> None:
        self._nodes.append(node)

    def ended(self, launch: Launch) -> None:
        pass

    def succeeded(self, launch: Launch) -> None:
        self._succeeded += 1
        if self._succeeded == self.members:
            self.finished.set()

    def check_and_clear(self) -> None:
        starts, blocks = len(self._nodes), {node.labels["block"] for node in self._nodes}
        if starts != self.members or len(blocks) != 1:
            raise Failure(f"{self.members} members should start in one block, and {starts} did in {len(blocks)}.")
        self._nodes, self._succeeded = [], 0
        self.finished.clear()


def _decision_ms(members: int, rounds: int) -> tuple[float, Pulse]:
    with berth_server() as berth:
        quota = [{"flavor": _NAME, "resources": {"cpu": {"nominal": str(members * NODE_CPUS)}}}]
        topology = document("Topology", _NAME, {"levels": ["block", "rack", "host"]})
        flavor = document("Flavor", _NAME, {"nodeLabels": {"use": _NAME}, "topology": _NAME})
        berth.client.apply([topology, flavor, document("Queue", _NAME, {"quota": quota})])
        return uvloop.run(_run(berth, members, rounds))


async def _run(berth: Cluster, members: int, rounds: int) -> tuple[float, Pulse]:
    nodes, roll, began = members * NODES_PER_MEMBER, _Roll(members), time.monotonic()
    async with stand_ins(berth, [_labels(number, nodes) for number in range(nodes)], roll) as fleet:
        pulse = fleet.pulse
        say(f"  {nodes:,} nodes joined in {time.monotonic() - began:.1f} s")
        began = time.monotonic()
        times_ms = [await _one_gang_ms(berth, f"gang{number}", roll) for number in range(rounds)]
        took_s = time.monotonic() - began
        if (ready := (await asyncio.to_thread(berth.client.status))["readyNodes"]) != nodes:
            raise Failure(f"Only {ready:,} of {nodes:,} nodes are still ready.")
    say(f"    {rounds} gangs ran in {took_s:.1f} s, placed in {min(times_ms):.0f} to {max(times_ms):.0f} ms; {pulse}")
    return median(times_ms), pulse


def _labels(number: int, nodes: int) -> dict[str, str]:
    block, place = divmod(number, -(-nodes // BLOCKS))
    return {"use": _NAME, "block": f"b{block}", "rack": f"b{block}-r{place // NODES_PER_RACK}", "host": f"h{number}"}


async def _one_gang_ms(berth: Cluster, name: str, roll: _Roll) -> float:
    """The server replies to an apply once it is on disk, in the commit that also holds its placement."""
    spec = {"task": sleeper(NODE_CPUS, RUN_S), "count": roll.members, "queue": _NAME, "topology": {"required": "block"}}
    took_ms = await asyncio.to_thread(milliseconds, berth.client.apply, [document("Job", name, spec)])
    if (status := (await asyncio.to_thread(berth.client.get, "job", name))["status"])["state"] == "Pending":
        raise Failure(f"The apply returned before {name} was placed: {status['message']}")
    try:
        await asyncio.wait_for(roll.finished.wait(), TIMEOUT_S)
    except TimeoutError:
        raise Failure(f"{name} has not finished after {TIMEOUT_S} s.") from None
    await asyncio.to_thread(berth.client.wait, "job", name, "Succeeded")
    roll.check_and_clear()
    return took_ms
