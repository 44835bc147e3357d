"""What a task's volumes must obey, but for their paths."""

from collections.abc import Iterable

from berth.model.errors import FieldPath, Invalid
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import TaskSpec, VolumeMount
from berth.validation.wording import quoted, within

MAX_VOLUMES = 16
MIN_SIZE_BYTES, MAX_SIZE_BYTES = 2**20, 15 * 2**40
"""A disk is one file, and ext4 has none of 16 TiB."""


def check_size(size: str, path: FieldPath) -> None:
    with within(path):
        if not MIN_SIZE_BYTES <= amount(MEMORY, size) <= MAX_SIZE_BYTES:
            raise Invalid(f"{quoted(size)} is no size for a volume. Write 1Mi to 15Ti, such as 10Gi.")


def check_volumes(task: TaskSpec, *, lasting: bool) -> None:
    """For all of a task's programs together. The own volumes of a `lasting` one become Volumes."""
    by_key: dict[str, dict[FieldPath, VolumeMount]] = {}
    for path, mount in task.all_volumes.items():
        _check_entry(mount, path)
        by_key.setdefault(mount.key, {})[path] = mount
        if len(by_key) > MAX_VOLUMES:
            raise Invalid(f"the task has more than {MAX_VOLUMES} volumes. Keep several folders in one.", path=path)
    for key, alike in by_key.items():
        if not key.startswith("volume/"):
            _check_own(key, alike, lasting)


def _check_entry(mount: VolumeMount, path: FieldPath) -> None:
    for field, given in {"size": mount.size, "name": mount.name, "sparse": mount.sparse}.items():
        if given and mount.volume:
            cause = f'"{field}" is for a volume of the slot\'s own, and this names Volume {quoted(mount.volume)}'
            raise Invalid(f"{cause}. Remove one of the two.", path=(*path, field))
    if mount.size is not None:
        check_size(mount.size, (*path, "size"))


def _check_own(key: str, alike: dict[FieldPath, VolumeMount], lasting: bool) -> None:
    first = next(iter(alike))
    sizes = {path: amount(MEMORY, mount.size) for path, mount in alike.items() if mount.size}
    if not sizes and (lasting or not any(mount.sparse for mount in alike.values())):
        hint = "Add `size: 10Gi` for a volume of the slot's own, or `volume: NAME` for a Volume."
        raise Invalid(f"this does not say which volume it is. {hint}", path=first)
    for path, mount in alike.items():
        if not (mount.name or alike[first].name) and mount.path != alike[first].path:
            cause = f"{quoted(mount.path)} and {quoted(alike[first].path)} would both be the volume {quoted(key)}"
            raise Invalid(f'{cause}. Give each a "name".', path=(*path, "path"))
        if path in sizes and sizes[path] != next(iter(sizes.values())):
            raise Invalid(f"the volume {quoted(key)} has another size above. Give it once.", path=(*path, "size"))
    if all(mount.read_only for mount in alike.values()):
        cause = "nothing could ever write to this volume of the slot's own"
        raise Invalid(f'{cause}. Remove this, or name a Volume with "volume".', path=(*first, "readOnly"))


def check_one_writer(tasks: Iterable[tuple[FieldPath, TaskSpec, int]], what: str) -> None:
    """For the tasks of one workload, each with its path and how many of it may run at once."""
    written: set[str] = set()
    for task_path, task, count in tasks:
        named = {mount.key: path for path, mount in task.all_volumes.items() if mount.volume and not mount.read_only}
        for key, path in named.items():
            if count > 1 or key in written:
                cause = f"a Volume has one writer, and several {what} would write to {quoted(key.partition('/')[2])}"
                hint = 'Write `readOnly: true`, or give each its own volume with "size" in place of "volume".'
                raise Invalid(f"{cause}. {hint}", path=(*task_path, *path))
        written.update(named)
