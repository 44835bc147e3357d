"""Stand-in nodes, thousands to a process. Each joins and speaks the real link, but runs nothing.

A task's command is `sleep SECONDS`. A stand-in reports it running at once, and completed after that long.
An actor goes through the phases that a real agent reports, a frame for each, and its snapshots have no bytes.
"""

import asyncio
import resource
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Protocol

import aiohttp
import msgspec

from benchmarks.harness.cluster import Cluster
from benchmarks.harness.results import Failure
from berth.agent.machine.link import HEARTBEATS_PER_LEASE
from berth.client import Json
from berth.client.location import local_address
from berth.model.api.access import Joined, JoinRequest
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Launch, Phase, RestoreNeeds, Snapshot
from berth.model.data_folder import NODE_FOLDER
from berth.model.link import messages
from berth.model.quantities import CPU, MEMORY, TASKS, amount
from berth.model.runtimes import RuntimeName
from berth.net import certificates
from berth.net.outbox import Outbox
from berth.snapshots.local import SnapshotFolder

NODE_CPUS = 96
PHASE_S = 0.05
"""How long a restore, a checkpoint or a clean-up takes."""

_CAPACITY = {CPU: NODE_CPUS * 1000, MEMORY: 256 * 2**30, TASKS: 110}
_DIALLING_AT_ONCE = 250
_SPARE_FILES = 256
_VERSIONS = {"protocol": str(messages.PROTOCOL)}
_COMPLETED = Ending(Reason.COMPLETED, "It exited with 0.", exit_code=0)
_STOPPED = Ending(Reason.STOPPED, "It was stopped.")
_SUSPENDED = Ending(Reason.SUSPENDED, "It was suspended.")
_NEEDS = RestoreNeeds(runtime=RuntimeName.PROCESS)

_decode = msgspec.msgpack.Decoder(messages.ServerFrame).decode


def sleeper(cpus: int, run_s: float) -> Json:
    """A task for a stand-in."""
    return {"runtime": "process", "command": ["sleep", str(run_s)], "resources": {CPU: str(cpus)}}


class Witness(Protocol):
    """Is told what happens on the nodes, and raises `Failure` at what should not."""

    def began(self, launch: Launch, node: messages.NodeInfo) -> None: ...

    def ended(self, launch: Launch) -> None: ...

    def succeeded(self, launch: Launch) -> None:
        """The server has its completion on record."""


@dataclass
class Pulse:
    """The heartbeats of all the nodes."""

    lease_s: float = 0
    answered: int = 0
    worst_s: float = 0

    @property
    def period_s(self) -> float:
        return self.lease_s / HEARTBEATS_PER_LEASE

    def __str__(self) -> str:
        return f"the slowest of {self.answered:,} heartbeats took {self.worst_s * 1000:,.0f} ms"


@dataclass
class Fleet:
    pulse: Pulse = field(default_factory=Pulse)
    nodes: list["StandIn"] = field(default_factory=list)
    awake: dict[str, tuple["StandIn", Launch]] = field(default_factory=dict)
    """By host, the actors that a node has been told to run, until their end is on record."""


