"""Starting and stopping a server in a data folder."""

import asyncio
import json
import socket
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Middleware

from berth.model.data_folder import (
    DATABASE_FILE,
    NODE_FOLDER,
    SEALING_KEY_FILE,
    SERVER_FILE,
    SERVER_LOCK,
    TLS_FOLDER,
    TOKEN_FILE,
)
from berth.model.link.metrics import Histogram
from berth.net import health
from berth.net.addresses import LOOPBACK, WILDCARDS, ServerAddress, is_loopback, reachable_host
from berth.net.trust import AUTHORITY_PATH
from berth.server import dashboard, expiry, reserve
from berth.server.api import listener, openapi, readiness
from berth.server.api.catalog import ROUTES
from berth.server.api.table import MAX_BODY_BYTES, Services, errors_as_json, json_response
from berth.server.auth.actor_tokens import ActorTokens
from berth.server.auth.authority import Authority
from berth.server.auth.sealing import Sealer
from berth.server.auth.task_tokens import TaskTokens
from berth.server.auth.tls import ServerTls, UserCertificate
from berth.server.auth.tokens import Tokens
from berth.server.control import Control
from berth.server.nodes.links import Peers
from berth.server.nodes.snapshot_store import Vault
from berth.server.nodes.tunnels import Tunnels
from berth.snapshots.archive import open_archive
from berth.store.database import open_database
from berth.store.store import Store
from berth.system.files import exclusive_lock, replace_file
from berth.system.process_stats import measure_lag

PARTING_S = 0.2
"""How long a request that is under way has to finish, once the API closes."""
_LAST_RESORT_S = 5.0


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    folder: Path
    port: int
    lease_s: float
    database: Path | str | None = field(default=None, repr=False)
    """A SQLite file or, for `running_replica`, the URL of a PostgreSQL database."""
    snapshots: Path | str | None = None
    """None is the folder of a node in the same data folder, which then has nothing to copy."""
    own_node: str | None = None
    host: str = LOOPBACK
    advertise: str = ""
    certificate: UserCertificate | None = None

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
async def running_server(settings: ServerSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[Services]:
    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_lock(settings.folder / SERVER_LOCK, "server"))
        port = stack.enter_context(listener.listen(settings.host, settings.port))
        reserve.spend(settings.folder)
        stack.callback(reserve.quarantined, settings.folder)
        store = Store(open_database(settings.database or settings.folder / DATABASE_FILE))
        stack.callback(store.close)
        stack.callback(tasks.create_task(measure_lag(lag := Histogram())).cancel)
        services = await stack.enter_async_context(leading(settings, store, port.getsockname()[1], lag, tasks))
        protocol = await stack.enter_async_context(api(services))
        stack.enter_context(accepting(settings, port, services.authority, protocol, tasks))
        reserve.quarantined(settings.folder)
        yield services


@asynccontextmanager
async def leading(
    settings: ServerSettings, store: Store, port: int, lag: Histogram, tasks: asyncio.TaskGroup
) -> AsyncIterator[Services]:
    """All that only the active server does."""
    async with AsyncExitStack() as stack:
        services = await _services(settings, store, port, lag)
        await services.control.load()
        committing = tasks.create_task(services.control.run())
        stack.callback(committing.cancel)
        stack.callback(tasks.create_task(services.vault.run(services.control)).cancel)
        stack.push_async_callback(services.vault.close)
        stack.callback(tasks.create_task(expiry.keep_looking(services.control)).cancel)
        yield services


def api(services: Services, *middlewares: Middleware) -> AbstractAsyncContextManager[web.Server]:
    application = _application(services)
    application.middlewares.extend(middlewares)
    return serving(application)


@asynccontextmanager
async def serving(application: web.Application) -> AsyncIterator[web.Server]:
    runner = web.AppRunner(application, access_log=None, handler_cancellation=True, shutdown_timeout=_LAST_RESORT_S)
    await runner.setup()
    assert runner.server
    try:
        yield runner.server
    finally:
        # Not left to aiohttp's own timeout, which raises if it rings just as a handler ends.
        cutting = asyncio.get_running_loop().call_later(PARTING_S, _cut_connections, runner.server)
        await runner.cleanup()
        cutting.cancel()


def _cut_connections(server: web.Server) -> None:
    """Which cancels their handlers."""
    for connection in server.connections:
        if connection.transport:
            connection.transport.abort()


@contextmanager
def accepting(
    settings: ServerSettings,
    port: socket.socket,
    authority: Authority,
    protocol: Callable[[], asyncio.BaseProtocol],
    tasks: asyncio.TaskGroup,
) -> Iterator[None]:
    """Take connections, and say in the data folder where."""
    hosts = [settings.public_host, WILDCARDS.get(settings.host, settings.host), "localhost", *WILDCARDS.values()]
    tls = ServerTls(settings.folder / TLS_FOLDER, authority, hosts, settings.certificate)
    with ExitStack() as stack:
        for work in (listener.accept(port, protocol, tls, plain_too=settings.plain), tls.keep_fresh()):
            stack.callback(tasks.create_task(work).cancel)
        found_at = {"api": settings.local_address(port.getsockname()[1]), "host": settings.public_host}
        replace_file(settings.folder / SERVER_FILE, json.dumps(found_at).encode())
        stack.callback((settings.folder / SERVER_FILE).unlink, missing_ok=True)
        yield


async def _services(settings: ServerSettings, store: Store, port: int, lag: Histogram) -> Services:
    sealer = await Sealer.load(settings.folder / SEALING_KEY_FILE, store)
    authority = Authority(settings.folder)
    peers = Peers(lambda launch: task_tokens.add_to(sealer.open_launch(launch)))
    place = settings.snapshots or settings.folder / NODE_FOLDER / "snapshots"
    vault = Vault(open_archive(place, sealer.key_for), place if isinstance(place, Path) else None)
    actor_tokens = ActorTokens(sealer.key_for("actors"))
    control = Control(store, peers, settings.lease_s, vault.identity, actor_tokens.digest)
    control.on_discard = vault.discard
    task_tokens: TaskTokens = TaskTokens(sealer.key_for("tasks"), authority.pin, lambda: control.cluster.attempts)
    all_tokens = Tokens(store, authority.pin, settings.folder / TOKEN_FILE, task_tokens.grant_of)
    await all_tokens.load()
    return Services(
        control=control,
        tokens=all_tokens,
        actor_tokens=actor_tokens,
        sealer=sealer,
        authority=authority,
        vault=vault,
        tunnels=Tunnels(control.ask),
        address=settings.address(port),
        local_address=settings.local_address(port),
        disks=(settings.folder, settings.database.parent)
        if isinstance(settings.database, Path)
        else (settings.folder,),
        loop_lag=lag,
        own_node=settings.own_node,
    )


def _application(services: Services) -> web.Application:
    async def describe_api(_: web.Request) -> web.Response:
        return json_response(openapi.document())

    async def show_authority(_: web.Request) -> web.Response:
        return web.Response(text=services.authority.certificate, content_type=openapi.PEM)

    async def checks() -> dict[str, bool]:
        return readiness.of_leader(services)

    application = web.Application(middlewares=[errors_as_json], client_max_size=MAX_BODY_BYTES)
    application.router.add_get(openapi.DOCUMENT_PATH, describe_api)
    application.router.add_get(AUTHORITY_PATH, show_authority)
    health.mount(application, checks)
    dashboard.mount(application, services)
    for route in ROUTES:
        application.router.add_route(route.method, route.path, partial(route.serve, services))
    return application
