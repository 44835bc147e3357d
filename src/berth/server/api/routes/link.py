"""The server's end of the node link, and the routes by which a node joins and stays certified."""

import logging
import re
from contextlib import suppress

import msgspec
from aiohttp import WSMsgType, web

from berth.core.events import FrameArrived, LinkClosed
from berth.core.nodes.links import ANOTHER_CLUSTER
from berth.model.api.access import CertificateRequest, Certified, Joined, JoinRequest, Role
from berth.model.errors import Conflict, Forbidden, Invalid, Unavailable
from berth.model.link.calls import Reply
from berth.model.link.messages import MAX_FRAME_BYTES, PROTOCOL, Heartbeat, Hello, NodeFrame, Rejected, ServerFrame
from berth.model.names import check_name
from berth.model.version import VERSION
from berth.server.api.table import Query, Request, route
from berth.server.auth.grants import Grant
from berth.server.control import Control
from berth.server.nodes.links import Peer
from berth.system.logs import about

log = logging.getLogger(__name__)

_INSTALLATION = re.compile(r"[0-9a-z]{1,64}")
_decode = msgspec.msgpack.Decoder(NodeFrame | Reply).decode


class LinkQuery(Query, frozen=True, kw_only=True):
    protocol: int
    version: str = "unknown"

    def require_compatible(self) -> None:
        if self.protocol != PROTOCOL:
            older = "agent" if self.protocol < PROTOCOL else "server"
            raise Conflict(
                f"The agent (Berth {self.version[:40]}, link protocol {self.protocol}) and the server (Berth "
                f"{VERSION}, link protocol {PROTOCOL}) cannot work together. Upgrade the {older}."
            )


@route("POST", "/v1/join", Role.AGENT, before_joining=True)
async def join(request: Request, query: LinkQuery, body: JoinRequest) -> Joined:
    """Trade a join token for a credential and a certificate that are good for one node."""
    query.require_compatible()
    request.grant.require_namespace(None)
    if request.grant.node:
        raise Forbidden("A node's credential is no join token. Make one with `berth token create --role agent`.")
    if not _INSTALLATION.fullmatch(body.installation):
        raise Invalid("installation is not 1 to 64 digits and small letters.")
    if body.cluster not in (None, request.control.cluster.identity.cluster):
        raise Conflict(ANOTHER_CLUSTER)

    def holder() -> str | None:
        node = request.control.cluster.nodes.get(body.name.lower())
        return node.record.info.installation if node else None

    authority = request.services.authority
    certificate = authority.certify_node(body.public_key, check_name(body.name))
    token = await request.services.tokens.enrol_node(body.name, body.installation, request.grant, holder)
    return Joined(token=token, authority=authority.certificate, certificate=certificate)


@route("POST", "/v1/certificate", Role.AGENT)
async def renew_certificate(request: Request, body: CertificateRequest) -> Certified:
    """A new certificate for the node that asks."""
    return Certified(certificate=request.services.authority.certify_node(body.public_key, request.grant.node))


@route("GET", "/v1/link", Role.AGENT, before_joining=True)
async def link(request: Request, query: LinkQuery) -> web.WebSocketResponse:
    """The WebSocket that an agent keeps open. It takes a node's own credential."""
    # In this order, since an agent that is too old to have joined should hear that it is too old.
    query.require_compatible()
    request.grant.require_node()
    socket, control = web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False, timeout=1), request.control
    await socket.prepare(request.http)
    with control.peers.admit() as peer:
        try:
            with suppress(ConnectionError, Unavailable):
                await peer.outbox.serve(socket.send_bytes, _receive(socket, peer, control, request.grant))
        except msgspec.DecodeError as error:
            log.warning(
                "Closing a node link that sent an unreadable frame: %s", error, extra=about(node=request.grant.node)
            )
        finally:
            with suppress(Unavailable):
                control.step(LinkClosed(peer.connection))
    return socket


async def _receive(socket: web.WebSocketResponse, peer: Peer, control: Control, grant: Grant) -> None:
    async for message in socket:
        if message.type is not WSMsgType.BINARY or peer.outbox.closed.is_set():
            return
        frame = _decode(message.data)
        if isinstance(frame, Reply):
            peer.take(frame)
        elif isinstance(frame.message, Hello) and not _speaks_for(grant, frame.message):
            refusal = f'The credential is another node\'s: that of "{grant.node}". Join with a join token.'
            peer.outbox.put(ServerFrame(1, Rejected(refusal)))
            peer.outbox.close()
        else:
            if isinstance(frame.message, Heartbeat) and (vitals := frame.message.vitals):
                control.peers.vitals[peer.connection] = vitals
                control.meters.take_traffic(vitals.traffic)
            await control.submit(FrameArrived(peer.connection, frame))


def _speaks_for(grant: Grant, hello: Hello) -> bool:
    return (hello.node.name.lower(), hello.node.installation) == (grant.node, grant.installation)
