"""How containers call by name, and what keeps one that has its own network from going around that.

Such a container gets a gateway, and a table in its namespace that refuses TCP to every node and to the host's loopback,
but for its own port forwards. One on the host's network shares the `HostGateway`. Any other network is left as it is.
"""

import asyncio
import logging
import os
import re
import socket
from collections.abc import AsyncIterator, Set
from contextlib import asynccontextmanager, closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from berth.agent.host import HostError, NodeHome
from berth.agent.linux.processes import Process
from berth.agent.linux.spawn import run
from berth.agent.names import addresses, rules
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.names.gateway import Gateway
from berth.agent.names.host_gateway import HostGateway
from berth.agent.runtimes.common.forbidden import REFRESH_S, ForbiddenHosts
from berth.agent.runtimes.podman.container import Container
from berth.agent.runtimes.podman.hook import Created, before_start
from berth.agent.runtimes.podman.network import HOST_LOOPBACK, NETWORK, SLIRP, Flag, mode_of, split_off_network
from berth.agent.runtimes.podman.options import values_of
from berth.model.attempts import Launch
from berth.model.directory import DOMAIN
from berth.system.cancellation import TaskSet, race

_SLIRP_NETWORK, _SLIRP_HOST, _SLIRP_RESOLVER, _SLIRP_INSIDE = "10.0.2.0/24", "10.0.2.2", "10.0.2.3", "10.0.2.100"
_SLIRP_NETWORK_6 = "fd00::/120"
_WIRE = "ip -batch inside.ip && exec nft --file names.nft"
_ENTER = ("nsenter", "--net=/proc/self/fd/3")

# While no agent answers, a query goes to slirp4netns, as it would have with no gateway.
_UNANSWERED = f"""\
add rule {rules.TABLE} unanswered ip saddr set {_SLIRP_INSIDE} ip daddr set {_SLIRP_RESOLVER} dup to {_SLIRP_HOST} drop
add chain {rules.TABLE} answered {{ type filter hook input priority 0; }}
add rule {rules.TABLE} answered ip saddr {_SLIRP_RESOLVER} udp sport {rules.DNS_PORT} \
    ip saddr set {rules.RESOLVER} ip daddr set {rules.RESOLVER}
"""

logger = logging.getLogger(__name__)


@dataclass
class _Wired:
    launch: Launch
    folder: Path
    namespace: int
    gateway: Gateway
    nodes: frozenset[str] | None = None
    """The addresses that its table refuses."""


