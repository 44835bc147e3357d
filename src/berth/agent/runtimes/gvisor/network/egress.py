"""A sandbox's outbound traffic: keeps its relay running and its filter up to date. `outbound` has the rules.

The relay is in the sandbox's cgroup, so it is limited, frozen and killed with it, and needs no agent. Without a
relay nothing passes, so every failure here ends by killing the relay.
"""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from berth.agent.host import HostError
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import OWN_MOUNTS, missing_tools, run, spawn
from berth.agent.runtimes.gvisor.network import outbound
from berth.agent.runtimes.gvisor.network.forbidden import ForbiddenHosts
from berth.agent.runtimes.gvisor.network.namespace import RELAY_NETWORK, Network
from berth.agent.runtimes.gvisor.releases.runsc import SETUP
from berth.model.backoff import delays
from berth.model.spec.tasks import Outbound
from berth.system.cancellation import TaskSet

_SCRIPT = Path(__file__).with_name("egress.sh")
_RELAY_OPTIONS = (f"--cidr={RELAY_NETWORK}", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp")
_FIRST_TIME = 'printf %s "$1" | ip -batch - && exec nft --file outlet.nft'
_RETRY_S = 0.5
_MAX_RETRY_S = 30

logger = logging.getLogger(__name__)


class Egress:
    def __init__(self, folder: Path, network: Network, forbidden: ForbiddenHosts, join: Sequence[Path]) -> None:
        self._folder, self._network, self._forbidden, self._join = folder, network, forbidden, join
        self.rule = Outbound()
        """Unless it allows something, there is no relay and nothing to do."""
        self._namespace: int | None = None
        self._relay: Process | None = None
        self._enforced: frozenset[str] | None = None
        self._rules_applied = asyncio.Event()
        self._opening: asyncio.Task[None] | None = None
        self._upkeep = TaskSet(logger)

    @property
    def relay_pid(self) -> int | None:
        return self._relay.pid if self._relay and self._relay.alive else None

    def open(self, sentry: Process | None, then: Callable[[], None]) -> None:
        """Call `then` once the task may run, since its first step may be a connection. `opened` must follow."""
        if self.rule.allow:
            self._opening = asyncio.create_task(self._open(sentry, then))
        else:
            then()

    async def opened(self) -> None:
        if self._opening:
            await self._opening

    async def _open(self, sentry: Process | None, then: Callable[[], None]) -> None:
        if missing := missing_tools(outbound.TOOLS):
            raise HostError(f"Outbound traffic needs {' and '.join(missing)}, which this node lacks. {SETUP}")
        if not (sentry and self._hold_namespace(sentry)):
            raise HostError("Could not open the sandbox's outbound network: it died before it was started.")
        await self._apply_rules(first_time=True)
        await self._start_relay()
        self._maintain()
        then()

    def adopt(self, sentry: Process | None) -> None:
        self._relay = Process.find(read_record(self._folder / "relay.json", Identity))
        if self.rule.allow and sentry and self._hold_namespace(sentry):
            self._rules_applied.set()
            self._maintain()

    def stop(self) -> None:
        """It holds the namespace, and so the link, of a sandbox that may be dead."""
        if self._opening:
            self._opening.cancel()
        self._upkeep.cancel()
        self._kill_relay()
        self._drop_namespace()

    async def stopped(self) -> None:
        """After `stop`, once the cgroup is thawed."""
        await asyncio.gather(*filter(None, [self._opening]), *self._upkeep, return_exceptions=True)
        if self._relay:
            await self._relay.wait()

    def close(self) -> None:
        """Leave the relay to the next agent."""
        self._upkeep.cancel()
        self._drop_namespace()
        if self._relay:
            self._relay.close()
            self._relay = None

    def _hold_namespace(self, sentry: Process) -> bool:
        try:
            self._namespace = os.open(f"/proc/{sentry.pid}/ns/net", os.O_RDONLY)
        except (FileNotFoundError, ProcessLookupError):
            return False
        return sentry.alive  # If not, its pid may have been reused.

    def _drop_namespace(self) -> None:
        if self._namespace is not None:
            os.close(self._namespace)
            self._namespace = None

    @property
    def _namespace_path(self) -> str:
        return f"/proc/{os.getpid()}/fd/{self._namespace}"

    def _maintain(self) -> None:
        self._upkeep.start(self._keep_rules_current())
        self._upkeep.start(self._keep_relay())

    async def _apply_rules(self, *, first_time: bool = False) -> None:
        """From outside the cgroup, which may be frozen."""
        addresses = await self._forbidden.addresses()
        rules = outbound.sandbox_rules(self.rule, addresses)
        (self._folder / "outlet.nft").write_text(outbound.HOOK_TAP + rules if first_time else rules)
        command = ("sh", "-c", _FIRST_TIME, "sh", outbound.ADD_TAP) if first_time else ("nft", "--file", "outlet.nft")
        outcome = await run("nsenter", f"--net={self._namespace_path}", *command, folder=self._folder)
        outcome.require("Could not set the sandbox's outbound rules:")
        self._enforced = addresses
        self._rules_applied.set()

    async def _keep_rules_current(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            try:
                if self._enforced is not None:
                    await self._forbidden.wait_for_change(self._enforced)
                await self._apply_rules()
                pauses = delays(_RETRY_S, _MAX_RETRY_S)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its rules can be set. %s", self._network.number, error)
                self._enforced = None
                self._rules_applied.clear()
                self._kill_relay()
                await asyncio.sleep(next(pauses))

    async def _start_relay(self) -> None:
        name, group = outbound.host_table_name(self._network), str(outbound.group_of(self._network))
        table = outbound.host_table(self._network, self.rule)
        options = (*_RELAY_OPTIONS, *(() if self.rule.dns else ("--disable-dns",)))
        # To confine itself, slirp4netns mounts a new root over /tmp.
        command = (*OWN_MOUNTS, "sh", _SCRIPT, self._namespace_path, name, table, group, *options)
        self._relay = relay = spawn(command, folder=self._folder, join=self._join)
        try:
            write_record(self._folder / "relay.json", Identity.of(relay.pid))
        except OSError:
            self._kill_relay()
            raise
        relay.release()
        if not await relay.expect("open"):
            raise HostError(f"Could not open the sandbox's outbound network: {(await relay.outcome()).summary}")

    async def _keep_relay(self) -> None:
        pauses = delays(_RETRY_S, _MAX_RETRY_S)
        while True:
            if self._relay:
                await self._relay.wait()
            await asyncio.sleep(next(pauses))
            await self._rules_applied.wait()
            try:
                await self._start_relay()
                pauses = delays(_RETRY_S, _MAX_RETRY_S)
            except (HostError, OSError) as error:
                logger.warning("Sandbox %s is cut off until its relay starts. %s", self._network.number, error)

    def _kill_relay(self) -> None:
        if self._relay:
            self._relay.signal(signal.SIGKILL)
