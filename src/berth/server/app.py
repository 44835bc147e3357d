"""Starting and stopping a server in a data folder."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Middleware

from berth.core.tenants import quotas
from berth.model import data_folder
from berth.model.link.metrics import Histogram
from berth.net.addresses import LOOPBACK, WILDCARDS, ServerAddress, is_loopback, reachable_host
from berth.server import disk_reserve
from berth.server.api import application, listener
from berth.server.auth.authority import Authority
from berth.server.auth.derived_tokens import ActorTokens, TaskTokens
from berth.server.auth.keyring import Keyring
from berth.server.auth.tls import ServerTls, UserCertificate
from berth.server.auth.tokens import Tokens
from berth.server.builds.registry import Builds
from berth.server.certificates.issuer import Issuer
from berth.server.certificates.settings import AcmeSettings
from berth.server.control.alarms import AlarmCourier
from berth.server.control.loop import ControlLoop
from berth.server.control.tallies import tally_old_rows
from berth.server.disks import ServerDisks
from berth.server.e2b import routes as e2b
from berth.server.nodes.links import NodeLinks
from berth.server.nodes.tunnels import Tunnels
from berth.server.operations.base import Context
from berth.server.operations.builds.running import tend as tend_builds
from berth.server.operations.cluster.missing_snapshots import watch_for_missing
from berth.server.snapshot_store import SnapshotStore
from berth.snapshots.archive import identify, open_archive
from berth.store.database import open_database
from berth.store.store import Store
from berth.system.files import exclusive_lock, replace_file
from berth.system.process_stats import measure_lag


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    folder: Path
    port: int
    lease_s: float
    database: Path | str | None = field(default=None, repr=False)
    """A SQLite file or, for `running_ha_server`, the URL of a PostgreSQL database."""
    snapshots: Path | str | None = None
    """None is the folder of a node in the same data folder, which then has nothing to copy."""
    own_node: str | None = None
    host: str = LOOPBACK
    advertise: str = ""
    certificate: UserCertificate | None = None
    acme: AcmeSettings | None = None
    new_passphrase: bool = False
    new_snapshots: bool = False

    @property
    def hosts(self) -> list[str]:
        """Those in its certificate."""
        return [self.public_host, WILDCARDS.get(self.host, self.host), "localhost", *WILDCARDS.values()]

    @property
    def snapshot_place(self) -> Path | str:
        return self.snapshots or self.folder / data_folder.NODE_FOLDER / "snapshots"

    @property
    def public_host(self) -> str:
        return self.advertise or reachable_host(self.host)

    @property
    def plain(self) -> bool:
        """Whether it takes plain HTTP."""
        return is_loopback(self.host) and self.certificate is None

    def address(self, port: int) -> str:
        host = self.public_host
        return ServerAddress(host, port, not (self.plain and is_loopback(host))).url

    def local_address(self, port: int) -> str:
        return ServerAddress(WILDCARDS.get(self.host, self.host), port, not self.plain).url


@asynccontextmanager
async def running_server(settings: ServerSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[Context]:
    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_lock(settings.folder / data_folder.SERVER_LOCK, "server"))
        port = stack.enter_context(listener.listen(settings.host, settings.port))
        disk_reserve.release(settings.folder)
        stack.callback(disk_reserve.allocate, settings.folder)
        store = Store(open_database(settings.database or settings.folder / data_folder.DATABASE_FILE))
        stack.callback(store.close)
        stack.callback(tasks.create_task(measure_lag(lag := Histogram())).cancel)
        context = await stack.enter_async_context(leading(settings, store, port.getsockname()[1], lag, tasks))
        protocol = await stack.enter_async_context(application.serving(create_application(context)))
        stack.enter_context(accepting(settings, port, context.authority, protocol, tasks))
        yield context


def create_application(context: Context, *middlewares: Middleware) -> web.Application:
    """Every protocol that the API's port speaks."""
    served = application.create(context, *middlewares)
    e2b.mount(served, context)
    return served


