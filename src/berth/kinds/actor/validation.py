"""What an actor and a template must obey."""

from msgspec.structs import replace

from berth.kinds.actor.spec import DURABLE_VOLUME, Actor, ActorSpec, ActorTemplate, ActorTemplateSpec, AtDeadline
from berth.model.errors import Invalid
from berth.model.quantities import NEVER
from berth.model.spec.cluster_objects import WorkerPool
from berth.model.spec.tasks import VolumeMount
from berth.validation.paths import durable_path
from berth.validation.rules import Rules
from berth.validation.tasks import check_above_zero, check_environment, check_task


def _check_expiry(spec: ActorSpec | ActorTemplateSpec) -> None:
    periods = {"lifetime": spec.lifetime, "deleteAfterIdle": spec.delete_after_idle}
    check_above_zero({field: text for field, text in periods.items() if text != NEVER})


def _actor(spec: ActorSpec) -> ActorSpec:
    _check_expiry(spec)
    check_above_zero({} if spec.delete_after_pause == NEVER else {"deleteAfterPause": spec.delete_after_pause})
    if spec.deadline and spec.deadline.end_commands and spec.deadline.then is not AtDeadline.PAUSE:
        raise Invalid("this is for a pause. Write `then: pause`, or remove it.", path=("deadline", "endCommands"))
    if "PORT" in spec.env:
        raise Invalid("an actor listens where its template says. Remove this.", path=("env", "PORT"))
    check_environment(spec.env)
    return replace(spec, volumes=tuple(_named_mount(index, each) for index, each in enumerate(spec.volumes)))


def _named_mount(index: int, mount: VolumeMount) -> VolumeMount:
    if not mount.volume:
        raise Invalid('its own volumes are in its template. Name a Volume with "volume".', path=("volumes", index))
    return replace(mount, path=durable_path(mount.path, ("volumes", index, "path")))


def _template(spec: ActorTemplateSpec) -> ActorTemplateSpec:
    _check_expiry(spec)
    check_above_zero({} if spec.save_every == NEVER else {"saveEvery": spec.save_every})
    spec = replace(spec, task=check_task(spec.task, suspends=True))
    if spec.warm and not spec.warm_instances:
        cause = "only a task on gVisor that has no cpuPools and names no Volume can be started ahead"
        raise Invalid(f"{cause}. Remove this.", path=("warm",))
    if spec.idle.awake_while_at_work and not spec.task.runtime_can.isolated:
        cause = f"on the {spec.task.runtime} runtime, Berth cannot tell which processes are an actor's"
        raise Invalid(f"{cause}. Write `runtime: gvisor`, or remove this.", path=("idle", "awakeWhileAtWork"))
    for path, mount in spec.task.all_volumes.items() if spec.task.durable else ():
        if mount.key == DURABLE_VOLUME:
            raise Invalid(
                f'"{DURABLE_VOLUME}" is the durable folder\'s volume. Give this another name.', path=("task", *path)
            )
    return spec


MANIFESTS = (WorkerPool, ActorTemplate, Actor)
RULES: Rules = {ActorSpec: _actor, ActorTemplateSpec: _template}
