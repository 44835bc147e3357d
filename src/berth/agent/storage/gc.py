"""Deletes the logs and snapshots that the server no longer refers to. It blocks, so it runs on a thread."""

import logging

from berth.agent.machine.events import DiscardEnded
from berth.agent.runtimes.base import Site
from berth.agent.storage import logs
from berth.model.link.messages import LOG, OLDER, SNAPSHOT, Leftover
from berth.snapshots.local import SnapshotFolder

log = logging.getLogger(__name__)


def remove(site: Site, leftovers: list[Leftover]) -> DiscardEnded:
    outcome, snapshots = DiscardEnded([], []), SnapshotFolder(site.snapshots)
    for leftover in leftovers:
        try:
            _remove_one(site, snapshots, leftover)
            outcome.gone.append(leftover)
        except OSError as error:
            log.warning("Cannot delete the %s %s yet: %s", leftover.sort, leftover.id, error)
            outcome.failed.append(leftover)
    return outcome


def logged(site: Site) -> list[str]:
    """The attempts that have a log."""
    return [path.stem for path in site.logs.glob("*.log")]


def _remove_one(site: Site, snapshots: SnapshotFolder, leftover: Leftover) -> None:
    if leftover.sort == SNAPSHOT:
        snapshots.remove(leftover.id)
    elif leftover.sort == LOG:
        logs.remove(site.log(leftover.id))
    else:
        sort = OLDER[leftover.sort]
        for each in list(snapshots.ids()) if sort == SNAPSHOT else logged(site):
            if each < leftover.id:
                _remove_one(site, snapshots, Leftover(sort, each))
