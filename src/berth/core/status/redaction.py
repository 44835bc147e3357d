"""What a token of one namespace is shown of the objects that belong to none, and of the hosts.

A namespace's own objects and events lose only the hosts' paths: whatever writes them names others by `Key.seen_from`.
"""

from msgspec.structs import replace

from berth.model.api.status import HELD_BY_ANOTHER, Event, NodeStatus, Object, Reason
from berth.model.disks import without_paths
from berth.model.spec.cluster_objects import QueueSpec

WITHHELD = "An admin of all namespaces can read the details."

_NAME_NO_WORK = frozenset(
    {"Created", "Configured", "Deleted", "Connected", "Cordoned", "Uncordoned", "Draining", "DiskRelieved"}
    | {Reason.DISK_PRESSURE, Reason.NODE_LOST, Reason.NODE_LEFT}
)
"""The events whose messages anyone may read. Any other may name work, and so may any that is added."""


def redact(shown: Object, reader: str | None) -> Object:
    """`shown` is a fresh view, which is changed in place. `reader` is None for a token of all namespaces."""
    if reader is None:
        return shown
    shown.status.message = shown.status.message and without_paths(shown.status.message)
    if isinstance(shown.status, NodeStatus):
        _redact_node(shown.status, reader)
    elif isinstance(shown.spec, QueueSpec) and shown.spec.namespaces:
        shown.spec = replace(shown.spec, namespaces=tuple(each for each in shown.spec.namespaces if each == reader))
    return shown


def _redact_node(status: NodeStatus, reader: str) -> None:
    status.lost = []
    status.disks = [replace(disk, path="") for disk in status.disks]
    status.releases = {runtime: replace(each, risks={}, mend=None) for runtime, each in status.releases.items()}
    for core in status.cpus.cores if status.cpus else ():
        if core.holder and core.holder.split("/")[1] != reader:
            core.holder, core.attempt = HELD_BY_ANOTHER, None
    if status.reason is Reason.HOST_ERROR:
        status.message = f"It keeps failing at something. {WITHHELD}"
    elif status.reason is Reason.DISK_PRESSURE:
        status.message = "\n".join(disk.describe() for disk in status.disks if disk.pressure)


def redact_event(event: Event, reader: str | None) -> Event:
    if reader is None:
        return event
    message = without_paths(event.message)
    if event.namespace:
        return replace(event, message=message)
    return replace(event, message=message if event.reason in _NAME_NO_WORK else WITHHELD, attempt=None, by=None)


def redact_lines(lines: list[str], reader: str | None) -> list[str]:
    return lines if reader is None else list(map(without_paths, lines))
