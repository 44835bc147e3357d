"""Makes the methods of a blocking class from those of its asynchronous twin, with their types and docstrings."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from typing import Concatenate, Generic, ParamSpec, TypeVar

from berth.client.transport.io import run

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class Mirror(Generic[A]):
    def __init__(self, twin: A) -> None:
        self._twin = twin

    def __repr__(self) -> str:
        return repr(self._twin).replace("Async", "", 1)


def blocking(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Mirror[A], P], T]:
    return converted(method, run)


def blocking_as(
    method: Callable[Concatenate[A, P], Awaitable[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Mirror[A], P], U]:
    """For a method whose result has a twin too."""
    return converted(method, lambda work: wrap(run(work)))


def iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Mirror[A], P], Generator[T, None, None]]:
    return converted(method, _iterate)


def converted(
    method: Callable[Concatenate[A, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Mirror[A], P], U]:
    @wraps(method)
    def mirrored(self: Mirror[A], /, *arguments: P.args, **options: P.kwargs) -> U:
        return convert(method(self._twin, *arguments, **options))

    return mirrored


def _iterate(items: AsyncGenerator[T, None]) -> Generator[T, None, None]:
    try:
        while True:
            try:
                item = run(anext(items))
            except StopAsyncIteration:
                return
            yield item
    finally:
        run(items.aclose())
