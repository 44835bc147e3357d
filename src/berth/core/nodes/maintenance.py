"""Taking nodes out of service: cordon, drain and delete."""

from berth.core import attempts
from berth.core.kinds import actor_snapshots
from berth.core.kinds.actor import roll_back, turn_away
from berth.core.kinds.revisions import drop_golden, hold
from berth.core.lifecycle import SETTLED
from berth.core.nodes import links, quarantine
from berth.core.records import SERVER, ActorRecord, JobRecord, Saved, Source
from berth.core.snapshots import replication
from berth.core.state import Cluster, LeaseOf, Node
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
    cluster.show(key)
    cluster.to_schedule = True
    if cordoned:
        cluster.announce(key, "Cordoned", "It takes no new work.", by=by)
    else:
        _set_vacating(cluster, node, False)
        quarantine.clear(cluster, node)
        cluster.announce(key, "Uncordoned", "It takes work again.", by=by)


def drain(cluster: Cluster, key: Key, by: str | None) -> None:
    cordon(cluster, key, True, by)
    _set_vacating(cluster, cluster.nodes[key.name], True)
    cluster.announce(key, "Draining", "Its actors are suspended and its tasks are moved.", by=by)


def _set_vacating(cluster: Cluster, node: Node, vacate: bool) -> None:
    for attempt in node.attempts.values():
        attempt.vacate = vacate
        cluster.save(attempt)
        cluster.stir(attempt.launch.workload)


def left_to_drain(cluster: Cluster, key: Key) -> str | None:
    """What a drain still waits for. Raises if it will not finish without help."""
    node = require_node(cluster, key)
    live = [attempt for attempt in node.attempts.values() if attempt.phase not in SETTLED]
    if not node.record.cordoned:
        raise Conflict(f"{key} was uncordoned before it was empty.")
    if staying := [attempt.launch.workload for attempt in live if not attempt.vacate]:
        raise BerthError(f"{staying[0]} could not be suspended, and runs on. See `berth why`, then drain again.")
    if live:
        return f"{live[0].launch.workload} is still {live[0].phase}, of {len(live)} tasks in all."
    if node.attempts:
        unconfirmed = next(iter(node.attempts.values())).launch.workload
        raise BerthError(f"{key} has not confirmed that {unconfirmed} has stopped. Bring it back, or delete it.")
    if uncopied := replication.only_on(cluster, node):
        if node.record.absence and node.link is None:
            raise BerthError(f"{key} is away, with the only copy of {len(uncopied)} snapshots. Bring it back first.")
        waited_for = {each.saved.snapshot.id for each in uncopied}
        troubles = [trouble for trouble in node.troubles if trouble.subject in waited_for]
        if hopeless := [trouble for trouble in troubles if trouble.hopeless]:
            raise BerthError(
                f"{hopeless[0].message} Resume its actor with --previous, or delete the node with --force."
            )
        return (
            f"{len(uncopied)} snapshots have not reached the server. {troubles[0].message if troubles else ''}".strip()
        )
    return None


def remove(cluster: Cluster, key: Key, force: bool, by: str | None) -> None:
    node = require_node(cluster, key)
    if not force and (at_risk := _only_here(cluster, node)):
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
    for saved, owner in replication.only_on(cluster, node):
        if isinstance(owner, ActorRecord):
            _lose_snapshot(cluster, owner, saved, deleted)
        elif isinstance(owner, JobRecord):
            cluster.stir(owner.key)
        else:
            drop_golden(cluster, owner)
    _take_over_garbage(cluster, node)
    quarantine.clear(cluster, node)
    del cluster.nodes[node.name]
    cluster.hosts = None
    cluster.to_tell.pop(node.name, None)
    cluster.timers.set(LeaseOf(node.name), None)
    cluster.erase(node.record)
    cluster.show_node(node)
    cluster.to_schedule = True
    cluster.announce(key, "Deleted", "It is gone.", by=by)


def _take_over_garbage(cluster: Cluster, node: Node) -> None:
    for garbage in node.garbage.values():
        if garbage.leftover.sort == SNAPSHOT and cluster.shares_store(node):
            cluster.discard(SERVER, garbage.leftover)
            cluster.outstanding[garbage.leftover] = garbage  # A node that is only cut off may write it later.
        else:
            cluster.erase(garbage)
    for oldest in sorted(cluster.outstanding.values(), key=lambda each: each.since)[:-MAX_OUTSTANDING]:
        cluster.erase(cluster.outstanding.pop(oldest.leftover))


def _only_here(cluster: Cluster, node: Node) -> list[Key]:
    awake = [each for each in node.attempts.values() if each.pool and each.phase not in SETTLED and not each.ending]
    asleep = [each.owner for each in replication.only_on(cluster, node) if isinstance(each.owner, ActorRecord)]
    return list(dict.fromkeys([*(attempt.launch.workload for attempt in awake), *(actor.key for actor in asleep)]))


def _lose_snapshot(cluster: Cluster, actor: ActorRecord, saved: Saved, cause: Ending) -> None:
    was_latest = saved is actor.latest
    actor_snapshots.drop(cluster, actor, saved)
    if was_latest:
        roll_back(cluster, actor, cause, saved.snapshot.id)
        actor.revision = actor.latest.revision if actor.latest else actor.revision
    if actor.wish and actor.source is Source.PREVIOUS:
        turn_away(cluster, actor, cause)
    hold(cluster, actor)
    cluster.save(actor)
