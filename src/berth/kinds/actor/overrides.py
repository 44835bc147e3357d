"""An actor's own `env`, `resources`, `limits` and `volumes`.

Memory is restored only into the task that it was taken of, so each snapshot names the overrides that it was taken with,
and a change reaches the program when that is next started anew. They are kept in the actor's record, and not as a
revision, so that they cost nothing while it sleeps.
"""

from collections.abc import Iterator
from typing import TypeVar

from msgspec.structs import asdict, replace

from berth.core.admission.review import data_of, unusable
from berth.core.policy.base import Proposal
from berth.core.records.objects import DataRecord, ResolvedTask, SnapshotRef
from berth.core.state.cluster import Cluster
from berth.core.workloads.references import Use, uses
from berth.kinds.actor.record import ActorRecord, Overrides, TemplateRecord, TemplateRevision
from berth.kinds.actor.spec import Actor, ActorTemplate
from berth.model.api.status import Reason
from berth.model.attempts import Ending
from berth.model.errors import Invalid
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Bounds, Task, TaskSpec
from berth.validation.tasks import check_task

P = TypeVar("P", Task, TaskSpec)


def validate(proposal: Proposal, actor: Actor) -> None:
    for use in _uses(actor):
        path = ("spec", *use.path)
        if problem := unusable(use, data_of(proposal.require(actor.key, path, use.source))):
            proposal.refuse(actor.key, path, f"{use.source} {problem}")
    for index, mount in enumerate(actor.spec.volumes):
        named = Key.of(Kind.VOLUME, mount.volume or "", actor.key.namespace)
        proposal.require(actor.key, ("spec", "volumes", index, "volume"), named)
    template, spec = proposal.new(actor.template_key), actor.spec
    own = Overrides(resources=spec.resources, limits=spec.limits, volumes=spec.volumes)
    if isinstance(template, ActorTemplate) and (misfit := _misfit(template.spec.task, own)):
        proposal.refuse(actor.key, ("spec",), misfit)


def take_applied(cluster: Cluster, actor: ActorRecord) -> None:
    task = cluster.require(TemplateRecord, actor.template_key).manifest.spec.task
    _resolve(cluster, actor, for_host=bool(actor.manifest.spec.env) and not task.runtime_can.isolated)


def refresh(cluster: Cluster, actor: ActorRecord) -> None:
    """Follow its references again. Not for a plain process: changing a Config takes no power over the host."""
    if actor.own and not actor.overrides[actor.own].for_host:
        _resolve(cluster, actor, for_host=False)


def to_run(actor: ActorRecord, revision: TemplateRevision, restored: SnapshotRef | None) -> str:
    """The id of those for its next attempt, given the snapshot of its own that this restores."""
    return restored.overrides if restored and revision.saves_memory else actor.own


def obstacle(actor: ActorRecord, revision: TemplateRevision) -> Ending | None:
    own = actor.overrides.get(actor.own)
    if own and (own.env or own.secrets) and not (own.for_host or revision.spec.task.runtime_can.isolated):
        cause = "Its `env` was applied for a sandbox, and it would now run as a plain process."
        return Ending(Reason.TEMPLATE_FAILED, f"{cause} Apply it with a changed `env`, or with none.")
    if own and (misfit := _misfit(revision.spec.task, own)):
        return Ending(Reason.TEMPLATE_FAILED, f"It cannot run this revision: {misfit}")
    return None


def _misfit(task: TaskSpec, own: Overrides) -> str | None:
    if not (own.limits or own.volumes):
        return None
    if not task.runtime_can.isolated:
        return 'only an actor in a sandbox has "limits" or "volumes" of its own. Remove them.'
    try:
        check_task(_with_amounts_and_volumes(task, own), suspends=True)
    except Invalid as error:
        return f"with its template's task, {error.message}"
    return None


def _with_amounts_and_volumes(task: P, own: Overrides) -> P:
    given = {name: value for name, value in asdict(own.limits or Bounds()).items() if value is not None}
    limits, reserved = replace(task.limits, **given), own.resources.get(MEMORY)
    usual = None if "memory" in given else limits.memory
    if usual and reserved and amount(MEMORY, reserved) > amount(MEMORY, usual):
        limits = replace(limits, memory=reserved)
    return replace(task, limits=limits, resources=task.resources | own.resources, volumes=task.volumes + own.volumes)


def applied_to(program: ResolvedTask, own: Overrides) -> ResolvedTask:
    task, names = _with_amounts_and_volumes(program.task, own), {*own.env, *own.secrets}

    def merged(usual: dict[str, str], added: dict[str, str]) -> dict[str, str]:
        return {name: value for name, value in usual.items() if name not in names} | added

    if task.others:
        task = replace(task, private_env=tuple(sorted(names.union(task.private_env))))
    task = replace(task, env=merged(task.env, own.env))
    return ResolvedTask(task, replace(program.secrets, env=merged(program.secrets.env, own.secrets)))


def _uses(actor: Actor) -> Iterator[Use]:
    return uses(actor.key.namespace, TaskSpec(env=actor.spec.env))


def _resolve(cluster: Cluster, actor: ActorRecord, *, for_host: bool) -> None:
    """Nothing stops the deletion of what a sleeping actor refers to. It then keeps the value that it had."""
    spec, before = actor.manifest.spec, actor.overrides.get(actor.own, Overrides())
    env = {name: value for name, value in spec.env.items() if isinstance(value, str)}
    secrets: dict[str, str] = {}
    for use in _uses(actor.manifest):
        name, source = str(use.path[-1]), cluster.get(DataRecord, use.source)
        if source and not unusable(use, source.manifest.spec.data):
            (secrets if source.manifest.confidential else env)[name] = source.manifest.spec.data[use.key]
        elif name in before.secrets:
            secrets[name] = before.secrets[name]
        elif name in before.env:
            env[name] = before.env[name]
    own = Overrides(
        env=env, secrets=secrets, resources=spec.resources, limits=spec.limits, volumes=spec.volumes, for_host=for_host
    )
    if own == before:
        return
    known = (name for name, each in actor.overrides.items() if each == own)
    actor.own = "" if own == Overrides() else next(known, None) or cluster.new_id()
    if actor.own:
        actor.overrides[actor.own] = own
    cluster.save(actor)
