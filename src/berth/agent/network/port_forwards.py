"""Plain TCP listeners: a port forward on loopback to each service that a task depends on, and each `tcpPort`.

A task keeps a forwarded port in its environment for as long as it runs, and outlives the agent. So the port is saved
before it is handed out, and the next agent opens it again without waiting for a server. So that it then leads
somewhere, the last known replicas on other nodes are saved too.
"""

import asyncio
import errno
import logging
import os
import zlib
from collections.abc import Iterable, Set
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, TypeVar

import msgspec

from berth.agent.linux.record_folder import RecordFolder
from berth.agent.network.alarm_relay import AlarmRelay
from berth.agent.network.api_relay import ApiRelay
from berth.agent.runtimes.base import Redirect
from berth.model.link.messages import Endpoint, NodeProblem
from berth.model.names import Key, variable_prefix
from berth.net.addresses import LOOPBACK
from berth.net.sockets import cause_of
from berth.router.server import Router
from berth.system.files import replace_file

log = logging.getLogger(__name__)

T = TypeVar("T")

API = "the API"
"""Stands for the host behind the port forward to the server. No service's host has a space in it."""
ALARMS = "the alarms"
"""Likewise, for the port at which actors set their alarms. Spares have it built in, so it is kept once it is open."""
PORTS = range(20_000, 30_000)
"""Below the usual ephemeral ports, and below Kubernetes' node ports."""
MAX_PORT_TRIES = 200
RETRY_S = 2.0

_FILE = "doors.json"
_REMOTE_FILE = "endpoints.json"
_EPHEMERAL_PORTS = Path("/proc/sys/net/ipv4/ip_local_port_range")


class _Plan(msgspec.Struct, frozen=True, dict=True):
    """The host behind each port."""

    private: dict[int, str] = {}
    published: dict[int, str] = {}

    @cached_property
    def hosts(self) -> set[str]:
        return {*self.private.values(), *self.published.values()}


class _Forward(NamedTuple):
    bind_host: str
    port: int
    host: str


def variables_for(service: Key, port: int) -> dict[str, str]:
    """The environment in which a task finds the port forward to a service."""
    prefix = variable_prefix(service.name)
    return {f"{prefix}_HOST": LOOPBACK, f"{prefix}_PORT": str(port), f"{prefix}_ADDR": f"{LOOPBACK}:{port}"}