class StandIn:
    def __init__(self, name: str, labels: dict[str, str], snapshot_folder: str, witness: Witness, fleet: Fleet) -> None:
        self.info = messages.NodeInfo(
            name=name,
            installation=name,
            labels=labels,
            capacity=_CAPACITY,
            runtimes=frozenset({RuntimeName.PROCESS}),
            snapshot_folder=snapshot_folder,
        )
        self.welcomed = asyncio.Event()
        self._witness, self._pulse, self._awake = witness, fleet.pulse, fleet.awake
        self._actors: dict[str, tuple[Launch, Phase]] = {}
        self._waking: dict[str, asyncio.Event] = {}
        self._suspending: dict[str, asyncio.Event] = {}
        self._outbox, self._numbering = Outbox(), messages.Sequencer()
        self._running: dict[str, tuple[Launch, asyncio.TimerHandle]] = {}
        self._completed: dict[str, Launch] = {}
        self._free_cpu = _CAPACITY[CPU]

    async def serve(self, session: aiohttp.ClientSession, token: str) -> None:
        """Until cancelled. It never dials again, since a server hangs up on a node that it has lost."""
        socket = await session.ws_connect(
            "/v1/link", params=_VERSIONS, headers=_bearer(token), max_msg_size=messages.MAX_FRAME_BYTES
        )
        self._send(messages.Hello(self.info, cluster=None, era="", revision=0, stamp=time.monotonic(), reports=[]))
        await self._outbox.serve(socket.send_bytes, self._receive(socket))
        raise Failure(f"The server hung up on node {self.info.name}; {self._pulse}.")

    async def beat(self, first_at: float) -> None:
        """`first_at` is a part of the period."""
        await self.welcomed.wait()
        await asyncio.sleep(first_at * self._pulse.period_s)
        while True:
            self._send(messages.Heartbeat(time.monotonic()))
            await asyncio.sleep(self._pulse.period_s)

    async def wake(self, host: str) -> None:
        """As a router does for a request: until the actor runs here, or the server has said where it does."""
        served = self._waking[host] = asyncio.Event()
        while not served.is_set():
            self._send(messages.Wake(host))
            with suppress(TimeoutError):
                async with asyncio.timeout(messages.WAKE_REPEAT_S):
                    await served.wait()

    async def suspend(self, attempt: str) -> None:
        """As an agent does for an actor that has long been idle: until the attempt's end is on record."""
        settled = self._suspending[attempt] = asyncio.Event()
        self._send(messages.Usage(busy=[], idle=[attempt]))
        self._checkpoint(attempt)
        await settled.wait()

    async def _receive(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        async for received in socket:
            if received.type is not aiohttp.WSMsgType.BINARY:
                return
            match message := _decode(received.data).message:
                case messages.Renewed():
                    self._pulse.answered += 1
                    self._pulse.worst_s = max(self._pulse.worst_s, time.monotonic() - message.stamp)
                case messages.Orders():
                    self._obey(message)
                case messages.Welcome():
                    self._pulse.lease_s = message.lease_s
                    self._obey(message.everything)
                    self.welcomed.set()
                case messages.WakeDelayed():
                    pass
                case _:
                    raise Failure(f"Node {self.info.name} was told {message}.")

    def _obey(self, orders: messages.Orders) -> None:
        reports = []
        for order in orders.orders:
            if order.attempt in self._actors or (order.launch and order.launch.actor):
                self._direct_actor(order)
            elif order.want is not messages.Want.RUN:
                # If it has just completed, the server's order came first, and the completion does not count.
                if self._completed.pop(order.attempt, None) is None:
                    reports.append(self._end(order.attempt, _STOPPED))
            elif order.launch and order.attempt not in self._running and order.attempt not in self._completed:
                reports.append(self._begin(order.launch))
        if reports:
            self._send(messages.Reports(reports))
        if orders.discard:
            self._send(messages.Discarded(orders.discard))
        for attempt in orders.settled:
            if launch := self._completed.pop(attempt, None):
                self._witness.succeeded(launch)
            if actor := self._actors.pop(attempt, None):
                del self._awake[actor[0].workload.host]
            if settled := self._suspending.pop(attempt, None):
                settled.set()
        for host, endpoints in orders.endpoints.items():
            if endpoints:
                self._served(host)

    def _direct_actor(self, order: messages.Order) -> None:
        if order.attempt not in self._actors:
            assert order.launch
            if (host := order.launch.workload.host) in self._awake:
                raise Failure(f"{order.launch.workload} runs twice.")
            self._awake[host] = self, order.launch
            self._enter(order.launch, Phase.STARTING)
            asyncio.get_running_loop().call_later(PHASE_S, self._restored, order.launch)
        launch, phase = self._actors[order.attempt]
        if order.want is messages.Want.STOP and phase is Phase.RUNNING:
            self._enter(launch, Phase.ENDED, ending=_STOPPED)
        elif order.want is not messages.Want.RUN and phase is Phase.RUNNING:
            self._checkpoint(order.attempt)

    def _restored(self, launch: Launch) -> None:
        self._enter(launch, Phase.RUNNING)
        self._served(launch.workload.host)

    def _served(self, host: str) -> None:
        if served := self._waking.pop(host, None):
            served.set()

    def _checkpoint(self, attempt: str) -> None:
        launch, snapshot = self._actors[attempt][0], Snapshot(id=attempt, size_bytes=0, needs=_NEEDS)
        self._enter(launch, Phase.CHECKPOINTING)
        for step, phase in enumerate((Phase.STOPPING, Phase.ENDED), 1):
            asyncio.get_running_loop().call_later(step * PHASE_S, self._enter, launch, phase, snapshot, _SUSPENDED)

    def _enter(
        self, launch: Launch, phase: Phase, snapshot: Snapshot | None = None, ending: Ending | None = None
    ) -> None:
        self._actors[launch.attempt] = launch, phase
        started = phase is not Phase.STARTING
        self._send(
            messages.Reports([messages.Report(launch.attempt, phase, started, snapshot=snapshot, ending=ending)])
        )

    def _begin(self, launch: Launch) -> messages.Report:
        self._free_cpu -= _cpu(launch)
        if self._free_cpu < 0:
            raise Failure(f"Node {self.info.name} was given more than its {NODE_CPUS} CPUs.")
        timer = asyncio.get_running_loop().call_later(float(launch.task.command[1]), self._complete, launch)
        self._running[launch.attempt] = launch, timer
        self._witness.began(launch, self.info)
        return messages.Report(launch.attempt, Phase.RUNNING, started=True)

    def _complete(self, launch: Launch) -> None:
        self._completed[launch.attempt] = launch
        self._send(messages.Reports([self._end(launch.attempt, _COMPLETED)]))

    def _end(self, attempt: str, ending: Ending) -> messages.Report:
        if running := self._running.pop(attempt, None):
            launch, timer = running
            timer.cancel()
            self._free_cpu += _cpu(launch)
            self._witness.ended(launch)
        return messages.Report(attempt, Phase.ENDED, started=running is not None, ending=ending)

    def _send(self, message: messages.FromNode) -> None:
        self._outbox.put(messages.NodeFrame(self._numbering.stamp(), message))


@asynccontextmanager
async def stand_ins(berth: Cluster, labels: Sequence[dict[str, str]], witness: Witness) -> AsyncIterator[Fleet]:
    """A node for each set of labels. If one fails, the block is cancelled and its error raised."""
    _allow_files(len(labels) + _SPARE_FILES)
    fleet, serving = Fleet(), list[asyncio.Task[None]]()
    # They claim to share the server's snapshot folder, so that it waits for no copies.
    folder = SnapshotFolder(berth.folder / NODE_FOLDER / "snapshots").identity()
    nodes = fleet.nodes = [StandIn(f"n{number:05}", each, folder, witness, fleet) for number, each in enumerate(labels)]
    try:
        async with (
            aiohttp.ClientSession(local_address(berth.folder), connector=aiohttp.TCPConnector(limit=0)) as session,
            asyncio.TaskGroup() as tasks,
        ):
            # All join before any connects, so that no heartbeats slow the joining.
            tokens = await _join(session, berth.client.create_token("agent")["token"], nodes)
            for first in range(0, len(nodes), _DIALLING_AT_ONCE):
                some = nodes[first : first + _DIALLING_AT_ONCE]
                for number, node in enumerate(some, first):
                    serving.append(tasks.create_task(node.serve(session, tokens[number])))
                    serving.append(tasks.create_task(node.beat(number / len(nodes))))
                for node in some:
                    await node.welcomed.wait()
            fleet.pulse.answered, fleet.pulse.worst_s = 0, 0
            yield fleet
            for task in serving:
                task.cancel()
    except ExceptionGroup as group:
        raise group.exceptions[0] from None


async def _join(session: aiohttp.ClientSession, join_token: str, nodes: Sequence[StandIn]) -> list[str]:
    """Each node's credential."""
    key, tokens = certificates.public_pem(certificates.new_key()), []
    for node in nodes:
        body = msgspec.json.encode(JoinRequest(name=node.info.name, installation=node.info.name, public_key=key))
        async with session.post("/v1/join", params=_VERSIONS, data=body, headers=_bearer(join_token)) as reply:
            if not reply.ok:
                raise Failure(f"Node {node.info.name} could not join: {await reply.text()}")
            tokens.append(msgspec.json.decode(await reply.read(), type=Joined).token)
    return tokens


def _allow_files(count: int) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if hard < count:
        raise Failure(f"The nodes need {count} open files, and the hard limit is {hard}. Raise it with `ulimit -Hn`.")
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, count), hard))


def _bearer(token: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {token}"}


def _cpu(launch: Launch) -> int:
    return amount(CPU, launch.task.resources[CPU])
