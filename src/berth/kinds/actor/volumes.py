"""An actor's volumes beside its snapshots. The core places and copies them; this decides which ones it has.

A fork or a named snapshot takes the memory and the volumes of one instant. So the actor is held asleep from its
suspend until their copies are current, and the new holder then shares those copies.
"""

import math

from berth.core.records.objects import VolumeRecord
from berth.core.state.cluster import Cluster
from berth.core.volumes import holders, status
from berth.core.volumes.uses import merged, uses_of
from berth.core.workloads import attempts
from berth.kinds.actor.record import ActorRecord, TemplateRevision, Volumes
from berth.model.errors import Conflict
from berth.model.link.messages import Want
from berth.model.names import Key, Kind

LOOK_AGAIN_S = 0.5


def held_until(cluster: Cluster, actor: ActorRecord) -> float | None:
    return max((until for until in actor.holds.values() if until > cluster.now), default=None)


def settle(cluster: Cluster, actor: ActorRecord) -> None:
    """Have the volumes of one that is held copied at once."""
    if actor.holds and held_until(cluster, actor) and not cluster.live(actor):
        for volume in actor.working_volumes.values():
            if not volume.current and volume.asked_at <= volume.copied_at:
                volume.asked_at = max(cluster.now, math.nextafter(volume.copied_at, math.inf))
                cluster.save(actor)


def require_copyable(cluster: Cluster, actor: ActorRecord) -> None:
    """Raise if it is no use waiting for their copies."""
    for volume in actor.working_volumes.values():
        failure = status.copy_failure(actor, volume) if volume.stuck else None
        if cause := status.out_of_reach(cluster, actor, volume) or failure:
            raise Conflict(cause.message)


def require_current(actor: ActorRecord) -> None:
    if not all(volume.current for volume in actor.working_volumes.values()):
        raise Conflict(f"The volumes of {actor.key} have been written since they were last copied. Try again.")


def clones(cluster: Cluster, volumes: Volumes) -> Volumes:
    return {key: holders.clone(cluster, volume) for key, volume in volumes.items()}


def release(cluster: Cluster, volumes: Volumes) -> None:
    for volume in volumes.values():
        holders.release(cluster, volume)


def written_names(actor: ActorRecord, revision: TemplateRevision) -> list[str]:
    """The Volumes to which it writes."""
    uses = (*uses_of(revision.resolved.task), *merged(actor.manifest.spec.volumes))
    return [use.volume for use in uses if use.volume and use.writes]


def evict_other_writers(cluster: Cluster, actor: ActorRecord, revision: TemplateRevision) -> None:
    """A Volume has one writer, so an actor that has it gives way when it is idle, as it would for a worker."""
    for name in written_names(actor, revision):
        record = cluster.get(VolumeRecord, Key(Kind.VOLUME, actor.key.namespace, name))
        for writer in cluster.attempts.writing(record.state.disk) if record and record.state else ():
            if writer.want is Want.RUN and writer.id in cluster.pools.idle.get(writer.pool or "", ()):
                attempts.checkpoint(cluster, writer, Want.EVICT)