class PortForwards:
    def __init__(
        self,
        router: Router,
        api: ApiRelay,
        folder: Path,
        bind_host: str,
        redirect: Redirect | None = None,
        alarms: AlarmRelay | None = None,
    ) -> None:
        """`redirect` is for a node that runs sandboxes."""
        self.remote: dict[str, list[Endpoint]] = {}
        """Where hosts are on other nodes. After `start`, what the last agent knew."""
        self._saved_remote = RecordFolder(folder / "endpoints", tuple[str, list[Endpoint]])
        self._router, self._api, self._alarms = router, api, alarms
        self._file, self._remote_file = folder / _FILE, folder / _REMOTE_FILE
        self._bind_host = bind_host
        self._redirect = redirect
        self._plan = _Plan()
        self._listeners: dict[_Forward, asyncio.Server] = {}
        self.problems: dict[_Forward, NodeProblem] = {}
        self._opening = asyncio.Lock()
        self._closed = False
        self._changed = asyncio.Event()
        self._opener: asyncio.Task[None] | None = None

    async def start(self) -> None:
        """Open what the last agent had open."""
        self._plan = _read(self._file, _Plan, "Restart any task that cannot reach its dependencies.") or _Plan()
        self._load_remote()
        async with self._opening:
            if self._redirect and self._plan.private:
                await self._redirect.ensure()
            await self._open_missing()
        self._opener = asyncio.create_task(self._keep_opening())

    async def open(self, host: str) -> int:
        """The port that is forwarded to a service's host, or to `API`. Raises OSError if it cannot be opened."""
        async with self._opening:
            return await self._port_of(host)

    async def alarm_url(self, attempt: str) -> str:
        return self._alarms.url(await self.open(ALARMS), attempt) if self._alarms else ""

    def note_remote(self, host: str, endpoints: Iterable[Endpoint]) -> None:
        """Keep up with where a host is on other nodes."""
        if (now := list(endpoints)) == self.remote.get(host, []) or self._closed:
            return
        if now:
            self.remote[host] = now
        else:
            del self.remote[host]
        save = self._saved_remote.put if host in self._plan.hosts else self._saved_remote.put_soon
        save(host, now or None)

    def retain(self, hosts: Set[str]) -> None:
        """Close the port forwards to all other hosts. Connections that have passed through them go on."""
        private = {port: host for port, host in self._plan.private.items() if host in hosts or host == ALARMS}
        self._follow(_Plan(private, self._plan.published))

    def publish(self, ports: dict[int, str]) -> None:
        """Serve these `tcpPort`s and no others, each as soon as it is free."""
        self._follow(_Plan(self._plan.private, dict(ports)))

    async def close(self) -> None:
        """Stop listening. What is saved stays, for the next agent."""
        async with self._opening:
            if self._opener:
                self._opener.cancel()
            self._saved_remote.flush()
            self._plan, self._closed = _Plan(), True
            self._close_unplanned()
            if self._redirect:
                self._redirect.close()
        await self._api.close()
        if self._alarms:
            await self._alarms.close()

    # Choosing a port.

    async def _port_of(self, host: str) -> int:
        if self._closed:
            raise OSError(errno.ESHUTDOWN, "The agent is stopping")
        if self._redirect:
            await self._redirect.ensure()
        await self._open_missing()
        for port, behind in self._plan.private.items():
            if behind == host and _Forward(LOOPBACK, port, host) in self._listeners:
                return port
        # If another program has taken the host's port, old tasks must wait for that one, but new tasks need not.
        for port in self._candidates(host):
            try:
                listener = await self._listen(_Forward(LOOPBACK, port, host))
            except OSError as error:
                if error.errno == errno.EADDRINUSE:
                    continue
                raise
            self._listeners[_Forward(LOOPBACK, port, host)] = listener
            plan = _Plan(self._plan.private | {port: host}, self._plan.published)
            try:
                self._save(plan)
                self._plan = plan
            finally:
                self._close_unplanned()
            self._saved_remote.flush()
            return port
        raise OSError(errno.EADDRINUSE, f'No port from {PORTS[0]} to {PORTS[-1]} was free to forward to "{host}"')

    def _candidates(self, host: str) -> list[int]:
        """Ports to try. The data folder decides the first, so installations on one machine look in different places."""
        ephemeral = _ephemeral_ports()
        ports = [port for port in PORTS if port not in ephemeral] or list(PORTS)
        first = zlib.crc32(os.fsencode(self._file.resolve()) + host.encode()) % len(ports)
        planned = self._plan.private | self._plan.published
        return [port for port in ports[first:] + ports[:first] if port not in planned][:MAX_PORT_TRIES]

    # Following the plan.

    def _planned(self) -> set[_Forward]:
        private = {_Forward(LOOPBACK, port, host) for port, host in self._plan.private.items()}
        return private | {_Forward(self._bind_host, port, host) for port, host in self._plan.published.items()}

    def _follow(self, plan: _Plan) -> None:
        if plan == self._plan or self._closed:
            return
        self._plan = plan
        try:
            self._save(plan)
        except OSError as error:
            log.warning("Cannot write %s: %s. The next agent will start with older ports.", self._file, cause_of(error))
        self._saved_remote.flush()
        self._close_unplanned()
        self._changed.set()

    def _save(self, plan: _Plan) -> None:
        replace_file(self._file, msgspec.json.encode(plan), durable=True)

    def _load_remote(self) -> None:
        """Release 0.1.0 kept all hosts in one file."""
        outcome = "Replicas on other nodes are out of reach until the server answers."
        if (earlier := _read(self._remote_file, dict[str, list[Endpoint]], outcome)) is not None:
            for host, endpoints in earlier.items():
                self._saved_remote.put(host, endpoints)
            self._remote_file.unlink()
        self.remote = self._saved_remote.load()

    async def _listen(self, forward: _Forward) -> asyncio.Server:
        if forward.host == API:
            return await self._api.listen(forward.bind_host, forward.port)
        if forward.host == ALARMS and self._alarms:
            return await self._alarms.listen(forward.bind_host, forward.port)
        return await self._router.listen_tcp(*forward)

    def _close_unplanned(self) -> None:
        planned = self._planned()
        self.problems = {forward: problem for forward, problem in self.problems.items() if forward in planned}
        for forward in self._listeners.keys() - planned:
            self._listeners.pop(forward).close()

    async def _keep_opening(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(RETRY_S if self.problems else None):
                    await self._changed.wait()
            self._changed.clear()
            async with self._opening:
                await self._open_missing()

    async def _open_missing(self) -> None:
        for forward in self._planned() - self._listeners.keys():
            try:
                self._listeners[forward] = await self._listen(forward)
            except OSError as error:
                words = f'Cannot listen on {forward.bind_host}:{forward.port} for "{forward.host}": {cause_of(error)}.'
                if forward not in self.problems:
                    log.warning("%s Trying until it is free.", words)
                self.problems[forward] = NodeProblem(forward.host, words)
            else:
                self.problems.pop(forward, None)
        self._close_unplanned()  # The plan may have changed meanwhile.


def _read(file: Path, shape: type[T], advice: str) -> T | None:
    try:
        return msgspec.json.decode(file.read_bytes(), type=shape)
    except FileNotFoundError:
        pass
    except (OSError, msgspec.DecodeError) as error:
        log.warning("Cannot read %s: %s. %s", file, error, advice)
    return None


def _ephemeral_ports() -> range:
    with suppress(OSError):
        low, high = map(int, _EPHEMERAL_PORTS.read_text().split())
        return range(low, high + 1)
    return range(0)
