"""A bound that namespaces share. One may take up to three quarters of what the others leave, so some is always left."""

from collections.abc import Iterator
from contextlib import contextmanager


def namespace_of(host: str) -> str:
    return host.partition(".")[2]


class Shares:
    __slots__ = ("_held", "total")

    def __init__(self) -> None:
        self._held: dict[str, int] = {}
        self.total = 0

    def held_by(self, namespace: str) -> int:
        return self._held.get(namespace, 0)

    def has_room(self, namespace: str, limit: int) -> bool:
        return self._held.get(namespace, 0) < 3 * (limit - self.total)

    def add(self, namespace: str, count: int) -> None:
        """A negative count gives back."""
        self.total += count
        if held := self._held.get(namespace, 0) + count:
            self._held[namespace] = held
        else:
            self._held.pop(namespace, None)

    @contextmanager
    def holding(self, namespace: str) -> Iterator[None]:
        self.add(namespace, 1)
        try:
            yield
        finally:
            self.add(namespace, -1)
