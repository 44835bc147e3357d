"""The agent's end of the node link: joining and dialling, for as long as they take, and passing frames."""

import asyncio
import logging
import random
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any

import aiohttp
import msgspec
from msgspec.structs import replace

from berth.agent.link.credentials import Credentials
from berth.agent.link.http import ServerClient, describe_error
from berth.agent.machine.events import FrameArrived, LinkClosed, LinkOpened, NodeRemoved, Tell
from berth.model.api.access import CertificateRequest, Certified, Joined, JoinRequest, RouterCertificateRequest
from berth.model.attempts import Address
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, NodeDeleted, Unauthorized, Unavailable
from berth.model.link.calls import Call, Reply
from berth.model.link.messages import Hello, NodeFrame, Renewed, Revocations, ServerFrame, Welcome
from berth.model.timeouts import stretched
from berth.net import certificates
from berth.net.addresses import ServerAddress
from berth.net.outbox import Outbox
from berth.system.cancellation import TaskSet
from berth.system.clock import AlarmClock, uptime

log = logging.getLogger(__name__)

MAX_REDIAL_PAUSE_S = 1.0
DIAL_TIMEOUT_S = stretched(5.0)
PROBE_PAUSE_S = 0.25
PROBE_TIMEOUT_S = stretched(3.0)
SILENT_SHARE = 0.4
"""With other servers to try, a link is given up after this much of a lease without a renewal: two heartbeats' time."""

_TRANSIENT_ERRORS = (aiohttp.ClientError, OSError, msgspec.DecodeError, Unavailable)
_decode = msgspec.msgpack.Decoder(ServerFrame | Call | Revocations).decode


@dataclass(frozen=True, kw_only=True)
class JoinSettings:
    """Who this node is, and what it needs to join its cluster."""

    name: str
    installation: str
    cluster: Callable[[], str | None]
    """The cluster whose orders it has followed so far."""
    servers: Sequence[ServerAddress]
    credentials: Credentials
    join_token: str = field(default="", repr=False)


