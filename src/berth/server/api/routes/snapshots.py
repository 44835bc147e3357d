"""Nodes' copies of snapshots. One holds a program's memory, so a node may touch only those that are its business."""

from berth.core.events import CacheReported
from berth.model.api.access import Role
from berth.model.errors import Conflict, Forbidden, Unavailable
from berth.model.link.caches import CacheAnswer, CacheReport
from berth.server.api.table import Request, Stream, route
from berth.snapshots.transfer_format import CONTENT_TYPE


@route("PUT", "/v1/snapshots/{id}", Role.AGENT, takes=CONTENT_TYPE)
async def put_snapshot(request: Request) -> dict[str, str]:
    """Copy a snapshot from the node that took it. A conflict means that the copy is not wanted."""
    snapshot, control = request.http.match_info["id"], request.control
    unreplicated = control.cluster.files.unreplicated.get(snapshot)
    if not unreplicated or unreplicated.saved.nodes[0] != request.grant.node:
        await control.committed()  # The node will not ask again, so this must not be taken back.
        raise Conflict(f"The server is not waiting for snapshot {snapshot[:80]} from this node.")
    await request.services.vault.receive(control, unreplicated.saved.snapshot, request.http.content.readexactly)
    return {"id": snapshot}


@route("GET", "/v1/snapshots/{id}", Role.AGENT, sends=CONTENT_TYPE)
async def get_snapshot(request: Request) -> Stream:
    """The server's copy of a snapshot, for a node that is to restore it."""
    snapshot, node = request.http.match_info["id"], request.control.cluster.nodes.get(request.grant.node)
    restores = (attempt.launch.restore for attempt in (node.attempts.values() if node else ()))
    if not any(restore and restore.id == snapshot for restore in restores):
        raise Forbidden(f"Nothing on this node is to be restored from snapshot {snapshot[:80]}.")
    return Stream(request.services.vault.send(snapshot), CONTENT_TYPE)


@route("POST", "/v1/snapshot-cache", Role.AGENT)
async def report_cache(request: Request, body: CacheReport) -> CacheAnswer:
    """Tell which snapshots a node has, and ask which of them it may evict."""
    control = request.control
    if (node := control.cluster.nodes.get(request.grant.node)) is None or node.link is None:
        raise Unavailable("This node is not connected.")
    if control.cluster.shares_store(node):
        return CacheAnswer(shared=True)
    if body.whole or body.added or body.removed:
        control.step(CacheReported(node.name, body))
    evictable = await request.services.vault.safely_kept(control, body.unwanted)
    return CacheAnswer(known=node.cached is not None, evictable=evictable)
