"""Starting and stopping an agent, with its router, in a data folder."""

import asyncio
import logging
import re
import socket
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiohttp import web
from msgspec.structs import replace

from berth.agent.executor.launches import Launches
from berth.agent.fingerprint.capacity import find_gpus, host_capacity, own_limits
from berth.agent.fingerprint.cores import described_cores, host_cores
from berth.agent.host import NodeHome
from berth.agent.journal import Journal
from berth.agent.link.credentials import Credentials, NodeTls
from berth.agent.link.router_certificates import RouterCertificates
from berth.agent.link.uplink import JoinSettings
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.delegation import cgroup_for_tasks
from berth.agent.machine.entries import Membership
from berth.agent.machine.events import ReleasesSeen
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.network.interpreter_relay import InterpreterRelay
from berth.agent.runner import Runner
from berth.agent.runtimes.base import Runtime
from berth.agent.runtimes.common.cpu_assignment import CpuAssigner
from berth.agent.runtimes.doctor import unenforced_limits
from berth.agent.runtimes.registry import has_spares, open_runtimes
from berth.agent.shutdown import saving_at_shutdown, without_hook
from berth.agent.storage import cache
from berth.agent.volumes.disks import Disks
from berth.agent.volumes.eviction import Evictor
from berth.agent.volumes.store import has_mounts
from berth.model.attempts import Address
from berth.model.data_folder import AGENT_LOCK, NODE_FOLDER, PEER_PORT_FILE, ROUTER_CERTIFICATES_FOLDER
from berth.model.errors import Invalid, NodeDeleted, Unavailable
from berth.model.link.messages import NodeInfo
from berth.model.names import HOSTNAME_LABEL
from berth.model.quantities import MEMORY, Amounts
from berth.model.releases import RuntimeReleases
from berth.model.runtimes import RuntimeName
from berth.model.version import VERSION
from berth.net import health
from berth.net.addresses import LOOPBACK, ServerAddress, host_and_port, is_loopback, reachable_host
from berth.net.router_names import domains_of, own_hosts
from berth.net.sockets import cause_of
from berth.router.http.sender import Network
from berth.router.server import Router
from berth.snapshots.local import SnapshotFolder
from berth.system.cancellation import in_thread
from berth.system.disks import LOOK_EVERY_S
from berth.system.files import exclusive_lock, replace_file
from berth.system.process_stats import measure_lag

log = logging.getLogger(__name__)

HOUSEKEEPING_PERIOD_S = 1.0
RELEASES_PERIOD_S = 2.0


@dataclass(frozen=True, kw_only=True)
class AgentSettings:
    folder: Path
    name: str
    router_port: int
    router_host: str = LOOPBACK
    trusted_proxies: tuple[Network, ...] = ()
    router_domains: tuple[str, ...] = ()
    router_behind_nat: bool = False
    peer_port: int = 0
    health_port: int | None = None
    advertise: str = ""
    """The host at which other nodes reach this one. Empty stands for its end of its link to the server."""
    labels: dict[str, str] = field(default_factory=dict)
    taints: dict[str, str] = field(default_factory=dict)
    capacity: Amounts = field(default_factory=dict)
    snapshot_cache_bytes: int = cache.DEFAULT_BYTES
    cpu_topology: Path | None = None
    """What `lscpu -p` prints, to be believed in place of sysfs."""


def usual_name(folder: Path) -> str:
    """The name that this data folder's node has had, or else the host's."""
    if identity := Journal(folder / NODE_FOLDER).identity():
        return identity.name
    return re.sub(r"[^A-Za-z0-9_-]", "-", socket.gethostname().partition(".")[0])[:63] or "node"


def has_tasks(folder: Path) -> bool:
    """Whether a node that is not running has left anything alive."""
    journal = Journal(folder / NODE_FOLDER)
    if (identity := journal.identity()) is None:
        return False
    home = NodeHome(identity.installation, folder / NODE_FOLDER)
    return journal.has_live_entries() or has_spares(home) or has_mounts(home)


