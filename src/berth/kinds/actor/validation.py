"""What an actor and a template must obey."""

from msgspec.structs import replace

from berth.kinds.actor.spec import DURABLE_VOLUME, Actor, ActorSpec, ActorTemplate, ActorTemplateSpec
from berth.model.errors import Invalid
from berth.model.quantities import NEVER
from berth.model.spec.cluster_objects import WorkerPool
from berth.validation.rules import Rules
from berth.validation.tasks import check_above_zero, check_environment, check_task


def _check_expiry(spec: ActorSpec | ActorTemplateSpec) -> None:
    periods = {"lifetime": spec.lifetime, "deleteAfterIdle": spec.delete_after_idle}
    check_above_zero({field: text for field, text in periods.items() if text != NEVER})


def _actor(spec: ActorSpec) -> ActorSpec:
    _check_expiry(spec)
    if "PORT" in spec.env:
        raise Invalid("an actor listens where its template says. Remove this.", path=("env", "PORT"))
    check_environment(spec.env)
    return spec


def _template(spec: ActorTemplateSpec) -> ActorTemplateSpec:
    _check_expiry(spec)
    check_above_zero({} if spec.save_every == NEVER else {"saveEvery": spec.save_every})
    spec = replace(spec, task=check_task(spec.task, suspends=True))
    if spec.warm and not spec.warm_instances:
        cause = "only a task on gVisor that has no cpuPools and names no Volume can be started ahead"
        raise Invalid(f"{cause}. Remove this.", path=("warm",))
    for path, mount in spec.task.all_volumes.items() if spec.task.durable else ():
        if mount.key == DURABLE_VOLUME:
            raise Invalid(
                f'"{DURABLE_VOLUME}" is the durable folder\'s volume. Give this another name.', path=("task", *path)
            )
    return spec


MANIFESTS = (WorkerPool, ActorTemplate, Actor)
RULES: Rules = {ActorSpec: _actor, ActorTemplateSpec: _template}
