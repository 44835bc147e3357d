"""A many-to-many index of workloads and the objects that they have an interest in."""

from collections.abc import Iterable

from berth.model.names import Key


class Interests:
    def __init__(self) -> None:
        self._of: dict[Key, frozenset[Key]] = {}
        self._in: dict[Key, dict[Key, None]] = {}

    def set(self, workload: Key, objects: Iterable[Key]) -> list[Key]:
        """Replace a workload's interests, and return those that it has gained or lost."""
        before, after = self._of.pop(workload, frozenset()), frozenset(objects)
        if after:
            self._of[workload] = after
        changed = sorted(before ^ after)
        for key in changed:
            interested = self._in.setdefault(key, {})
            if key in after:
                interested[workload] = None
            else:
                del interested[workload]
            if not interested:
                del self._in[key]
        return changed

    def interested_in(self, key: Key) -> list[Key]:
        return list(self._in.get(key, ()))
