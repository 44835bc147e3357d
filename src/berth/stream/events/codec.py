"""Events as bytes: MessagePack between stages, and JSON lines beyond the sink. Neither can carry code.

A batch is converted in one call. Only if that fails is it taken apart, so that a bad event costs no other its place.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec
from msgspec import Raw

from berth.stream.events.stats import Stats

BATCH_EVENTS = 4000
MAX_BATCH_BYTES = 4 * 2**20

Group = tuple[Any, int, list[Any]]
"""A key, a pane of event time, and the events that share them. Where there is no key or pane: None and 0."""

_UNREADABLE = (msgspec.DecodeError, UnicodeError, RecursionError)
_pack = msgspec.msgpack.Encoder().encode
_json = msgspec.json.Encoder()


class Batch(NamedTuple):
    """Encoded events, and their number."""

    events: int
    data: bytes


def pack(groups: list[Group], stats: Stats) -> Iterator[Batch]:
    try:
        data = _pack(groups)
    except Exception:
        groups = [(key, pane, list(map(Raw, _each(_pack, events, stats)))) for key, pane, events in groups]
        data = _pack(groups)
    count = count_events(groups)
    if len(data) <= MAX_BATCH_BYTES:
        yield Batch(count, data)
    elif count <= 1:
        stats.count("dropped", count)
    else:
        for half in _halves(groups):
            yield from pack(half, stats)


def count_events(groups: list[Group]) -> int:
    return sum([len(events) for _, _, events in groups])


class Unpacker:
    def __init__(self, schema: Any, stats: Stats) -> None:
        self._groups = msgspec.msgpack.Decoder(list[tuple[Any, int, list[schema]]])
        self._event = msgspec.msgpack.Decoder(schema)
        self._stats = stats

    def __call__(self, batch: Batch) -> list[Group]:
        try:
            return self._groups.decode(batch.data)
        except Exception:
            return self._decode_each(batch)

    def _decode_each(self, batch: Batch) -> list[Group]:
        try:
            groups = msgspec.msgpack.decode(batch.data, type=list[tuple[Any, int, list[Raw]]])
        except _UNREADABLE:
            self._stats.count("malformed", batch.events)
            return []
        return [(key, pane, _readable(self._event.decode, events, self._stats)) for key, pane, events in groups]


def to_lines(events: list[Any], stats: Stats) -> Batch:
    try:
        return Batch(len(events), _json.encode_lines(events))
    except Exception:
        lines = _each(_json.encode, events, stats)
        return Batch(len(lines), b"".join(line + b"\n" for line in lines))


def from_lines(data: bytes, stats: Stats) -> list[Any]:
    return _readable(msgspec.json.decode, filter(bytes.strip, data.splitlines()), stats)


def from_json(data: bytes, stats: Stats) -> list[Any]:
    """An array of events, one event, or an event on each line."""
    try:
        whole = msgspec.json.decode(data)
    except _UNREADABLE:
        return from_lines(data, stats)
    return whole if isinstance(whole, list) else [whole]


def _halves(groups: list[Group]) -> tuple[list[Group], list[Group]]:
    if len(groups) > 1:
        return groups[: len(groups) // 2], groups[len(groups) // 2 :]
    ((key, pane, events),) = groups
    return [(key, pane, events[: len(events) // 2])], [(key, pane, events[len(events) // 2 :])]


def _each(encode: Callable[[Any], bytes], events: list[Any], stats: Stats) -> list[bytes]:
    encoded = []
    for event in events:
        try:
            encoded.append(encode(event))
        except Exception as error:
            stats.record_error(error)
    return encoded


def _readable(decode: Callable[[Any], Any], encoded: Iterable[bytes | Raw], stats: Stats) -> list[Any]:
    events = []
    for each in encoded:
        try:
            events.append(decode(each))
        except _UNREADABLE:
            stats.count("malformed")
        except Exception as error:  # A schema's `__post_init__` is the user's code.
            stats.record_error(error)
    return events
