"""The process that makes a sandbox's connections on the host: slirp4netns, started by `relay.sh`.

It is in the sandbox's cgroup, so it is limited, frozen and killed with it, and needs no agent.
"""

import signal
from collections.abc import Callable, Sequence
from pathlib import Path

from berth.agent.host import HostError
from berth.agent.linux import sockets
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.processes import Identity, Process
from berth.agent.linux.spawn import OWN_MOUNTS, spawn
from berth.agent.runtimes.gvisor.network import outbound
from berth.agent.runtimes.gvisor.network.namespace import RELAY_NETWORK, Network

_SCRIPT = Path(__file__).with_name("relay.sh")
_OPTIONS = (f"--cidr={RELAY_NETWORK}", "--disable-host-loopback", "--enable-sandbox", "--enable-seccomp")


class Relay:
    def __init__(self, folder: Path, network: Network, join: Sequence[Path]) -> None:
        self._folder, self._network, self._join = folder, network, join
        self._record = folder / "relay.json"
        self._process: Process | None = None
        self._is_killed = False

    @property
    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.alive else None

    @property
    def is_up(self) -> bool:
        """One that is killed while it is frozen may live until it is thawed."""
        return self.pid is not None and not self._is_killed

    def adopt(self) -> bool:
        """False if the sandbox has never had one."""
        self._process = Process.find(read_record(self._record, Identity))
        return self._record.exists()

    async def start(self, namespace: int) -> None:
        """Returns once it carries packets, which it cannot while the sandbox is frozen."""
        name, group = outbound.host_table_name(self._network), str(outbound.group_of(self._network))
        # To confine itself, slirp4netns mounts a new root over /tmp.
        command = (*OWN_MOUNTS, "sh", _SCRIPT, name, outbound.host_table(self._network), group, *_OPTIONS)
        self._process = child = spawn(command, folder=self._folder, join=self._join, lend=namespace)
        self._is_killed = False
        try:
            write_record(self._record, Identity.of(child.pid))
            child.release()
            if not await child.expect("open"):
                raise HostError(f"Could not open the sandbox's outbound network: {(await child.outcome()).summary}")
        except BaseException:
            self.kill()
            raise

    def reset_connections(self, is_unwanted: Callable[[str], bool]) -> None:
        """Both ends then learn of it, even if neither is sending."""
        if self._process and self._process.alive:
            sockets.reset_connections(self._process, is_unwanted)

    def kill(self) -> None:
        if self._process:
            self._process.signal(signal.SIGKILL)
            self._is_killed = True

    async def ended(self) -> None:
        if self._process:
            await self._process.wait()

    def close(self) -> None:
        """Leave it to the next agent."""
        if self._process:
            self._process.close()
            self._process = None
