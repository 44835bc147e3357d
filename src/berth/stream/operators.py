"""The steps that keep no state. Each wraps an iterator of events, and skips an event on which the user's code fails."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import msgspec

from berth.stream.events.stats import Malformed, Stats

T = TypeVar("T")
U = TypeVar("U")

Operator = Callable[[Iterable[Any], Stats], Iterator[Any]]


def mapped(function: Callable[[T], U], events: Iterable[T], stats: Stats) -> Iterator[U]:
    for event in events:
        try:
            yield function(event)
        except Exception as error:
            stats.record_error(error)


def filtered(wanted: Callable[[T], object], events: Iterable[T], stats: Stats) -> Iterator[T]:
    for event in events:
        try:
            if wanted(event):
                yield event
        except Exception as error:
            stats.record_error(error)


def flattened(function: Callable[[T], Iterable[U]], events: Iterable[T], stats: Stats) -> Iterator[U]:
    for event in events:
        try:
            yield from stats.tracked(function(event))
        except Exception as error:
            stats.record_error(error)


def observed(function: Callable[[T], object], events: Iterable[T], stats: Stats) -> Iterator[T]:
    for event in events:
        try:
            function(event)
            yield event
        except Exception as error:
            stats.record_error(error)


def measured(metric: str, value: Callable[[T], float], events: Iterable[T], stats: Stats) -> Iterator[T]:
    return observed(lambda event: stats.set_metric(metric, value(event)), events, stats)


def parser(schema: type[T]) -> Callable[[object], T]:
    decoder = msgspec.json.Decoder(schema)

    def parse(event: object) -> T:
        try:
            return decoder.decode(event) if isinstance(event, str | bytes) else msgspec.convert(event, schema)
        except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
            raise Malformed from error

    return parse
