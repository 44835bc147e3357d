"""What nodes' agents call: joining, the node link, tunnels and snapshot transfers.

A snapshot holds a program's memory, so a node may touch only those that it took or is to restore.
"""

import logging
import re
from collections.abc import AsyncIterable, Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import msgspec
from msgspec.structs import replace

from berth.core.events import CacheReported, FrameArrived, LinkClosed
from berth.core.nodes.links import ANOTHER_CLUSTER
from berth.core.volumes import copies, eviction
from berth.kinds.volume.requests import DiskOffered
from berth.model.api.access import CertificateRequest, Certified, Joined, JoinRequest, Role, RouterCertificateRequest
from berth.model.attempts import Snapshot
from berth.model.errors import Conflict, Forbidden, Invalid, Unauthorized, Unavailable
from berth.model.link.caches import CacheAnswer, CacheReport, PacksHeld
from berth.model.link.calls import Reply
from berth.model.link.messages import PROTOCOL, Heartbeat, Hello, NodeFrame, Rejected, Revocations, ServerFrame
from berth.model.link.volumes import DisksOffered
from berth.model.names import check_name
from berth.model.version import VERSION
from berth.server.auth import join_limits
from berth.server.auth.authority import read_public_key
from berth.server.auth.grants import Grant
from berth.server.auth.router_names import names_for_router
from berth.server.auth.tokens import SUSPENDED
from berth.server.control.loop import ControlLoop
from berth.server.nodes.links import NodeLink
from berth.server.nodes.tunnels import Ticket
from berth.server.operations.base import Chunks, Context, requires
from berth.snapshots.local import Manifest
from berth.snapshots.transfer_format import ReadExactly
from berth.system.logs import about

log = logging.getLogger(__name__)

_INSTALLATION = re.compile(r"[0-9a-z]{1,64}")
_decode = msgspec.msgpack.Decoder(NodeFrame | Reply).decode

_Hex = Annotated[str, msgspec.Meta(pattern=r"^[0-9a-f]+$")]
Send = Callable[[bytes], Awaitable[None]]


@requires(Role.AGENT)
async def join(
    context: Context, grant: Grant, request: JoinRequest, *, protocol: int, version: str = "unknown"
) -> Joined:
    """Trade a join token for a credential and a certificate that are good for one node."""
    _require_compatible(protocol, version)
    grant.require_cluster()
    if grant.node:
        raise Forbidden("A node's credential is no join token. Make one with `berth token create --role agent`.")
    if not _INSTALLATION.fullmatch(request.installation):
        raise Invalid("installation is not 1 to 64 digits and small letters.")
    if request.cluster not in (None, context.control.cluster.identity.cluster):
        raise Conflict(ANOTHER_CLUSTER)

    def holder() -> str | None:
        node = context.control.cluster.nodes.get(request.name.lower())
        return node.record.info.installation if node else None

    authority, key = context.authority, read_public_key(request.public_key)
    made = await context.tokens.enrol_node(check_name(request.name), request.installation, grant, holder)
    certificate = authority.certify_node(key, request.name, made.id)
    return Joined(token=made.token, authority=authority.certificate, certificate=certificate)


@requires(Role.AGENT, node_only=True)
async def renew_certificate(context: Context, grant: Grant, request: CertificateRequest) -> Certified:
    """A new certificate for the node that asks."""
    key = read_public_key(request.public_key)
    return Certified(certificate=context.authority.certify_node(key, grant.node, grant.id))


@requires(Role.AGENT, node_only=True)
async def certify_router(context: Context, grant: Grant, request: RouterCertificateRequest) -> Certified:
    """A certificate for the router of the node that asks."""
    if (node := context.control.cluster.nodes.get(grant.node)) is None:
        raise Unavailable("This node is not connected.")
    servers = [context.address, context.local_address, *(context.standbys() or ())]
    is_server = grant.node == (context.own_node or "").lower()
    names = names_for_router(node.record.info, request.host, servers, is_server=is_server)
    return Certified(certificate=context.authority.certify_router(read_public_key(request.public_key), names))


@requires(Role.AGENT, node_only=True)
def join_tunnel(context: Context, grant: Grant, ticket: str) -> Ticket:
    """Claim the tunnel that the node was asked to dial."""
    return context.tunnels.claim(ticket, grant.node)


@requires(Role.AGENT)
def link(
    context: Context, grant: Grant, *, protocol: int, version: str = "unknown"
) -> Callable[[Send, AsyncIterable[bytes]], Awaitable[None]]:
    """Accept a node's link. The result serves it, given a way to send frames and those that arrive."""
    # In this order, since an agent that is too old to have joined should hear that it is too old.
    _require_compatible(protocol, version)
    if not grant.suspended:
        grant.require_node()
    elif not context.control.cluster.on_hold:
        raise Unauthorized(SUSPENDED)
    return partial(_serve_link, context, grant)


def _require_compatible(protocol: int, version: str) -> None:
    if protocol != PROTOCOL:
        raise Conflict(
            f"The agent (Berth {version[:40]}, link protocol {protocol}) and the server (Berth {VERSION}, link "
            f"protocol {PROTOCOL}) cannot work together. Upgrade the {'agent' if protocol < PROTOCOL else 'server'}."
        )


