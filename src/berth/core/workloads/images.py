"""Following a task's references to built images. As with Configs, apply and delete see to it that each leads to one."""

from collections.abc import Iterator, Mapping

from berth.core.records.images import ImageRecord, ImageVersion
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.model.errors import FieldPath
from berth.model.images import ImageReference
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest
from berth.model.spec.tasks import TaskSpec


def versions(cluster: Cluster) -> dict[str, ImageVersion]:
    return cluster.table(ImageVersion)


def references_in(task: TaskSpec) -> Iterator[tuple[FieldPath, ImageReference]]:
    for path, image in {(): task.image, **{path: each.image for path, each in task.others.items()}}.items():
        if reference := ImageReference.parse(image):
            yield (*path, "image"), reference


def references_of(manifest: Manifest) -> Iterator[tuple[FieldPath, ImageReference]]:
    for task_path, task in manifest.tasks.items():
        yield from (((*task_path, *path), reference) for path, reference in references_in(task))


def find(cluster: Cluster, namespace: str, reference: ImageReference) -> ImageVersion | None:
    named = cluster.get(ImageRecord, Key.of(Kind.IMAGE, reference.name, namespace))
    found = versions(cluster).get(reference.version or (named and named.version) or "")
    return found if found and found.image.namespace == namespace else None


def pins_of(cluster: Cluster, manifest: Manifest) -> dict[str, str]:
    """The version that each name in it stands for now."""
    named = (reference for _, reference in references_of(manifest) if not reference.version)
    return {each.name: found.id for each in named if (found := find(cluster, manifest.key.namespace, each))}


def follow(cluster: Cluster, namespace: str, image: str | None, pins: Mapping[str, str]) -> ImageVersion | None:
    if reference := ImageReference.parse(image):
        version = reference.version or pins.get(reference.name, "")
        return find(cluster, namespace, reference._replace(version=version))
    return None


def followers(cluster: Cluster, image: Key) -> list[Workload]:
    """The workloads that run whichever version has this name."""
    by_name = ImageReference(image.name)
    return [
        workload
        for workload in cluster.each(Workload)
        if workload.key.namespace == image.namespace
        and not (workload.deleting or workload.finished or workload.image_pins)
        and any(reference == by_name for _, reference in references_of(workload.manifest))
    ]
