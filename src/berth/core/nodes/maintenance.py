"""Taking nodes out of service: cordon, drain and delete."""

from berth.core.lifecycle import SETTLED
from berth.core.nodes import links
from berth.core.policy.base import policy_for, policy_of
from berth.core.records.cluster import SERVER
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster, LeaseOf
from berth.core.state.nodes import Node
from berth.core.volumes import copies, holders, recovery, status
from berth.core.workloads import attempts, quarantine
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.errors import BerthError, Conflict, NotFound
from berth.model.link.messages import SNAPSHOT
from berth.model.names import Key

MAX_OUTSTANDING = 1024


def require_node(cluster: Cluster, key: Key) -> Node:
    if (node := cluster.nodes.get(key.name)) is None:
        raise NotFound(f"{key} does not exist.")
    return node


def cordon(cluster: Cluster, key: Key, cordoned: bool, by: str | None) -> None:
    node = require_node(cluster, key)
    node.record.cordoned = cordoned
    cluster.save(node.record)
    cluster.review_data_on(node)
    cluster.dirty.workloads |= dict.fromkeys(cluster.nodes.standby)
    cluster.dirty.schedule = True
    if cordoned:
        cluster.record_event(key, "Cordoned", "It takes no new work.", by=by)
    else:
        _set_draining(cluster, node, False)
        quarantine.clear(cluster, node)
        cluster.record_event(key, "Uncordoned", "It takes work again.", by=by)


def drain(cluster: Cluster, key: Key, by: str | None) -> None:
    cordon(cluster, key, True, by)
    _set_draining(cluster, cluster.nodes[key.name], True)
    copies.ask_on(cluster, cluster.nodes[key.name])
    cluster.record_event(key, "Draining", "Its actors are suspended and its tasks are moved.", by=by)


def _set_draining(cluster: Cluster, node: Node, draining: bool) -> None:
    for attempt in node.attempts.values():
        attempt.draining = draining
        cluster.save(attempt)
        cluster.mark_dirty(attempt.launch.workload)


def left_to_drain(cluster: Cluster, key: Key) -> str | None:
    """What a drain still waits for. Raises if it will not finish without help."""
    node = require_node(cluster, key)
    live = [attempt for attempt in node.attempts.values() if attempt.phase not in SETTLED]
    if not node.record.cordoned:
        raise Conflict(f"{key} was uncordoned before it was empty.")
    if staying := [attempt.launch.workload for attempt in live if not attempt.draining]:
        raise BerthError(f"{staying[0]} could not be suspended, and runs on. See `berth why`, then drain again.")
    if live:
        return f"{live[0].launch.workload} is still {live[0].phase}, of {len(live)} tasks in all."
    if node.attempts:
        unconfirmed = next(iter(node.attempts.values())).launch.workload
        raise BerthError(f"{key} has not confirmed that {unconfirmed} has stopped. Bring it back, or delete it.")
    if unsaved := holders.unsaved_on(cluster, node):
        for holder, volume in unsaved:
            failure = status.copy_failure(holder, volume) if volume.stuck else None
            if cause := status.out_of_reach(cluster, holder, volume) or failure:
                raise BerthError(cause.message)
        return f"{holders.title(*unsaved[0])} has not been copied to the server, of {len(unsaved)} volumes in all."
    if only_here := replication.only_on(cluster, node):
        if node.record.absence and node.link is None:
            raise BerthError(f"{key} is away, with the only copy of {len(only_here)} snapshots. Bring it back first.")
        waited_for = {each.saved.snapshot.id for each in only_here}
        troubles = [trouble for trouble in node.troubles if trouble.subject in waited_for]
        if hopeless := [trouble for trouble in troubles if trouble.hopeless]:
            advice = "Resume its actor with --previous, or delete the node with --force."
            raise BerthError(f"{hopeless[0].message} {advice}")
        waiting = f"{len(only_here)} snapshots have not reached the server."
        return f"{waiting} {troubles[0].message}".strip() if troubles else waiting
    return None


def losses(cluster: Cluster, key: Key) -> list[str]:
    """A sentence for each thing that would be lost if the node were deleted now."""
    node = require_node(cluster, key)
    lines = [recovery.outlook(cluster, holder, volume) for holder, volume in holders.unsaved_on(cluster, node)]
    return lines + [f"{each} loses the state that only this node had." for each in _at_risk(cluster, node)]


def remove(cluster: Cluster, key: Key, force: bool, by: str | None) -> None:
    node = require_node(cluster, key)
    if not force and (unsaved := [each for each in holders.unsaved_on(cluster, node) if not each[1].restored]):
        others = f", and the like of {len(unsaved) - 1} more volumes" if unsaved[1:] else ""
        raise Conflict(
            f"{key} alone has the latest data of {holders.title(*unsaved[0])}. Run `berth node drain {node.name}` "
            f"first, or delete it with --force and lose {recovery.loss(cluster, unsaved[0][1])}{others}."
        )
    if not force and (at_risk := _at_risk(cluster, node)):
        others = f" and {len(at_risk) - 1} more" if at_risk[1:] else ""
        raise Conflict(
            f"{key} has the only copy of the state of {at_risk[0]}{others}. "
            f"Run `berth node drain {node.name}` first, or delete it with --force and lose that state."
        )
    writing = node.lease_until > cluster.now and any(each.launch.can_checkpoint for each in node.attempts.values())
    if writing and cluster.shares_store(node):
        raise Conflict(f"{key} may yet write to the server's snapshot folder. Drain it, or stop its agent, first.")
    links.disconnect(cluster, node)
    deleted = Ending(Reason.NODE_LOST, f"{key} was deleted.")
    for attempt in list(node.attempts.values()):
        attempts.write_off(cluster, attempt, deleted)
    recovery.on_node_deleted(cluster, node, by)
    for saved, owner in replication.only_on(cluster, node):
        policy_of(cluster, owner).handlers.on_snapshot_lost(cluster, owner.key, saved, deleted)
    _take_over_tombstones(cluster, node)
    quarantine.clear(cluster, node)
    cluster.tenants.note_logs(node, {})
    del cluster.nodes[node.name]
    cluster.nodes.hosts = None
    cluster.nodes.to_tell.pop(node.name, None)
    cluster.timers.set(LeaseOf(node.name), None)
    cluster.erase(node.record)
    cluster.mark_dirty(key)
    cluster.mark_node_changed(node)
    cluster.dirty.schedule = True
    cluster.record_event(key, "Deleted", "It is gone.", by=by)


def _take_over_tombstones(cluster: Cluster, node: Node) -> None:
    for tombstone in node.tombstones.values():
        if tombstone.artifact.sort == SNAPSHOT and cluster.shares_store(node):
            cluster.discard(SERVER, tombstone.artifact)
            cluster.files.outstanding[tombstone.artifact] = tombstone  # A node that is only cut off may write it later.
        else:
            cluster.erase(tombstone)
    for oldest in sorted(cluster.files.outstanding.values(), key=lambda each: each.since)[:-MAX_OUTSTANDING]:
        cluster.erase(cluster.files.outstanding.pop(oldest.artifact))


def _at_risk(cluster: Cluster, node: Node) -> list[Key]:
    awake = [each for each in node.attempts.values() if each.pool and each.phase not in SETTLED and not each.ending]
    owners = (each.owner.key for each in replication.only_on(cluster, node) if not each.saved.automatic)
    asleep = (key for key in owners if policy_for(cluster, key.kind).stateful)
    return list(dict.fromkeys([*(attempt.launch.workload for attempt in awake), *asleep]))
