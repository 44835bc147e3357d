"""When a new actor that has volumes may take a short cut: a golden snapshot, or a warm instance with disks of its own.

A program's memory may know of its files, so a golden snapshot needs each writable volume as it left it. A passive
sandbox has no program, and its guest keeps nothing open on a volume.
"""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from berth.agent.volumes.disk import Disk
from berth.model.attempts import Attachment, Launch


def needs_seals(launch: Launch) -> bool:
    has_program = not launch.task.passive or launch.task.others
    return bool(launch.cold_start and launch.saves_memory and has_program and _writable(launch))


def without_snapshot(launch: Launch) -> Launch:
    assert launch.actor
    return replace(launch, actor=replace(launch.actor, restore=None, golden=False))


def unless_empty(launch: Launch, lacking: Sequence[Attachment]) -> Launch:
    """The launch, without a golden snapshot that would meet an empty volume."""
    starts_empty = any(each.origin is None for each in _writable(launch) if each in lacking)
    return without_snapshot(launch) if starts_empty and needs_seals(launch) else launch


def suits(launch: Launch, disks: Mapping[str, Disk]) -> bool:
    """For a launch that `needs_seals`. It blocks."""
    assert launch.restore
    return all(disks[each.name].seals.holds(launch.restore.id) for each in _writable(launch))


def can_be_made_ahead(launch: Launch, lacking: Sequence[Attachment]) -> bool:
    """Whether all of its disks would be just like any other new actor's."""
    entries = (*launch.task.volumes, *(entry for each in launch.task.others for entry in each.volumes))
    if len(lacking) < len(launch.volumes) or any(entry.volume for entry in entries):
        return False
    return needs_seals(launch) or not any(each.origin for each in launch.volumes)


def _writable(launch: Launch) -> list[Attachment]:
    return [each for each in launch.volumes if not each.read_only]