class Gateways:
    def __init__(self, names: ClusterNames, home: NodeHome) -> None:
        self._names, self._on_host = names, HostGateway(names, home)
        self._forbidden = ForbiddenHosts(home.folder / "podman-forbidden.json")
        self._forbidden_6: Set[str] = set()
        self._wired: dict[str, _Wired] = {}
        self._upkeep, self._filtering = TaskSet(logger), asyncio.Lock()

    def of(self, attempt: str) -> Gateway | None:
        return wired.gateway if (wired := self._wired.get(attempt)) else None

    def forbid(self, hosts: Set[str]) -> None:
        self._forbidden_6 = {host.strip("[]") for host in hosts if re.fullmatch(r"[\[\]0-9a-f]*:[\[\]0-9a-f:]+", host)}
        self._forbidden.replace(hosts)

    @asynccontextmanager
    async def wiring(self, launch: Launch, container: Container, *, owns_network: bool) -> AsyncIterator[list[str]]:
        """Gives the options with which the container is to be run within."""
        hook = container.folder / "hook"
        if launch.caller and mode_of(launch.task) == "host":
            async with (
                self._on_host.starting(container.folder, launch.caller) as entries,
                before_start(hook, partial(self._add_to_host, launch, container)) as options,
            ):
                yield [*options, *_added_hosts(launch, entries)]
        elif _gets_gateway(launch) and owns_network:
            async with before_start(hook, partial(self._wire, launch, container)) as options:
                yield [*options, *_hostname(launch)]
        else:
            yield _hostname(launch)

    async def adopt(self, launch: Launch, container: Container) -> None:
        if launch.caller and (hosts_file := container.record.hosts_file):
            await self._on_host.add(Path(hosts_file), launch.caller)
            self._maintain()
        elif launch.caller and container.record.has_gateway and (init := Process.find(container.init)):
            with closing(init), suppress(FileNotFoundError, ProcessLookupError):
                self._open(launch, container.folder, init)

    async def remove(self, attempt: str, container: Container) -> None:
        if wired := self._wired.pop(attempt, None):
            async with self._filtering:
                await _close(wired)
        if hosts_file := container.record.hosts_file:
            await self._on_host.remove(Path(hosts_file))

    async def recover(self, *, any_on_host: bool) -> None:
        if not any_on_host:
            await self._on_host.drop_if_unused()

    async def close(self) -> None:
        """Leave the tables to the next agent."""
        await self._upkeep.close()
        await self._on_host.close()
        while self._wired:
            await _close(self._wired.popitem()[1])

    async def _add_to_host(self, launch: Launch, container: Container, created: Created) -> None:
        if launch.caller and (hosts_file := created.hosts_file):
            container.record.hosts_file = str(hosts_file)
            container.save()
            await self._on_host.add(hosts_file, launch.caller)
            self._maintain()

    async def _wire(self, launch: Launch, container: Container, created: Created) -> None:
        container.record.has_gateway = True
        container.save()
        folder, own = container.folder, _own_address(launch)
        isolation = _isolation(launch, nodes := await self._nodes())
        (folder / "inside.ip").write_text(_routes(own))
        (folder / "names.nft").write_text(rules.table(own) + _UNANSWERED + isolation)
        outcome = await run("nsenter", f"--net=/proc/{created.pid}/ns/net", "sh", "-c", _WIRE, folder=folder)
        outcome.require("Could not give the container its names:")
        with closing(Process(created.pid)) as init:
            self._open(launch, folder, init, nodes)

    def _open(self, launch: Launch, folder: Path, init: Process, nodes: frozenset[str] | None = None) -> None:
        assert launch.caller
        gateway = Gateway(self._names, launch.caller, folder, _own_address(launch) or _SLIRP_INSIDE)
        gateway.read_addresses(folder)
        with Path(f"/proc/{init.pid}/ns/net").open("rb") as namespace:
            if not init.alive:  # Its pid may have been reused.
                return
            gateway.open(namespace.fileno(), partial(_serve_queries, gateway))
            self._wired[launch.attempt] = _Wired(launch, folder, os.dup(namespace.fileno()), gateway, nodes)
        self._maintain()

    async def _nodes(self) -> frozenset[str]:
        listed = await run("ip", "-oneline", "address")
        listed.require("Could not list this node's addresses:")
        own = re.findall(r" inet6? ([0-9a-f.:]+)", listed.output)
        return await self._forbidden.addresses() | self._forbidden_6 | {*own}

    def _maintain(self) -> None:
        if not self._upkeep:
            self._upkeep.start(self._keep_tables())

    async def _keep_tables(self) -> None:
        while self._wired or self._on_host.in_use:
            known = await self._forbidden.addresses()
            try:
                await self._on_host.mend()
                await self._refuse(await self._nodes() if self._wired else frozenset())
            except (HostError, OSError) as error:
                logger.warning("Containers' network rules could not be brought up to date. %s", error)
            await race(asyncio.sleep(REFRESH_S), self._forbidden.wait_for_change(known))

    async def _refuse(self, nodes: frozenset[str]) -> None:
        for attempt in list(self._wired):
            async with self._filtering:
                if (wired := self._wired.get(attempt)) and wired.nodes != nodes:
                    (wired.folder / "nodes.nft").write_text(_isolation(wired.launch, nodes))
                    outcome = await run(*_ENTER, "nft", "--file=nodes.nft", folder=wired.folder, lend=wired.namespace)
                    outcome.require(f"Attempt {attempt}:")
                    wired.nodes = nodes


async def _close(wired: _Wired) -> None:
    wired.gateway.close(kernel_survives=True)
    os.close(wired.namespace)
    await wired.gateway.closed()


async def _serve_queries(gateway: Gateway, udp: socket.socket, tcp: socket.socket) -> None:
    from berth.agent.names.resolver import Resolver  # Not every node needs its library.

    await Resolver(gateway).serve(udp, tcp)


