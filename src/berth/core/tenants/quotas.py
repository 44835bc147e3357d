"""A Quota's bounds on actors and stored bytes.

Only what is new is refused. What exists still wakes, is saved and can be deleted, however far over that takes its
namespace. Logs have what the rest leaves, so they are never the reason for a refusal.
"""

from collections import Counter
from collections.abc import Iterable

from msgspec.structs import replace

from berth.core.policy.base import Proposal, policy_for
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.records.objects import VolumeRecord, Workload
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.pending import Hold
from berth.core.volumes import holders
from berth.core.volumes.uses import uses_of
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.errors import OverQuota
from berth.model.names import COUNTED
from berth.model.quantities import MEMORY, amount, show_amount
from berth.model.spec.cluster_objects import Quota, QuotaSpec, Volume

MIN_LOG_BYTES = 2**20
"""What a node keeps of a namespace's logs even when it is over its Quota, so that a failure can still be read."""
LOOK_AGAIN_S = 2.0


def specs_of(cluster: Cluster, namespace: str) -> list[QuotaSpec]:
    return [each.manifest.spec for each in cluster.quotas.get(namespace, {}).values()]


def actors_limit(specs: Iterable[QuotaSpec]) -> int | None:
    return min((each.actors for each in specs if each.actors is not None), default=None)


def storage_limit(specs: Iterable[QuotaSpec]) -> int | None:
    return min((amount(MEMORY, each.storage) for each in specs if each.storage is not None), default=None)


def actors_in(cluster: Cluster, namespace: str) -> int:
    return sum(policy_for(cluster, kind).population(cluster, namespace) for kind in COUNTED)


def stored_in(cluster: Cluster, namespace: str) -> dict[str, int]:
    """By sort, all but logs and uploads."""
    cluster.tally_changes()
    return tally.stored_bytes if (tally := cluster.tenants.tallies.get(namespace)) else {}


# Refusing.


def why_no_actors(cluster: Cluster, namespace: str, more: int) -> str | None:
    specs = specs_of(cluster, namespace)
    return _too_many(cluster, namespace, specs, more) or _too_much(cluster, namespace, specs, 0)


def require_actors(cluster: Cluster, namespace: str, more: int) -> None:
    if words := why_no_actors(cluster, namespace, more):
        raise OverQuota(words)


def require_storage(cluster: Cluster, namespace: str, more_bytes: int = 0) -> None:
    """With no size given, there must be some room left."""
    if words := _too_much(cluster, namespace, specs_of(cluster, namespace), more_bytes):
        raise OverQuota(words)


def _too_many(cluster: Cluster, namespace: str, specs: list[QuotaSpec], more: int) -> str | None:
    if (limit := actors_limit(specs)) is None or not more or (count := actors_in(cluster, namespace)) + more <= limit:
        return None
    return (
        f'The quota of the namespace "{namespace}" allows {limit} actors, awake or asleep. It has {count}, and so no '
        f"room for {more} more. Delete some, or ask an admin to raise the Quota's `actors`."
    )


def _too_much(cluster: Cluster, namespace: str, specs: list[QuotaSpec], more_bytes: int) -> str | None:
    if (limit := storage_limit(specs)) is None:
        return None
    if (used := sum(stored_in(cluster, namespace).values())) + max(more_bytes, 1) <= limit:
        return None
    wanted = f"{_mebibytes(more_bytes)} more" if more_bytes else "anything new"
    return (
        f'The quota of the namespace "{namespace}" allows {show_amount(MEMORY, limit)} of storage. It uses '
        f"{_mebibytes(used)}, and so has no room for {wanted}. Delete actors, snapshots, volumes or images, or ask an "
        "admin to raise the Quota's `storage`."
    )


def _mebibytes(size_bytes: int) -> str:
    return show_amount(MEMORY, -(-size_bytes >> 20) << 20)