@asynccontextmanager
async def leading(
    settings: ServerSettings, store: Store, port: int, lag: Histogram, tasks: asyncio.TaskGroup
) -> AsyncIterator[Context]:
    """All that only the active server does."""
    async with AsyncExitStack() as stack:
        context = await _create_context(settings, store, port, lag)
        stack.push_async_callback((courier := AlarmCourier(context.control)).close)
        context.control.on_fire = courier.carry
        context.control.on_change = context.turns.note_changes
        await context.control.load()
        stack.callback(tasks.create_task(context.control.run()).cancel)
        stack.callback(tasks.create_task(context.snapshots.run(context.control)).cancel)
        stack.push_async_callback(context.snapshots.close)
        auditing = watch_for_missing(context.control, context.snapshots, identify(settings.snapshot_place))
        stack.callback(tasks.create_task(auditing).cancel)
        stack.callback(tasks.create_task(context.control.run_expiry()).cancel)
        stack.callback(tasks.create_task(context.tokens.run_expiry()).cancel)
        stack.callback(tasks.create_task(context.disks.run(context.control)).cancel)
        stack.push_async_callback(context.builds.close)
        stack.callback(tasks.create_task(tend_builds(context)).cancel)
        servers = partial(_hosts_of_servers, settings, context)
        issuer = Issuer(context.control, context.keyring, context.authority, settings.acme, servers)
        stack.callback(tasks.create_task(issuer.run()).cancel)
        stack.callback(tasks.create_task(tally_old_rows(context.control)).cancel)
        yield context


def _hosts_of_servers(settings: ServerSettings, context: Context) -> list[str]:
    return [*settings.hosts, *(ServerAddress.parse(each).host for each in context.standbys() or ())]


@contextmanager
def accepting(
    settings: ServerSettings,
    port: socket.socket,
    authority: Authority,
    protocol: Callable[[], asyncio.BaseProtocol],
    tasks: asyncio.TaskGroup,
) -> Iterator[None]:
    """Take connections, and say in the data folder where."""
    tls = ServerTls(settings.folder / data_folder.TLS_FOLDER, authority, settings.hosts, settings.certificate)
    with ExitStack() as stack:
        for work in (listener.accept(port, protocol, tls, plain_too=settings.plain), tls.keep_renewed()):
            stack.callback(tasks.create_task(work).cancel)
        found_at = {"api": settings.local_address(port.getsockname()[1]), "host": settings.public_host}
        replace_file(settings.folder / data_folder.SERVER_FILE, json.dumps(found_at).encode())
        stack.callback((settings.folder / data_folder.SERVER_FILE).unlink, missing_ok=True)
        disk_reserve.allocate(settings.folder)  # The start has written all that it must.
        yield


async def _create_context(settings: ServerSettings, store: Store, port: int, lag: Histogram) -> Context:
    keyring = await Keyring.load(settings.folder / data_folder.SEALING_KEY_FILE, store)
    authority = Authority(settings.folder)
    links = NodeLinks(lambda launch: task_tokens.add_to(keyring.decrypt_launch(launch)), keyring.decrypt)
    place = settings.snapshot_place
    snapshots = SnapshotStore(open_archive(place, keyring.key_for), place if isinstance(place, Path) else None)
    actor_tokens = ActorTokens(keyring.key_for("actors"))
    control = ControlLoop(store, links, settings.lease_s, snapshots.identity, actor_tokens.digest)
    control.on_discard = snapshots.discard
    task_tokens: TaskTokens = TaskTokens(keyring.key_for("tasks"), authority.pin, lambda: control.cluster.attempts)
    tokens = Tokens(store, authority.pin, settings.folder / data_folder.TOKEN_FILE, task_tokens.grant_of)
    tokens.on_revoked = links.revoke
    await tokens.load()
    database_folder = [settings.database.parent] if isinstance(settings.database, Path) else []
    return Context(
        control=control,
        tokens=tokens,
        actor_tokens=actor_tokens,
        keyring=keyring,
        authority=authority,
        snapshots=snapshots,
        tunnels=Tunnels(control.ask),
        builds=Builds(
            settings.folder / data_folder.BUILDS_FOLDER,
            lambda namespace, size_bytes: quotas.require_storage(control.cluster, namespace, size_bytes),
        ),
        address=settings.address(port),
        local_address=settings.local_address(port),
        disks=ServerDisks((settings.folder, *database_folder), place if isinstance(place, Path) else None),
        loop_lag=lag,
        own_node=settings.own_node,
    )
