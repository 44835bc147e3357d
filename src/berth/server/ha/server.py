"""One of several servers on a PostgreSQL database. It keeps its port throughout, and leads or forwards.

Each term starts everything afresh from the store, as a restart does, and nothing in memory outlives it.
"""

import asyncio
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, closing
from functools import partial
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Middleware
from sqlalchemy import Engine

from berth.model.data_folder import SERVER_LOCK, TOKEN_FILE
from berth.model.errors import BerthError
from berth.model.link.metrics import Histogram
from berth.net import health, trust
from berth.server import app, disk_reserve
from berth.server.api import application, listener
from berth.server.api.route import bearer_token
from berth.server.auth.authority import Authority
from berth.server.auth.passphrase import PASSPHRASE_VARIABLE
from berth.server.auth.tokens import Tokens
from berth.server.ha import shared_keys, shared_store, standby
from berth.server.ha.election import GIVE_WAY_S, Election
from berth.server.ha.reach import Reach, is_from_cluster
from berth.store.database import open_database
from berth.store.leadership import LEASE_S, Candidate, Term
from berth.store.store import Store
from berth.system.clock import new_id, uptime
from berth.system.files import exclusive_lock
from berth.system.process_stats import measure_lag

log = logging.getLogger(__name__)

FAILED_TERM_PAUSE_S = 1.0
"""A server that could not begin to lead gives the others this long to try."""
MAY_LOSE_WRITES = (
    "PostgreSQL has replicas, but waits for none of them, so a fail-over can lose acknowledged writes. "
    "Set its synchronous_standby_names."
)


@asynccontextmanager
async def running_ha_server(settings: app.ServerSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[str]:
    """Yields its address, once it leads or knows who does."""
    folder = settings.folder
    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_lock(folder / SERVER_LOCK, "server"))
        port = stack.enter_context(listener.listen(settings.host, settings.port))
        engine = open_database(str(settings.database))
        store = stack.enter_context(closing(Store(engine)))
        # These write outside any term. They change only rows that no leader has in its memory.
        passphrase = os.environ.pop(PASSPHRASE_VARIABLE, "")
        await shared_keys.share(folder, store, passphrase, is_new=settings.new_passphrase)
        await shared_store.agree(store, settings.snapshot_place, is_new=settings.new_snapshots)
        authority = Authority(folder)
        tokens = partial(Tokens, store, authority.pin, folder / TOKEN_FILE, lambda _: None)
        await tokens().load()

        server = HaServer(settings, engine, authority, port.getsockname()[1])
        stack.callback(tasks.create_task(measure_lag(server.loop_lag)).cancel)
        own = standby.application(folder, server.loop_lag, server.forwarder, tokens)
        protocol = partial(server.protocol, await stack.enter_async_context(application.serving(own)))
        disk_reserve.release(folder)
        stack.callback(disk_reserve.allocate, folder)
        stack.enter_context(app.accepting(settings, port, authority, protocol, tasks))
        running = tasks.create_task(server.run(tasks))
        stack.push_async_callback(asyncio.wait, [running])
        stack.callback(running.cancel)
        try:
            await asyncio.wait_for(server.leader_known.wait(), 2 * LEASE_S)
        except TimeoutError:
            log.warning("No server leads yet. If another has this same address, give each its own with --advertise.")
        yield server.address


class HaServer:
    def __init__(self, settings: app.ServerSettings, engine: Engine, authority: Authority, port: int) -> None:
        self._settings, self._engine, self._port = settings, engine, port
        self.address = settings.address(port)
        self.leader_known = asyncio.Event()
        self._election = Election(Candidate(engine, new_id(), self.address))
        self.loop_lag = Histogram()
        trusted = trust.pinned_context(authority.certificate.encode(), authority.pin, self.address)
        self.forwarder = standby.Forwarder(trusted)
        self._api: Callable[[], asyncio.Protocol] | None = None
        self._reach = Reach(self._election, trusted, settings.lease_s)

    def protocol(self, own: Callable[[], asyncio.Protocol]) -> asyncio.BaseProtocol:
        """`own` answers what a standby does not forward."""

        def choose(target: str) -> asyncio.BaseProtocol:
            if is_from_cluster(target):
                self._election.note_reached()
            return self._api() if self._api else own() if standby.is_own(target) else self.forwarder.protocol()

        return self._api() if self._api else standby.RequestSniffer(choose)

    async def run(self, tasks: asyncio.TaskGroup) -> None:
        election, followed = self._election, None
        election.start()
        calling = tasks.create_task(self._reach.call_while_in_doubt())
        try:
            while True:
                await election.tick()
                self.forwarder.follow(leader := election.other_leader)
                if leader and leader != followed:
                    log.info("This server stands by, and forwards to the leader at %s.", leader.address)
                    followed = leader
                    self.leader_known.set()
                if term := election.term:
                    try:
                        gave_way = await self._lead(term, tasks)
                        log.warning("This server no longer leads, and has dropped what it had in memory.")
                        election.step_down(2 * GIVE_WAY_S if gave_way else 0)
                    except BerthError as error:
                        if not (self.leader_known.is_set() or term.over):
                            raise
                        log.error("This server cannot lead: %s", error)
                        election.step_down(FAILED_TERM_PAUSE_S)
        finally:
            calling.cancel()
            self.forwarder.follow(None)
            await election.leave()

    async def _lead(self, term: Term, tasks: asyncio.TaskGroup) -> bool:
        """Whether it has ended the term itself, for a server that is within reach."""
        settings, election = self._settings, self._election
        async with AsyncExitStack() as stack:
            store = stack.enter_context(closing(Store(self._engine, term)))
            await shared_store.agree(store, settings.snapshot_place)
            context = await stack.enter_async_context(app.leading(settings, store, self._port, self.loop_lag, tasks))
            context.standbys = lambda: sorted({peer.address for peer in election.peers.values()})
            context.database_warnings = lambda: [MAY_LOSE_WRITES] if election.may_lose_writes else []
            stack.callback(tasks.create_task(shared_keys.hand_out(settings.folder, store)).cancel)
            api = app.create_application(context, _fenced_by(term, context.tokens, election))
            self._api = await stack.enter_async_context(application.serving(api))
            log.info("This server leads, in epoch %d.", term.epoch)
            self.leader_known.set()
            led_since, gives_way = uptime(), False
            try:
                while not term.over:
                    await election.tick()
                    if gives_way := self._reach.should_step_down(context.control, led_since):
                        log.warning("No node and no standby reaches this server. It gives way to one that they do.")
                        term.end()
                context.control.resign()
            finally:
                self._api = None
        return gives_way


def _fenced_by(term: Term, tokens: Tokens, election: Election) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
        if is_from_cluster(request.raw_path):
            election.note_reached()
        if term.over:
            request.protocol.close()  # It was shaking hands as the term ended, and would be refused for ever.
        if health.is_probe(request.path):
            return await handler(request)
        term.require()
        await tokens.look_up(bearer_token(request) or "")
        reply = await handler(request)
        if not reply.prepared:
            term.require()
        return reply

    return middleware
