"""Makes the methods of a blocking class from those of the asynchronous class that it wraps, with their types."""

from collections.abc import AsyncGenerator, Awaitable, Callable, Generator
from functools import wraps
from operator import attrgetter
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

from berth.client.transport.io import run

A = TypeVar("A", covariant=True)
P = ParamSpec("P")
T = TypeVar("T")
U = TypeVar("U")


class Blocking(Generic[A]):
    def __init__(self, wrapped: A) -> None:
        self._wrapped = wrapped

    def __repr__(self) -> str:
        return repr(self._wrapped).replace("Async", "", 1)


def blocking(method: Callable[Concatenate[A, P], Awaitable[T]]) -> Callable[Concatenate[Blocking[A], P], T]:
    return converted(method, run)


def blocking_as(
    method: Callable[Concatenate[A, P], Awaitable[T]], wrap: Callable[[T], U]
) -> Callable[Concatenate[Blocking[A], P], U]:
    """For a method whose result needs a blocking wrapper too."""
    return converted(method, lambda work: wrap(run(work)))


def iterating(
    method: Callable[Concatenate[A, P], AsyncGenerator[T, None]],
) -> Callable[Concatenate[Blocking[A], P], Generator[T, None, None]]:
    return converted(method, _iterate)


def converted(
    method: Callable[Concatenate[A, P], T], convert: Callable[[T], U]
) -> Callable[Concatenate[Blocking[A], P], U]:
    @wraps(method)
    def wrapper(self: Blocking[A], /, *arguments: P.args, **options: P.kwargs) -> U:
        return convert(method(self._wrapped, *arguments, **options))

    return wrapper


def forwarded(attribute: str) -> Any:
    return property(attrgetter(f"_wrapped.{attribute}"))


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
