"""The templates that need no applying. Each is made in a namespace when an actor first names it there."""

from collections.abc import Callable

from msgspec.structs import replace

from berth.core.policy.base import Proposal
from berth.kinds.actor.record import TemplateRevision
from berth.kinds.actor.spec import ActorTemplate, ActorTemplateSpec, Idle
from berth.model.names import BASE_TEMPLATE, INTERPRETER_TEMPLATE, PYTHON_TEMPLATE, Key
from berth.model.runtimes import RuntimeName
from berth.model.spec.manifests import Metadata
from berth.model.spec.tasks import DEFAULT_DISK, HOST_IMAGE, Bounds, TaskSpec, VolumeMount

_MEMORY_LIMIT = "4Gi"


def _on_host(*kept_folders: str) -> TaskSpec:
    """It has the host's programs, and only runs commands. The folders share one volume."""
    return TaskSpec(
        runtime=RuntimeName.GVISOR,
        image=HOST_IMAGE,
        passive=True,
        resources={"memory": "256Mi"},
        limits=Bounds(memory=_MEMORY_LIMIT, processes=1024),
        volumes=tuple(
            VolumeMount(path=f"/{folder}", name="files", sub_path=folder, size=DEFAULT_DISK, sparse=True)
            for folder in kept_folders
        ),
    )


def _python() -> ActorTemplateSpec:
    return ActorTemplateSpec(task=_on_host("app", "root", "home"))


def _sandbox() -> ActorTemplateSpec:
    task = replace(_on_host("home"), command_user="user", working_folder="/home/user")
    return ActorTemplateSpec(task=task, idle=Idle(awake_while_at_work=True))


def _interpreter() -> ActorTemplateSpec:
    return replace(spec := _sandbox(), task=replace(spec.task, kernels=("python",)))


_SPECS: dict[str, Callable[[], ActorTemplateSpec]] = {
    PYTHON_TEMPLATE: _python,
    BASE_TEMPLATE: _sandbox,
    INTERPRETER_TEMPLATE: _interpreter,
}


def built_in(key: Key) -> ActorTemplate | None:
    if (spec := _SPECS.get(key.name)) is None:
        return None
    return ActorTemplate(metadata=Metadata(name=key.name, namespace=key.namespace), spec=spec())


def has_own_limit(revision: TemplateRevision) -> bool:
    """Whether it is a built-in template's, with the limit of memory that Berth gave it."""
    return revision.template.name in _SPECS and revision.spec.task.limits.memory == _MEMORY_LIMIT


def imply(proposal: Proposal, key: Key, *, for_new_actor: bool) -> None:
    """One is made for its first actor, and brought up to date for a new one, unless a user has changed it."""
    if key in proposal.coming or (template := built_in(key)) is None:
        return
    stored = proposal.new(key)
    if stored and for_new_actor and key.name == PYTHON_TEMPLATE and stored.spec == _first_python():
        template = replace(template, metadata=stored.metadata)
    elif proposal.old(key):
        return
    proposal.implied.append(proposal.coming.setdefault(key, template))


def _first_python() -> ActorTemplateSpec:
    """As release 0.1.0 stored it."""
    return ActorTemplateSpec(task=_on_host())
