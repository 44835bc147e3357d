"""Forks and named snapshots. Each is one more holder of a snapshot, so it costs the same whatever its size."""

from msgspec.structs import replace

from berth.core import wakes
from berth.core.events import Conclude, Operation
from berth.core.kinds.actor import go_back
from berth.core.kinds.catalog import policy_of
from berth.core.kinds.revisions import hold
from berth.core.records import ActorRecord, Saved
from berth.core.snapshots import replication
from berth.core.state import Cluster
from berth.model.errors import Conflict, NotFound
from berth.model.names import ROUTED, Key, suggestion

MAX_NAMED_SNAPSHOTS = 32


def fork(cluster: Cluster, key: Key, name: str, snapshot: str | None, by: str | None) -> None:
    source = wakes.require_actor(cluster, key)
    require_vacant(cluster, key, name)
    origin = _latest(source) if snapshot is None else named(source, snapshot)
    twin = ActorRecord(
        manifest=replace(source.manifest, metadata=replace(source.manifest.metadata, name=name)),
        uid=cluster.new_id(),
        created_at=cluster.now,
        revision=origin.revision if origin else source.revision,
        latest=replication.share(cluster, origin) if origin else None,
        forked_from=source.manifest.metadata.name,
    )
    cluster.save(twin)
    policy_of(twin).applied(cluster, twin)
    cluster.announce(twin.key, "Created", f"As a fork of {key}.", by=by)


def require_vacant(cluster: Cluster, beside: Key, name: str) -> None:
    for taken in (Key.of(kind, name, beside.namespace) for kind in ROUTED):
        if taken in cluster.objects:
            raise Conflict(f"{taken} already exists. Choose another name, or delete it first.")


def name(cluster: Cluster, key: Key, text: str, by: str | None) -> None:
    """A name that is in use moves to the latest snapshot."""
    actor = wakes.require_actor(cluster, key)
    require_room(actor, text)
    if (latest := _latest(actor)) is None:
        raise Conflict(f"{key} has no snapshot. Resume it, and try again.")
    before, actor.named[text.lower()] = actor.named.get(text.lower()), replication.share(cluster, latest)
    _drop(cluster, actor, before)
    cluster.announce(key, "SnapshotNamed", f'Its latest snapshot is kept as "{text.lower()}".', by=by)


def require_room(actor: ActorRecord, text: str) -> None:
    if text.lower() not in actor.named and len(actor.named) >= MAX_NAMED_SNAPSHOTS:
        raise Conflict(f"{actor.key} has {MAX_NAMED_SNAPSHOTS} named snapshots, which is the most. Delete one first.")


def unname(cluster: Cluster, key: Key, text: str, by: str | None) -> None:
    actor = wakes.require_actor(cluster, key)
    named(actor, text)
    if actor.roll_to == text.lower():
        raise Conflict(f"{key} is being rolled back to that snapshot.")
    _drop(cluster, actor, actor.named.pop(text.lower()))
    cluster.announce(key, "SnapshotDeleted", f'The snapshot "{text.lower()}" is deleted.', by=by)


def roll_back(cluster: Cluster, key: Key, snapshot: str, by: str | None) -> None:
    """One that is awake is suspended first, so that what it leaves is its previous snapshot, and not lost."""
    actor = wakes.require_actor(cluster, key)
    named(actor, snapshot)
    if cluster.live(actor):
        wakes.suspend(cluster, key)
    actor.roll_to = snapshot.lower()
    cluster.announce(key, "RollBackAsked", f'It is to go back to its snapshot "{actor.roll_to}".', by=by)
    if not cluster.live(actor):
        go_back(cluster, actor)
        cluster.emit(Conclude(key, Operation.SUSPEND))
    cluster.save(actor)


def named(actor: ActorRecord, text: str) -> Saved:
    if (saved := actor.named.get(text.lower())) is None:
        mend = suggestion(text, list(actor.named)) if actor.named else "It has none."
        raise NotFound(f'{actor.key} has no snapshot "{text[:80]}". {mend}')
    return saved


def _latest(actor: ActorRecord) -> Saved | None:
    if actor.latest and not actor.latest.stored:
        raise Conflict(f"The latest snapshot of {actor.key} has not reached the server yet. Try again.")
    return actor.latest


def _drop(cluster: Cluster, actor: ActorRecord, saved: Saved | None) -> None:
    if saved:
        replication.discard(cluster, saved)
    hold(cluster, actor)
    cluster.save(actor)