def validate(proposal: Proposal) -> None:
    """Refuse an apply whose new actors and volumes, all taken together, do not fit."""
    cluster, actors, volume_bytes = proposal.cluster, Counter[str](), Counter[str]()
    for key, manifest in proposal.coming.items():
        if key.kind in COUNTED and key not in cluster.objects:
            actors[key.namespace] += 1
        elif isinstance(manifest, Volume):
            old = cluster.get(VolumeRecord, key)
            reserved_bytes = 0 if manifest.spec.sparse else amount(MEMORY, manifest.spec.size)
            if old is None or reserved_bytes > old.reserved_bytes:
                volume_bytes[key.namespace] += reserved_bytes - (old.reserved_bytes if old else 0)
    for namespace in dict.fromkeys((*actors, *volume_bytes)):
        specs = [quota.spec for quota in proposed(proposal, namespace)]
        too_many = _too_many(cluster, namespace, specs, actors[namespace])
        if words := too_many or _too_much(cluster, namespace, specs, volume_bytes[namespace]):
            raise OverQuota(words)


def proposed(proposal: Proposal, namespace: str) -> list[Quota]:
    """Its Quotas as they would be after the apply."""
    stored = {key: each.manifest for key, each in proposal.cluster.quotas.get(namespace, {}).items()}
    return list((stored | proposal.quotas.get(namespace, {})).values())


# Holding back.


def gate(cluster: Cluster, workload: Workload, plan: Plan) -> tuple[Plan, Hold | None]:
    """The plan without the slots that would store something new for which there is no room."""
    namespace = workload.key.namespace
    if storage_limit(specs := specs_of(cluster, namespace)) is None:
        return plan, None
    filled = {attempt.slot for attempt in cluster.live(workload)}
    held, words, wanted_bytes = set[SlotKey](), None, 0
    for key, template in plan.run.items():
        if key.slot not in filled and (more_bytes := _new_bytes(cluster, workload, key, template)) is not None:
            if refusal := _too_much(cluster, namespace, specs, wanted_bytes + more_bytes):
                held.add(key)
                words = words or refusal
            else:
                wanted_bytes += more_bytes
    if words is None:
        return plan, None
    if plan.together:
        held.update(key for key in plan.run if key.slot not in filled)
    revisit_at = min(filter(None, (plan.revisit_at, cluster.now + LOOK_AGAIN_S)))
    run = {key: template for key, template in plan.run.items() if key not in held}
    return replace(plan, run=run, keep=plan.keep | held, revisit_at=revisit_at), Hold(
        Ending(Reason.EXCEEDS_QUOTA, words)
    )


def _new_bytes(cluster: Cluster, workload: Workload, key: SlotKey, template: AttemptTemplate) -> int | None:
    """What its start would set aside. None if it only goes on with what it has, and 0 if it will store something."""
    if template.throwaway_volumes:
        return None
    sizes = [0] if template.profile.is_saved_unasked and not (workload.snapshots or workload.volumes) else []
    for use in uses_of(template.program.task):
        if not use.volume:
            _, volume = holders.find(cluster, workload, key.slot, template.profile.stage, use)
            reserved_bytes = 0 if use.sparse else use.size_bytes or 0
            if volume is None or (volume.size_bytes and reserved_bytes > volume.size_bytes):
                sizes.append(reserved_bytes - (volume.size_bytes or 0 if volume else 0))
    return sum(sizes) if sizes else None


def log_limits(cluster: Cluster, node: Node) -> dict[str, int]:
    """For a node: what other nodes leave of each namespace's room for logs, and at least an equal part of it."""
    limits, tenants = {}, cluster.tenants
    for namespace in node.log_bytes.keys() & cluster.quotas.keys():
        if (limit := storage_limit(specs_of(cluster, namespace))) is not None:
            room = limit - sum(stored_in(cluster, namespace).values())
            elsewhere = tenants.log_bytes[namespace] - node.log_bytes[namespace]
            limits[namespace] = max(room - elsewhere, room // tenants.log_nodes[namespace], min(MIN_LOG_BYTES, limit))
    return limits
