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
from berth.server.auth.tokens import Tokens
from berth.server.ha import standby
from berth.server.ha.election import Election
from berth.server.ha.shared_keys import PASSPHRASE_VARIABLE, share_keys
from berth.store.database import open_database
from berth.store.leadership import LEASE_S, Candidate, Term
from berth.store.store import Store
from berth.system.clock import new_id
from berth.system.files import exclusive_lock
from berth.system.process_stats import measure_lag

log = logging.getLogger(__name__)

FAILED_TERM_PAUSE_S = 1.0
"""A server that could not begin to lead gives the others this long to try."""


@asynccontextmanager
async def running_ha_server(settings: app.ServerSettings, tasks: asyncio.TaskGroup) -> AsyncIterator[str]:
    """Yields its address, once it leads or knows who does."""
    folder = settings.folder
    async with AsyncExitStack() as stack:
        stack.enter_context(exclusive_lock(folder / SERVER_LOCK, "server"))
        port = stack.enter_context(listener.listen(settings.host, settings.port))
        engine = open_database(str(settings.database))
        store = stack.enter_context(closing(Store(engine)))
        # These two write outside any term. They add only rows that no leader has in its memory.
        await share_keys(folder, store, os.environ.pop(PASSPHRASE_VARIABLE, ""))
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

    def protocol(self, own: Callable[[], asyncio.Protocol]) -> asyncio.BaseProtocol:
        """`own` answers what a standby does not forward."""

        def choose(is_own: bool) -> asyncio.BaseProtocol:
            return self._api() if self._api else own() if is_own else self.forwarder.protocol()

        return self._api() if self._api else standby.RequestSniffer(choose)

    async def run(self, tasks: asyncio.TaskGroup) -> None:
        election, followed = self._election, None
        election.start()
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
                        await self._lead(term, tasks)
                        log.warning("This server no longer leads, and has dropped what it had in memory.")
                        election.step_down()
                    except BerthError as error:
                        if not (self.leader_known.is_set() or term.over):
                            raise
                        log.error("This server cannot lead: %s", error)
                        election.step_down(FAILED_TERM_PAUSE_S)
        finally:
            self.forwarder.follow(None)
            await election.leave()

    async def _lead(self, term: Term, tasks: asyncio.TaskGroup) -> None:
        async with AsyncExitStack() as stack:
            store = stack.enter_context(closing(Store(self._engine, term)))
            leading = app.leading(self._settings, store, self._port, self.loop_lag, tasks)
            context = await stack.enter_async_context(leading)
            context.standbys = lambda: sorted(set(self._election.servers.values()) - {self.address})
            api = app.create_application(context, _fenced_by(term, context.tokens))
            self._api = await stack.enter_async_context(application.serving(api))
            log.info("This server leads, in epoch %d.", term.epoch)
            self.leader_known.set()
            try:
                while not term.over:
                    await self._election.tick()
                context.control.resign()
            finally:
                self._api = None


def _fenced_by(term: Term, tokens: Tokens) -> Middleware:
    @web.middleware
    async def middleware(request: web.Request, handler: Callable[[web.Request], Awaitable[Any]]) -> Any:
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
