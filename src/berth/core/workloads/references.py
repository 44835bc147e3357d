"""Following a task's references to Configs, Secrets and built images.

Apply and delete see to it that every reference of a workload that may still run leads somewhere, so resolving
one never fails and never has to wait.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from berth.core.records.objects import DataRecord, ResolvedTask, Workload
from berth.core.state.cluster import Cluster
from berth.core.workloads import images
from berth.model.attempts import Secrets
from berth.model.errors import FieldPath
from berth.model.images import BuiltImage, ImageReference
from berth.model.names import Key, Kind
from berth.model.spec.tasks import Companion, CompanionProgram, CompanionSpec, Program, Reference, Task, TaskSpec

REGISTRY_KEYS = ("username", "password")


class Use(NamedTuple):
    source: Key
    key: str
    path: FieldPath
    """Where in the task it is written."""


def uses(namespace: str, task: TaskSpec) -> Iterator[Use]:
    yield from _own_uses(namespace, task)
    for path, companion in task.others.items():
        yield from (use._replace(path=(*path, *use.path)) for use in _own_uses(namespace, companion))


def _own_uses(namespace: str, program: TaskSpec | CompanionSpec) -> Iterator[Use]:
    for field, values in (("env", program.env), ("files", program.files)):
        for name, value in values.items():
            if isinstance(value, Reference):
                kind = Kind.SECRET if value.secret else Kind.CONFIG
                yield Use(Key.of(kind, value.secret or value.config or "", namespace), value.key, (field, name))
    if isinstance(program, TaskSpec) and program.registry_secret:
        source = Key.of(Kind.SECRET, program.registry_secret, namespace)
        yield from (Use(source, key, ("registrySecret",)) for key in REGISTRY_KEYS)


def users_of(cluster: Cluster, sources: Collection[Key]) -> Iterator[tuple[Workload, Use]]:
    """Each use of these Configs and Secrets by a workload that may still run."""
    for workload in cluster.each(Workload) if sources else ():
        for task in () if workload.deleting or workload.finished else workload.manifest.tasks.values():
            yield from ((workload, use) for use in uses(workload.key.namespace, task) if use.source in sources)


def resolve(cluster: Cluster, namespace: str, spec: TaskSpec, pins: Mapping[str, str] | None = None) -> ResolvedTask:
    """`pins` are as a workload's `image_pins`."""
    secrets, built = Secrets(), dict[str, BuiltImage]()

    def followed(program: TaskSpec | CompanionSpec, own: Secrets) -> dict[str, Any]:
        fields = _followed(cluster, namespace, program, own)
        if version := images.follow(cluster, namespace, program.image, pins or {}):
            built[version.id], fields["image"] = version.built, str(ImageReference(version.image.name, version.id))
        return fields

    def companion(written: CompanionSpec) -> Companion:
        own = Secrets()
        fields = followed(written, own)
        if own.texts:
            secrets.companions[written.name] = own
        return Companion(**fields)

    task = Task(
        **followed(spec, secrets),
        init=tuple(map(companion, spec.init)),
        companions=tuple(map(companion, spec.companions)),
        private_env=tuple(sorted(spec.env)) if spec.init or spec.companions else (),
        built=built,
    )
    return ResolvedTask(task, secrets)


def _followed(cluster: Cluster, namespace: str, spec: TaskSpec | CompanionSpec, secrets: Secrets) -> dict[str, Any]:
    """One program's fields, with what comes from Configs. What comes from Secrets is put in `secrets`."""
    env, files = _literal(spec.env), _literal(spec.files)
    for use in _own_uses(namespace, spec):
        source = cluster.require(DataRecord, use.source).manifest
        value, is_secret = source.spec.data[use.key], source.confidential
        match use.path:
            case ("env", str(name)):
                (secrets.env if is_secret else env)[name] = value
            case ("files", str(name)):
                (secrets.files if is_secret else files)[name] = value
            case _:
                secrets.registry[use.key] = value
    shared = (Program if isinstance(spec, TaskSpec) else CompanionProgram).__struct_fields__
    return {name: getattr(spec, name) for name in shared} | {"env": env, "files": files}


def _literal(values: dict[str, str | Reference]) -> dict[str, str]:
    return {name: value for name, value in values.items() if isinstance(value, str)}