def _slirp_settings(launch: Launch) -> str:
    flags = split_off_network(launch.task.podman_options)[0]
    return next((flag.value for flag in reversed(flags) if flag.name == NETWORK), "")


def _gets_gateway(launch: Launch) -> bool:
    return bool(launch.caller) and mode_of(launch.task) == SLIRP and "cidr=" not in _slirp_settings(launch)


def _own_address(launch: Launch) -> str | None:
    return addresses.member_address(gang.index) if launch.caller and (gang := launch.caller.gang) else None


def _hostname(launch: Launch) -> list[str]:
    """On the host's network it keeps the node's, by which its peers can reach it directly."""
    is_named = _gets_gateway(launch) and not values_of(launch.task.podman_options, "--uts")
    return [f"--hostname={launch.member.name}"] if is_named and launch.member else []


def _added_hosts(launch: Launch, entries: list[tuple[str, str]]) -> list[str]:
    """The task's own `--add-host` wins, and Podman refuses any beside `--no-hosts`."""
    options = launch.task.podman_options
    if any(each in ("--no-hosts", "--no-hosts=true") for each in options):
        return []
    taken = {"localhost", *(each.partition(":")[0] for each in values_of(options, "--add-host"))}
    return [f"--add-host={name}:{address}" for name, address in entries if name not in taken]


def resolving(launch: Launch) -> list[Flag]:
    """The options of the container that owns the network. Name servers of the task's own leave it without names."""
    if not _gets_gateway(launch):
        return []
    chosen = {flag.name for flag in split_off_network(launch.task.podman_options)[0]}
    flags = (
        [Flag("--add-host", f"{launch.member.name}:{own}")] if launch.member and (own := _own_address(launch)) else []
    )
    if "--dns" not in chosen:
        domains = [f"{launch.workload.namespace}.{DOMAIN}", *(() if "--dns-search" in chosen else _hosts_domains())]
        flags += [Flag("--dns", rules.RESOLVER), *(Flag("--dns-search", each) for each in domains)]
    return flags


def _hosts_domains() -> list[str]:
    with suppress(OSError):
        if lines := re.findall(r"^(?:search|domain)[ \t]+(.*)", Path("/etc/resolv.conf").read_text(), re.MULTILINE):
            return [each for each in lines[-1].split() if re.fullmatch(r"\w[\w.-]*", each)]
    return []


def _routes(own: str | None) -> str:
    """A gang's member shows only its own address on its interface, since that is what programs tell their peers."""
    usual = f"link set lo up\nroute add local {rules.RESOLVER} dev lo\n{rules.ROUTE}"
    if not own:
        return usual
    return f"""{usual}\
address add {own}/32 dev tap0
address delete {_SLIRP_INSIDE}/24 dev tap0
address add {_SLIRP_INSIDE}/32 dev lo
route replace {_SLIRP_NETWORK} dev tap0
route replace default via {_SLIRP_HOST} src {own}
"""


def _isolation(launch: Launch, nodes: Set[str]) -> str:
    """It replaces the last in one step."""
    if HOST_LOOPBACK in _slirp_settings(launch):
        return ""
    api = urlsplit(launch.task.env.get("BERTH_SERVER", "")).port if launch.task.api else None
    allowed = [f"ip daddr {_SLIRP_HOST} tcp dport {port} accept" for port in launch.forwarded_ports]
    allowed += [f"tcp dport {port} accept" for port in filter(None, (api, rules.DNS_PORT))]
    blocked = [*sorted(nodes), _SLIRP_NETWORK, _SLIRP_NETWORK_6]
    refusals = [f"{'ip6' if ':' in each else 'ip'} daddr {each} reject with tcp reset" for each in blocked]
    chain = (
        "oif lo accept",
        "meta l4proto != tcp accept",
        "tcp flags & (syn | ack) != syn accept",
        *allowed,
        *refusals,
    )
    return "".join(
        [
            "add table inet berth_nodes\ndelete table inet berth_nodes\nadd table inet berth_nodes\n",
            "add chain inet berth_nodes leaving { type filter hook output priority 0; }\n",
            *(f"add rule inet berth_nodes leaving {rule}\n" for rule in chain),
        ]
    )
