"""Keeps each namespace's logs within its Quota, and all logs together within a part of their disk.

A log outlives its attempt, and there is one for each sleeping actor. So only a total for each namespace is kept in
memory, and a link beside each ended log names its namespace. The oldest lines go first.
"""

import shutil
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from berth.agent.host import NodeHome
from berth.agent.storage import logs

DISK_PART = 0.1
TRIM_TO = 0.8
"""Of the limit, so that a pass over the folder is not needed again at once."""
UNKNOWN = ""
"""In place of the namespace of a log that release 0.1.0 left. Those count as one more."""


class _Log(NamedTuple):
    written_at: float
    size_bytes: int
    path: Path


class LogBudget:
    """`tend` and `remove` touch the disk, and must not run at the same time."""

    def __init__(self, home: NodeHome) -> None:
        self._home = home
        self._ended: Counter[str] | None = None
        self._just_ended: list[tuple[str, str]] = []
        self.used: dict[str, int] = {}
        """Bytes by namespace, as `tend` last left them."""

    def note_ended(self, attempt: str, namespace: str) -> None:
        self._just_ended.append((attempt, namespace))

    def remove(self, attempt: str) -> None:
        path = self._home.log(attempt)
        if self._ended and (namespace := _namespace_of(path)):
            self._ended[namespace] -= _measure(path).size_bytes
        _link_of(path).unlink(missing_ok=True)  # First, since only logs are ever looked for.
        logs.remove(path)

    def tend(self, running: Mapping[str, str], limits: Mapping[str, int]) -> None:
        """`running` has the namespace of each attempt that may write."""
        self.label_ended()
        if self._ended is None:
            self._find_ended(running)
        assert self._ended is not None
        live, used = defaultdict[str, list[_Log]](list), +self._ended
        for attempt, namespace in running.items():
            if (log := _measure(self._home.log(attempt))).size_bytes and not _namespace_of(log.path):
                live[namespace].append(log)
                used[namespace] += log.size_bytes
            elif log.size_bytes:  # It had ended, and its node has started it again.
                _link_of(log.path).unlink()
                self._ended = None
        allowed = _allowances(used, limits, int(shutil.disk_usage(self._home.logs).total * DISK_PART))
        over = [namespace for namespace in used if used[namespace] > allowed[namespace]]
        has_ended = self._ended is None or any(self._ended[each] > 0 for each in over)
        ended = self._find_ended(running) if has_ended else {}
        for namespace in over:
            its_ended, target_bytes = sorted(ended.get(namespace, ())), int(allowed[namespace] * TRIM_TO)
            live_bytes = _trim_running(live[namespace], target_bytes)
            assert self._ended is not None
            self._ended[namespace] = _trim_ended(its_ended, target_bytes - live_bytes)
            used[namespace] = self._ended[namespace] + live_bytes
        self.used = {namespace: size for namespace, size in used.items() if size > 0 and namespace != UNKNOWN}

    def label_ended(self) -> None:
        while self._just_ended:
            attempt, namespace = self._just_ended.pop()
            if (log := _measure(self._home.log(attempt))).size_bytes:
                try:
                    _link_of(log.path).symlink_to(namespace)
                except OSError:  # It had one already, or the disk is full.
                    self._ended = None
                if self._ended is not None:
                    self._ended[namespace] += log.size_bytes

    def _find_ended(self, running: Mapping[str, str]) -> dict[str, list[_Log]]:
        found = defaultdict(list)
        for path in self._home.logs.glob("*.log"):
            if path.stem not in running and (log := _measure(path)).size_bytes:
                found[_namespace_of(path)].append(log)
        self._ended = Counter({namespace: sum(log.size_bytes for log in its) for namespace, its in found.items()})
        return found


def _allowances(used: Mapping[str, int], limits: Mapping[str, int], budget_bytes: int) -> dict[str, int]:
    """Each may have an equal part of what the smaller ones leave."""
    wanted = {namespace: min(size, limits.get(namespace, size)) for namespace, size in used.items()}
    allowed = {}
    for place, namespace in enumerate(sorted(wanted, key=wanted.__getitem__)):
        allowed[namespace] = min(wanted[namespace], budget_bytes // (len(wanted) - place))
        budget_bytes -= allowed[namespace]
    return allowed


def _trim_running(live: list[_Log], target_bytes: int) -> int:
    """Each keeps its latest lines, and the longest lose most. Returns what is left."""
    left_bytes = 0
    for place, log in enumerate(sorted(live, key=lambda log: log.size_bytes)):
        if log.size_bytes > (part_bytes := max(target_bytes - left_bytes, 0) // (len(live) - place)):
            logs.trim(log.path, part_bytes)
        left_bytes += _measure(log.path).size_bytes
    return left_bytes


def _trim_ended(oldest_first: list[_Log], target_bytes: int) -> int:
    """Returns what is left."""
    left_bytes = sum(log.size_bytes for log in oldest_first)
    for log in oldest_first:
        if (excess_bytes := left_bytes - max(target_bytes, 0)) <= 0:
            break
        if excess_bytes >= log.size_bytes:
            logs.empty(log.path)
        else:
            logs.trim(log.path, log.size_bytes - excess_bytes)
        left_bytes -= log.size_bytes - _measure(log.path).size_bytes
    return left_bytes


def _measure(path: Path) -> _Log:
    with suppress(OSError):
        status = path.stat()
        return _Log(status.st_mtime, status.st_blocks * 512, path)
    return _Log(0, 0, path)


def _link_of(log: Path) -> Path:
    return log.with_suffix(".namespace")


def _namespace_of(log: Path) -> str:
    with suppress(OSError):
        return str(_link_of(log).readlink())
    return UNKNOWN
