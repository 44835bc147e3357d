"""Stopwatch, pace and the order of turns."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_SETTLE_S = 1.0


def milliseconds(work: Callable[P, object], *arguments: P.args, **options: P.kwargs) -> float:
    began = time.perf_counter()
    work(*arguments, **options)
    return (time.perf_counter() - began) * 1000


def paced(items: Iterable[T], period_s: float) -> Iterator[T]:
    """One item each period, counted from start to start."""
    for item in items:
        due = time.monotonic() + period_s
        yield item
        time.sleep(max(0, due - time.monotonic()))


def turns(sides: Sequence[T], rounds: int) -> Iterator[T]:
    """A B, B A, A B and so on, so that neither drift nor going first favours a side."""
    for number in range(rounds):
        yield from reversed(sides) if number % 2 else sides


def settle(for_s: float = _SETTLE_S) -> None:
    """Let what the last turn left to the background finish, so that it is not charged to the next."""
    time.sleep(for_s)