async def _serve_link(context: Context, grant: Grant, send: Send, frames: AsyncIterable[bytes]) -> None:
    control = context.control
    with control.links.open() as link:
        try:
            with suppress(ConnectionError, Unavailable):
                await link.outbox.serve(send, _receive(context, grant, link, frames))
        except msgspec.DecodeError as error:
            log.warning("Closing a node link that sent an unreadable frame: %s", error, extra=about(node=grant.node))
        finally:
            with suppress(Unavailable):
                control.step(LinkClosed(link.connection))


async def _receive(context: Context, grant: Grant, link: NodeLink, frames: AsyncIterable[bytes]) -> None:
    control = context.control
    async for data in frames:
        if link.outbox.closed.is_set():
            return
        frame = _decode(data)
        if isinstance(frame, Reply):
            link.resolve(frame)
        elif isinstance(frame.message, Hello):
            await _greet(context, grant, link, frame.seq, frame.message)
        else:
            if isinstance(frame.message, Heartbeat) and (vitals := frame.message.vitals):
                control.links.node_metrics[link.connection] = vitals
                control.meters.record_traffic(vitals.traffic)
            await control.receive(FrameArrived(link.connection, frame))


async def _greet(context: Context, grant: Grant, link: NodeLink, seq: int, hello: Hello) -> None:
    try:
        if (hello.node.name.lower(), hello.node.installation) != (grant.node, grant.installation):
            raise Forbidden(f'The credential is another node\'s: that of "{grant.node}". Join with a join token.')
        node = join_limits.impose(grant.join, hello.node)
    except Forbidden as refusal:
        link.outbox.put(ServerFrame(1, Rejected(refusal.message)))
        link.outbox.close()
        return
    if grant.suspended and not context.control.cluster.on_hold:
        link.outbox.close()  # The restore was confirmed after it dialled, with it or without.
        return
    link.takes_revocations = hello.revoked is not None
    if link.takes_revocations and (revocations := context.tokens.revocations()):
        link.outbox.put(Revocations(revocations))
    await context.control.receive(FrameArrived(link.connection, NodeFrame(seq, replace(hello, node=node))))


@requires(Role.AGENT, node_only=True)
async def find_packs(context: Context, grant: Grant, snapshot: str, manifest: Manifest) -> PacksHeld:
    """Which packs the upload of a snapshot may leave out. A conflict means that the copy is not wanted."""
    cluster = context.control.cluster
    if (node := cluster.nodes.get(grant.node)) and copies.may_fetch(cluster, node, snapshot):
        known = replace(manifest.snapshot, id=snapshot)  # A volume's next copy will leave out the same.
    else:
        known = await _awaited(context.control, grant, snapshot)
    return PacksHeld(await context.snapshots.packs_held(known, manifest))


@requires(Role.AGENT, node_only=True)
async def put_snapshot(context: Context, grant: Grant, snapshot: str, read: ReadExactly) -> None:
    """Copy a snapshot from the node that took it. A conflict means that the copy is not wanted."""
    await context.snapshots.receive(context.control, await _awaited(context.control, grant, snapshot), read)


async def _awaited(control: ControlLoop, grant: Grant, snapshot: str) -> Snapshot:
    unreplicated = control.cluster.files.unreplicated.get(snapshot)
    if not unreplicated or unreplicated.saved.nodes[0] != grant.node:
        await control.committed()  # The node will not ask again, so this must not be taken back.
        raise Conflict(f"The server is not waiting for snapshot {snapshot[:80]} from this node.")
    return unreplicated.saved.snapshot


@requires(Role.AGENT, node_only=True)
def get_snapshot(context: Context, grant: Grant, snapshot: str, *, packs: _Hex | None = None) -> Chunks:
    """The server's copy of a snapshot, for a node that is to restore it. `packs` has a bit for each one to send."""
    node = context.control.cluster.nodes.get(grant.node)
    restores = (attempt.launch.restore for attempt in (node.attempts.values() if node else ()))
    is_copy = node and copies.may_fetch(context.control.cluster, node, snapshot)
    is_layer = node and any(snapshot in attempt.launch.task.layers for attempt in node.attempts.values())
    if not (is_copy or is_layer or any(restore and restore.id == snapshot for restore in restores)):
        raise Forbidden(f"Nothing on this node is to be restored from snapshot {snapshot[:80]}.")
    return context.snapshots.send(snapshot, None if packs is None else int(packs, 16))


@requires(Role.AGENT, node_only=True)
async def report_cache(context: Context, grant: Grant, report: CacheReport) -> CacheAnswer:
    """Tell which snapshots a node has, and ask which of them it may evict."""
    control = context.control
    if (node := control.cluster.nodes.get(grant.node)) is None or node.link is None:
        raise Unavailable("This node is not connected.")
    if control.cluster.shares_store(node):
        return CacheAnswer(shared=True)
    if report.whole or report.added or report.removed:
        control.step(CacheReported(node.name, report))
    evictable = await context.snapshots.evictable(control, report.unwanted)
    return CacheAnswer(known=node.cached is not None, evictable=evictable)


@requires(Role.AGENT, node_only=True)
async def offer_disks(context: Context, grant: Grant, offer: DisksOffered) -> None:
    """Have those of a node's disks deleted whose copies are current, and that nothing is using."""
    cluster = context.control.cluster
    if offer.awaited and not ((node := cluster.nodes.get(grant.node)) and eviction.awaited_bytes(cluster, node)):
        raise Conflict("No work waits for room on this node any longer.")
    for each in (each for each in offer.disks if not each.holder.kind.derived):
        await context.control.submit(DiskOffered(key=each.holder, node=grant.node, disk=each.disk))
