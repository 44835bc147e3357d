"""Which volumes a task has, with the entries of all its programs taken together."""

from functools import lru_cache
from typing import NamedTuple

from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import Task, VolumeMount


class Use(NamedTuple):
    key: str
    volume: str | None
    """The Volume's name. None for one of the slot's own."""
    size_bytes: int | None
    sparse: bool
    writes: bool


def uses_of(task: Task) -> tuple[Use, ...]:
    mounts = task.volumes
    if task.init or task.companions:
        mounts += tuple(mount for each in task.others for mount in each.volumes)
    return merged(mounts) if mounts else ()


def has_one_writer(task: Task) -> bool:
    """Whether a replica of it must have ended before its successor starts."""
    return task.writes_host_folder or any(use.writes for use in uses_of(task))


@lru_cache(maxsize=1024)
def merged(mounts: tuple[VolumeMount, ...]) -> tuple[Use, ...]:
    by_key: dict[str, list[VolumeMount]] = {}
    for mount in mounts:
        by_key.setdefault(mount.key, []).append(mount)
    return tuple(
        Use(
            key=key,
            volume=alike[0].volume and alike[0].volume.lower(),
            size_bytes=next((amount(MEMORY, each.size) for each in alike if each.size), None),
            sparse=any(each.sparse for each in alike),
            writes=any(not (each.volume and each.read_only) for each in alike),
        )
        for key, alike in by_key.items()
    )
