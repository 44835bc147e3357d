"""The node's part in giving a volume one writer, and in copying it.

The server starts a writer, or orders a last copy, only once the writer before has ended. But a node that did not hear
that acknowledged may have restarted it. So a start waits for whatever has its disks, a copy for a writer that is
stopping, and a disk's deletion for all its users.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from berth.agent.machine import effects
from berth.agent.machine.context import Context
from berth.agent.machine.link import Link
from berth.agent.machine.table import TaskTable
from berth.model.attempts import Phase
from berth.model.link.messages import DISK, SNAPSHOT, Artifact, Orders, VolumesCopied
from berth.model.link.volumes import CopyOrder, CopyReport


class Volumes:
    def __init__(self, context: Context, link: Link, table: TaskTable) -> None:
        self._context, self._link, self._table = context, link, table
        self._orders: dict[str, CopyOrder] = {}
        """By the copy's id, those that wait."""
        self._discards: dict[Artifact, None] = {}
        self._in_use = False
        self._copied = False

    @property
    def awaits_copies(self) -> bool:
        """A leaving node does, until the server says that it has them."""
        return (self._in_use or self._table.has_had_volumes) and not self._copied

    def stop_awaiting(self) -> None:
        self._in_use = self._table.has_had_volumes = False

    def welcomed(self, everything: Orders) -> None:
        self._orders = {}
        self._context.emit(effects.RetainCopies(frozenset(order.snapshot for order in everything.copy_volumes)))

    def take(self, orders: Orders) -> list[Artifact]:
        """Returns the discards that are not of disks."""
        self._copied, self._in_use = orders.volumes_copied, self._in_use or bool(orders.copy_volumes)
        for order in orders.copy_volumes:
            self._orders[order.snapshot] = order
        for artifact in orders.discard:
            if artifact.is_disk:
                self._discards[artifact] = None
            elif artifact.sort == SNAPSHOT:
                self._orders.pop(artifact.id, None)
        return [artifact for artifact in orders.discard if artifact not in self._discards]

    def drive(self) -> None:
        """It follows the tasks' own drive, by which one that the server has no record of is stopping."""
        if self._discards and (unused := [each for each in self._discards if not any(self._users(each))]):
            for artifact in unused:
                del self._discards[artifact]
            self._context.emit(effects.Discard(unused))
        for order in list(self._orders.values()):
            if not any(task.phase is Phase.STOPPING for task in self._table.locking(order.disk)):
                self._context.emit(effects.CopyVolume(self._orders.pop(order.snapshot)))

    def _users(self, artifact: Artifact) -> Iterator[bool]:
        for task in self._table.tasks.values():
            if task.phase is not Phase.ENDED and task.entry.launch is None:
                yield True
            elif task.phase is not Phase.ENDED:
                disks = (each.disk for each in task.launch.volumes)
                yield artifact.id in disks if artifact.sort == DISK else any(disk < artifact.id for disk in disks)

    def copied(self, report: CopyReport) -> None:
        """One that cannot be sent is asked for again by the next welcome."""
        ahead_s = self._context.server_ahead_s
        taken_at = 0 if ahead_s is None else report.taken_at + ahead_s
        self._link.send(VolumesCopied([replace(report, taken_at=taken_at)]))
