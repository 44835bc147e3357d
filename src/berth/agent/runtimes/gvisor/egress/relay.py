"""A sandbox's way out: its relay, kept running, and its gate, kept up to date. `linux.outbound` has the rules.

The relay is in the sandbox's cgroup, so it is limited, frozen and killed with it, and needs no agent. Without a
relay nothing passes, so whatever goes wrong here ends in that.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from berth.agent.linux import outbound
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.network import RELAY_NETWORK, Network
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import OWN_MOUNTS, missing_tools, run, spawn
from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.gvisor.egress.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.releases.runsc import SETUP
from berth.model.backoff import delays
from berth.model.spec.tasks import Outbound

_SCRIPT = Path(__file__).with_name("relay.sh")
_RELAY_OPTIONS = (f"--cidr={RELAY_NETWORK}", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp")
_FIRST_TIME = 'printf %s "$1" | ip -batch - && exec nft --file outlet.nft'
_RETRY_S = 0.5
_MAX_RETRY_S = 30

logger = logging.getLogger(__name__)


class Outlet:
    def __init__(
        self, folder: Path, network: Network, rule: Outbound, forbidden: ForbiddenHosts, cgroup_doors: Sequence[Path]
    ) -> None:
        self._folder = folder
        self._network = network
        self._rule = rule
        self._forbidden = forbidden
        self._cgroup_doors = cgroup_doors
        self._namespace: int | None = None
        self._relay: Process | None = None
        self._enforced: frozenset[str] | None = None
        self._gate_is_sound = asyncio.Event()
        self._chores: list[asyncio.Task[None]] = []

    async def open(self, kernel: Process) -> None:
        if missing := missing_tools(outbound.TOOLS):
            raise HostError(f"Outbound traffic needs {' and '.join(missing)}, which this node lacks. {SETUP}")
        if not self._hold_namespace(kernel):
            raise HostError("Could not open the sandbox's way out: it died before it was started.")
        await self._set_gate(first_time=True)
        await self._start_relay()
        self._maintain()

    def adopt(self, kernel: Process | None) -> None:
        identity = read_record(self._folder / "relay.json", Identity)
        self._relay = Process.find(identity) if identity else None
        if kernel and self._hold_namespace(kernel):
            self._gate_is_sound.set()
            self._maintain()

    def shut(self) -> None:
        """It holds the namespace, and so the link, of a sandbox that may be dead."""
        for chore in self._chores:
            chore.cancel()
        self._kill_relay()
        self._drop_namespace()

    async def ended(self) -> None:
        """After `shut`, once the cgroup is thawed."""
        await asyncio.gather(*self._chores, return_exceptions=True)
        if self._relay:
            await self._relay.wait()

    def close(self) -> None:
        """Leave it to the next agent."""
        for chore in self._chores:
            chore.cancel()
        self._drop_namespace()
        if self._relay:
            self._relay.close()
            self._relay = None

    def _hold_namespace(self, kernel: Process) -> bool:
        try:
            self._namespace = os.open(f"/proc/{kernel.pid}/ns/net", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError):
            return False
        return kernel.alive  # Or its pid may have been a stranger's.

    def _drop_namespace(self) -> None:
        if self._namespace is not None:
            os.close(self._namespace)
            self._namespace = None

    @property
    def _namespace_path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._namespace}"

    def _maintain(self) -> None:
        self._chores = [asyncio.create_task(chore) for chore in (self._keep_gate(), self._keep_relay())]

    async def _set_gate(self, *, first_time: bool = False) -> None:
        """From outside the cgroup, which may be frozen."""
        addresses = await self._forbidden.addresses()
        rules = outbound.gate_rules(self._rule, addresses)
        (self._folder / "outlet.nft").write_text(outbound.HOOK_TAP + rules if first_time else rules)
        command = ("sh", "-c", _FIRST_TIME, "gate", outbound.ADD_TAP) if first_time else ("nft", "--file", "outlet.nft")
        outcome = await run("nsenter", f"--net={self._namespace_path}", *command, folder=self._folder)
        if outcome.code != 0:
            raise HostError(f"Could not set the sandbox's outbound rules: {outcome.words}")
        self._enforced = addresses
        self._gate_is_sound.set()

    async def _keep_gate(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            try:
                if self._enforced is not None:
                    await self._forbidden.differ_from(self._enforced)
                await self._set_gate()
                pauses = delays(_RETRY_S, _MAX_RETRY_S)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its rules can be set. %s", self._network.number, error)
                self._enforced = None
                self._gate_is_sound.clear()
                self._kill_relay()
                await asyncio.sleep(next(pauses))

    async def _start_relay(self) -> None:
        network = self._network
        fence = (outbound.fence_name(network), outbound.fence(network, self._rule), str(outbound.group_of(network)))
        options = (*_RELAY_OPTIONS, *(() if self._rule.dns else ("--disable-dns",)))
        # To confine itself, slirp4netns mounts a new root over /tmp.
        command = (*OWN_MOUNTS, "sh", _SCRIPT, self._namespace_path, *fence, *options)
        self._relay = relay = spawn(command, folder=self._folder, join=self._cgroup_doors)
        try:
            write_record(self._folder / "relay.json", Identity.of(relay.pid))
        except OSError:
            self._kill_relay()
            raise
        relay.release()
        if not await relay.says("open"):
            raise HostError(f"Could not open the sandbox's way out: {(await relay.outcome()).words}")

    async def _keep_relay(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            if self._relay:
                await self._relay.wait()
            await asyncio.sleep(next(pauses))
            await self._gate_is_sound.wait()
            try:
                await self._start_relay()
                pauses = delays(_RETRY_S, _MAX_RETRY_S)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its relay starts. %s", self._network.number, error)

    def _kill_relay(self) -> None:
        if self._relay:
            self._relay.signal(signal.SIGKILL)