@asynccontextmanager
async def running_agent(
    settings: AgentSettings, servers: Sequence[str], join_token: str, tasks: asyncio.TaskGroup
) -> AsyncIterator[tuple[Runner, NodeInfo]]:
    """A node that has joined before needs neither `servers` nor `join_token`."""
    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_lock(settings.folder / AGENT_LOCK, "agent"))
        journal = Journal(settings.folder / NODE_FOLDER)
        joining = _join_settings(settings, journal, servers, join_token)
        home = NodeHome(joining.installation, settings.folder / NODE_FOLDER)
        capacity = host_capacity() | settings.capacity
        gpus = find_gpus(capacity)
        assigner, described = CpuAssigner(), settings.cpu_topology
        cores = described_cores(described, assigner.allowed) if described else host_cores(assigner.allowed)
        unreferenced = partial(without_hook, settings.folder, home.installation)
        parent = await stack.enter_async_context(cgroup_for_tasks(home.installation, own_limits(), unreferenced))
        if warning := unenforced_limits(parent):
            log.warning("%s", warning)
        still_has_tasks = partial(has_tasks, settings.folder)
        await stack.enter_async_context(saving_at_shutdown(settings.folder, home.installation, still_has_tasks))
        tree = CgroupTree(parent, home.installation, capacity[MEMORY]) if parent else None
        disks, names = Disks(home), ClusterNames(home.folder)
        runtimes, missing = open_runtimes(home, assigner, disks, tree, names)
        runner = Runner(Launches(home, runtimes, disks, tree), assigner, names, journal, joining, settings.router_host)
        stack.push_async_callback(runner.executor.close)
        if settings.health_port is not None:
            serving = _serving_health(runner, settings.folder, settings.router_host, settings.health_port)
            await stack.enter_async_context(serving)

        runner.routes.proxies, runner.routes.behind_nat = settings.trusted_proxies, settings.router_behind_nat
        port = await runner.router.listen(settings.router_host, settings.router_port)
        for part in (runner.router, runner.tunnels, runner.port_forwards):
            stack.push_async_callback(part.close)
        peer_port = await _listen_for_peers(runner.router, settings, joining.servers, joining.credentials.tls)
        joining.credentials.revoked.on_change = runner.router.drop_revoked_peers
        await runner.port_forwards.start()
        info = NodeInfo(
            name=settings.name,
            installation=home.installation,
            labels={HOSTNAME_LABEL: settings.name} | settings.labels,
            taints=settings.taints,
            capacity=capacity,
            gpus=gpus,
            cores=cores,
            has_cpusets=assigner.has_cpusets,
            runtimes=frozenset(runtimes),
            missing_runtimes=missing,
            releases=_releases_of(runtimes),
            router=f"http://{host_and_port(reachable_host(settings.router_host, settings.advertise), port)}",
            router_exposed=bool(settings.trusted_proxies) or not is_loopback(settings.router_host),
            peer=Address(settings.advertise, peer_port),
            snapshot_folder=SnapshotFolder(home.snapshots).identity(),
            version=VERSION,
            no_volumes=disks.store.why_not,
            fires_alarms=True,
            serves_sites=True,
            no_outbound=next(filter(None, (runtime.why_no_outbound() for runtime in runtimes.values())), None),
            changes_outbound=True,
        )
        info = replace(info, router_domains=tuple(sorted(domains_of([*own_hosts(info), *settings.router_domains]))))
        folder = home.folder / ROUTER_CERTIFICATES_FOLDER
        issuer = RouterCertificates(folder, runner.uplink, own_hosts(info), lambda: runner.linked)
        runner.router.certificates.issuer = issuer
        await runner.boot(info)
        relay = InterpreterRelay(lambda: runner.uplink.server, joining.credentials, runner.routes)
        await stack.enter_async_context(relay.serving())
        for work in (
            issuer.run(runner.routes.namespaces),
            runner.uplink.run(),
            _housekeep(runner),
            _watch_disks(runner),
            runner.executor.memory.run(),
            _tend_logs(runner),
            Evictor(disks, runner.uplink.request).run(
                lambda: runner.disks.room_wanted_bytes, lambda: runner.awaited_bytes
            ),
            _follow_releases(runner, runtimes),
            measure_lag(runner.metrics.loop_lag),
            runner.executor.storage.cache.run(settings.snapshot_cache_bytes),
        ):
            stack.callback(tasks.create_task(work).cancel)
        stack.callback(runner.halt)
        yield runner, info
        # Only now, with its tasks gone: an agent that is killed sooner must be told again at its next start.
        if runner.uplink.removed and runner.finished.done():
            journal.remember(Membership())
            joining.credentials.forget()
            runner.sites.clear()
            raise NodeDeleted(
                f'Node "{settings.name}" was deleted, so its tasks have been removed. '
                "To join anew, start it again with a join token."
            )