class Uplink:
    def __init__(self, settings: JoinSettings, tell: Tell, answer: Callable[[Call], Awaitable[Reply]]) -> None:
        self._settings, self._credentials = settings, settings.credentials
        self._tell, self._answer = tell, answer
        self._client = ServerClient()
        self.server = settings.servers[0]
        """The one that last answered."""
        self._own_host = ""
        self._outbox: Outbox | None = None
        self._several = len(settings.servers) > 1
        self._lease_s: float | None = None
        self.removed = False

    def send(self, frame: NodeFrame) -> None:
        if isinstance(hello := frame.message, Hello):
            node = hello.node
            if node.peer and not node.peer.host:
                # A node may boot with no network, so only a connection shows which of its addresses leads to others.
                node = replace(node, peer=Address(self._own_host, node.peer.port))
            frame = replace(frame, message=replace(hello, node=node, revoked=self._credentials.revoked.credentials))
        if self._outbox:
            self._outbox.put(frame)

    def hang_up(self) -> None:
        if self._outbox:
            self._outbox.close()

    def request(self, method: str, path: str, **options: Any) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        """An HTTP call to the current server, as this node. The options are aiohttp's, and so are most errors."""
        return self._client.request(self.server, self._token, method, path, **options)

    async def open_tunnel(self, ticket: str) -> aiohttp.ClientWebSocketResponse:
        try:
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                return await self._client.open_socket(self.server, self._token, f"/v1/tunnels/{ticket}")
        except (*_TRANSIENT_ERRORS, BerthError) as error:
            raise Unavailable(f"it cannot call the server back ({describe_error(error)})") from None

    async def certify_router(self, host: str | None, key: certificates.PrivateKey) -> str:
        request = RouterCertificateRequest(public_key=certificates.public_pem(key), host=host)
        try:
            async with asyncio.timeout(DIAL_TIMEOUT_S):
                reply = await self._client.post(self.server, self._token, "/v1/certificate/router", request, Certified)
        except _TRANSIENT_ERRORS as error:
            raise Unavailable(describe_error(error)) from None
        return reply.certificate

    async def run(self) -> None:
        """Keep a link open until cancelled or dismissed. Raises if the server refuses this agent for good."""
        try:
            await self._keep_dialling()
        except NodeDeleted:
            self.removed = True
            self._tell(NodeRemoved())
        finally:
            await self._client.close()

    async def _keep_dialling(self) -> None:
        failures, said = 0, dict[ServerAddress, type[Exception] | None]()
        for in_turn in cycle(self._settings.servers):
            server = await self._choose(in_turn) if self._several else in_turn
            dialled_at, problem = uptime(), None
            try:
                await self._run_link(server)
                said.clear()
            except _TRANSIENT_ERRORS as error:
                problem = error
            except BerthError as error:
                raise type(error)(f"The agent cannot join {server.url}: {error}") from None
            failures = 1 if uptime() - dialled_at > DIAL_TIMEOUT_S + 1 else failures + 1
            if problem and failures >= 3 and said.get(server) is not type(problem):
                said[server], cause = type(problem), describe_error(problem)
                log.warning("No link to %s (%s). Tasks run on, and the agent keeps trying.", server.url, cause)
            await asyncio.sleep(back_off_s(failures, MAX_REDIAL_PAUSE_S) * random.uniform(0.5, 1))

    async def _choose(self, in_turn: ServerAddress) -> ServerAddress:
        """The first through which a leader answers. One that is stopped would use up the lease if tried in turn."""
        token = held.token if (held := self._credentials.held) else self._settings.join_token
        refusing: set[ServerAddress] = set()

        async def probe(server: ServerAddress) -> ServerAddress:
            while True:
                with suppress(*_TRANSIENT_ERRORS, BerthError):
                    if await self._client.leads_to_leader(server, token):
                        return server
                refusing.add(server)
                await asyncio.sleep(PROBE_PAUSE_S)

        probes = [asyncio.create_task(probe(server)) for server in self._settings.servers]
        try:
            done, _ = await asyncio.wait(probes, timeout=PROBE_TIMEOUT_S, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in probes:
                task.cancel()
        if done:
            return done.pop().result()
        # Dialling one that refuses costs no time, and gives its reason.
        return in_turn if in_turn in refusing else next(iter(refusing), in_turn)

    async def _run_link(self, server: ServerAddress) -> None:
        async with asyncio.timeout(DIAL_TIMEOUT_S):
            socket = await self._dial(server)
        self.server, self._own_host = server, (socket.get_extra_info("sockname") or [self._own_host])[0]
        self._credentials.remember([each.url for each in self._settings.servers])
        outbox = self._outbox = Outbox()
        renewing = asyncio.create_task(self._keep_certified())
        try:
            self._tell(LinkOpened())
            await outbox.serve(socket.send_bytes, self._receive(socket, outbox))
        finally:
            renewing.cancel()
            self._outbox = None
            self._tell(LinkClosed())
            await socket.close()

    async def _receive(self, socket: aiohttp.ClientWebSocketResponse, outbox: Outbox) -> None:
        async def answer(call: Call) -> None:
            outbox.put(await self._answer(call))

        def await_renewal() -> None:
            if self._several and self._lease_s:
                silence.set(uptime() + self._lease_s * SILENT_SHARE)

        answering, silence = TaskSet(log), AlarmClock(uptime, outbox.close)
        await_renewal()
        try:
            async for message in socket:
                if message.type is not aiohttp.WSMsgType.BINARY:
                    return
                frame = _decode(message.data)
                if isinstance(frame, Call):
                    answering.start(answer(frame))
                    continue
                if isinstance(frame, Revocations):
                    self._credentials.revoked.add(frame.revocations)
                    continue
                if isinstance(frame.message, Welcome):
                    self._lease_s = frame.message.lease_s
                if isinstance(frame.message, Welcome | Renewed):
                    await_renewal()
                self._tell(FrameArrived(frame))
        finally:
            silence.set(None)
            answering.cancel()

    # Credentials.

    @property
    def _token(self) -> str:
        if self._credentials.held is None:
            raise Unavailable("This node has not joined its server yet.")
        return self._credentials.held.token

    async def _dial(self, server: ServerAddress) -> aiohttp.ClientWebSocketResponse:
        if self._credentials.held is None:
            await self._join(server)
        try:
            try:
                return await self._client.open_socket(server, self._token, "/v1/link")
            except Unauthorized:
                if not self._settings.join_token:
                    raise
            await self._join(server)
            return await self._client.open_socket(server, self._token, "/v1/link")
        except Unauthorized:
            # Its database may be on its way back from a backup. Meanwhile this node has work to keep going.
            raise Unavailable(
                "the server does not know this node's credential; if it is the right server, with the right "
                "database, start the agent with a new join token, or after a restore see `berth token reinstate`"
            ) from None

    async def _join(self, server: ServerAddress) -> None:
        me, key = self._settings, certificates.new_key()
        public_key = certificates.public_pem(key)
        request = JoinRequest(name=me.name, installation=me.installation, cluster=me.cluster(), public_key=public_key)
        joined = await self._client.post(server, me.join_token, "/v1/join", request, Joined)
        self._credentials.take(joined, key, [each.url for each in me.servers])

    async def _keep_certified(self) -> None:
        """The token authenticates the request, so the old certificate may have expired."""
        while True:
            if self._credentials.certificate_is_due:
                key = certificates.new_key()
                request = CertificateRequest(public_key=certificates.public_pem(key))
                try:
                    reply = await self._client.post(self.server, self._token, "/v1/certificate", request, Certified)
                    self._credentials.take_certificate(reply.certificate, key)
                except (*_TRANSIENT_ERRORS, BerthError) as error:
                    cause = describe_error(error)
                    log.warning("This node's certificate could not be renewed, and will be tried again: %s", cause)
            await asyncio.sleep(certificates.CHECK_PERIOD_S)