def _join_settings(settings: AgentSettings, journal: Journal, servers: Sequence[str], join_token: str) -> JoinSettings:
    credentials = Credentials(settings.folder / NODE_FOLDER)
    if credentials.held:
        servers = servers or credentials.held.servers
    elif not (servers and join_token):
        raise Invalid(
            "This machine has not joined a cluster. Set BERTH_SERVER to the server's address, and BERTH_TOKEN to a "
            "join token, which `berth token create --role agent` makes beside the server."
        )
    addresses = [ServerAddress.parse(server) for server in servers]
    if credentials.held is None and journal.membership().cluster is None:
        journal.rename(settings.name)
    return JoinSettings(
        name=settings.name,
        installation=journal.open(settings.name).installation,
        cluster=lambda: journal.membership().cluster,
        servers=addresses,
        credentials=credentials,
        join_token=join_token,
    )


async def _listen_for_peers(
    router: Router, settings: AgentSettings, servers: Sequence[ServerAddress], tls: NodeTls
) -> int:
    """The last port is taken again if it is free: with the server out of reach, nobody could be told of a new one."""
    hosts = [settings.advertise] if settings.advertise else [server.host for server in servers]
    if all(map(is_loopback, hosts)):
        bind = hosts[0] if settings.advertise or ":" in hosts[0] else LOOPBACK
    else:
        bind = "::" if ":" in hosts[0] else "0.0.0.0"
    if settings.peer_port:
        return await router.listen_peers(bind, settings.peer_port, tls)
    memo = settings.folder / NODE_FOLDER / PEER_PORT_FILE
    with suppress(FileNotFoundError, ValueError, OverflowError, Unavailable):
        return await router.listen_peers(bind, int(memo.read_bytes()), tls)
    port = await router.listen_peers(bind, 0, tls)
    with suppress(OSError):
        replace_file(memo, b"%d\n" % port)
    return port


@asynccontextmanager
async def _serving_health(runner: Runner, folder: Path, host: str, port: int) -> AsyncIterator[None]:
    health.mount(application := web.Application(), partial(_health_checks, runner, folder))
    served = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, keepalive_timeout=10)
    await served.setup()
    try:
        try:
            await web.TCPSite(served, host, port).start()
        except OSError as error:
            raise Unavailable(
                f"The agent cannot answer health checks on {host_and_port(host, port)}: {cause_of(error)}. "
                "Choose another port with --health-port."
            ) from None
        log.info("Health checks are answered at http://%s/readyz", host_and_port(host, served.addresses[0][1]))
        yield
    finally:
        await served.cleanup()


async def _health_checks(runner: Runner, folder: Path) -> dict[str, bool]:
    # Services run on without a server, so a router that has once had its routes is still worth sending to.
    serving = runner.joined.is_set() and not runner.leaving
    return {"router": serving, "link": runner.linked, "disk": health.has_free_space(folder)}


async def _housekeep(runner: Runner) -> None:
    while True:
        await asyncio.sleep(HOUSEKEEPING_PERIOD_S)
        runner.housekeep()


async def _tend_logs(runner: Runner) -> None:
    while True:
        await asyncio.sleep(HOUSEKEEPING_PERIOD_S)
        await runner.tend_logs()


async def _watch_disks(runner: Runner) -> None:
    """Apart from housekeeping, which a disk that hangs must not hold up."""
    while True:
        await runner.disks.look()
        await runner.executor.monitors.look_at_volumes()
        runner.executor.storage.cache.needed_bytes = runner.disks.room_wanted_bytes
        runner.review_vitals()
        await asyncio.sleep(LOOK_EVERY_S)


def _releases_of(runtimes: dict[RuntimeName, Runtime]) -> dict[RuntimeName, RuntimeReleases]:
    return {name: releases for name, runtime in runtimes.items() if (releases := runtime.releases())}


async def _follow_releases(runner: Runner, runtimes: dict[RuntimeName, Runtime]) -> None:
    """Releases come and go while an agent runs: `berth setup` adds them, and unneeded copies are dropped."""
    while True:
        await asyncio.sleep(RELEASES_PERIOD_S)
        with suppress(OSError):
            runner.tell(ReleasesSeen(await in_thread(lambda: _releases_of(runtimes))))
