"""Silences the deleted epoll entries in a checkpoint by gVisor's release of 2024.

That release leaves stale links between the entries of an epoll instance, so it saves some that were deleted, and a
restore reports events on them for ever. ZeroMQ crashes at that, and Node, uvicorn and Redis spin. Later releases
give a deleted entry the event mask 0, which a restore passes over. This does the same to the file.

The format is that of gVisor's `pkg/state/wire`: a table of types, and then each object with its number. It is too
long to decode at every suspend, so the few objects that matter are searched for.
"""

import itertools
import logging
import mmap
import re
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path
from typing import Any

_STATE_FILE = "checkpoint.img"
_ENTRY, _KEY = b"pkg/sentry/vfs.epollInterest", b"pkg/sentry/vfs.epollInterestKey"
_ENTRY_FIELDS, _KEY_FIELDS = 8, 2
_FIRST_TYPE = b"pkg/sentry/kernel.Kernel"

_LENGTH_BYTES = 4
"""Each string in the file comes after its length, and so does each single byte of anything else."""
_ONE_BYTE = (1).to_bytes(_LENGTH_BYTES)
_MORE = 0x80

logger = logging.getLogger(__name__)


class _Tag(IntEnum):
    BOOL, INT, UINT, NIL, REF, ARRAY, MAP, STRUCT, FIELDS, INTERFACE, TYPE = 0, 1, 2, 5, 6, 9, 10, 11, 13, 14, 17


class _TypeSpec(IntEnum):
    NAMED, POINTER, ARRAY, SLICE, NIL = 0, 1, 2, 3, 5


def silence_deleted_entries(checkpoint: Path) -> None:
    """A file that is not understood is left as it is. A task's own data is in it too, and may be made to mislead."""
    with (checkpoint / _STATE_FILE).open("r+b") as file, mmap.mmap(file.fileno(), 0) as state:
        try:
            masks = _masks_of_deleted_entries(state)
        except (ValueError, KeyError, RecursionError) as error:
            logger.warning("Snapshot %s may hold deleted epoll entries: %s", checkpoint.name, error)
            return
        for mask in masks:  # Zero, written in as many bytes as the mask had.
            padding = (mask.stop - mask.start) // (_LENGTH_BYTES + 1) - 1
            state[mask] = (_ONE_BYTE + bytes([_MORE])) * padding + _encode(0)


def _masks_of_deleted_entries(state: mmap.mmap) -> list[slice]:
    types = _type_numbers(state)
    if _ENTRY not in types:
        return []
    registered, masks = set(_registered_entries(state, types[_KEY])), dict(_entries(state, types[_ENTRY]))
    if not registered <= masks.keys():
        raise ValueError("An entry is missing.")
    return [mask for number, mask in masks.items() if mask and number not in registered]


def _type_numbers(state: mmap.mmap) -> dict[bytes, int]:
    first = _encode(_Tag.TYPE, len(_FIRST_TYPE)) + len(_FIRST_TYPE).to_bytes(_LENGTH_BYTES) + _FIRST_TYPE
    if (start := state.find(first)) < 0:
        raise ValueError("It is not in the format of the 2024 release.")
    reader, numbers = _Reader(state, start), dict[bytes, int]()
    for number in itertools.count(1):
        if reader.uint() != _Tag.TYPE:
            break
        numbers[reader.string()] = number
        for _field in range(reader.uint()):
            reader.string()
    return numbers


def _registered_entries(state: mmap.mmap, key_type: int) -> Iterator[int]:
    """Each epoll instance has a map from keys to its entries. Only a map's first key and value have tags."""
    count = b"(?:%b[\x80-\xff]){,9}%b[\0-\x7f]" % (_ONE_BYTE, _ONE_BYTE)
    first_key = _encode(_Tag.STRUCT, key_type, _Tag.FIELDS, _KEY_FIELDS, _Tag.REF)
    for reader in _readers_at(state, re.escape(_encode(_Tag.MAP)) + count + re.escape(first_key)):
        reader.uint()
        for index in range(reader.uint()):
            reader.value(_Tag.STRUCT if index else None)
            if index == 0 and reader.uint() != _Tag.REF:
                raise ValueError("An instance has something other than entries.")
            yield reader.pointer()


def _entries(state: mmap.mmap, entry_type: int) -> Iterator[tuple[int, slice | None]]:
    """The number of each, which is that of its waiter's listener, and where its mask lies, unless that is 0."""
    for reader in _readers_at(state, re.escape(_encode(_Tag.STRUCT, entry_type, _Tag.FIELDS, _ENTRY_FIELDS))):
        match reader.value():
            case [_epoll, _key, [_links, int(listener), _events], slice() | None as mask, *_]:
                yield listener, mask
            case _:
                raise ValueError("An entry has unknown fields.")


def _readers_at(state: mmap.mmap, pattern: bytes) -> Iterator["_Reader"]:
    """Each search goes on from where the last reader stopped, so that no byte is decoded twice."""
    search, position = re.compile(pattern).search, 0
    while match := search(state, position):
        yield (reader := _Reader(state, match.start()))
        position = max(match.end(), reader.position)


def _encode(*numbers: int) -> bytes:
    encoded = b""
    for number in numbers:
        while number >= _MORE:
            encoded += _ONE_BYTE + bytes([number % _MORE | _MORE])
            number //= _MORE
        encoded += _ONE_BYTE + bytes([number])
    return encoded


class _Reader:
    """Decodes as much of the format as an epoll entry uses."""

    def __init__(self, state: mmap.mmap, position: int) -> None:
        self._state, self.position = state, position

    def uint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            (byte,) = self._chunk()
            number |= byte % _MORE << shift
            if byte < _MORE:
                return number
        raise ValueError("The number is too long.")

    def string(self) -> bytes:
        self.uint()
        return self._chunk()

    def value(self, tag: int | None = None) -> Any:
        """A list for a struct or an array, an object's number for a pointer, and for a number the place where it is."""
        match self.uint() if tag is None else tag:
            case _Tag.BOOL | _Tag.INT | _Tag.UINT:
                start = self.position
                self.uint()
                return slice(start, self.position)
            case _Tag.NIL:
                return None
            case _Tag.REF:
                return self.pointer()
            case _Tag.ARRAY:
                length, element = self.uint(), self.uint()
                if element == _Tag.NIL:
                    raise ValueError("An array of nothing could be of any length.")
                return [self.value(element) for _ in range(length)]
            case _Tag.STRUCT:
                self.uint()
                return self.value()
            case _Tag.FIELDS:
                return [self.value() for _ in range(self.uint())]
            case _Tag.INTERFACE:
                self._type_spec()
                return self.value()
        raise ValueError("No epoll entry has such a value.")

    def pointer(self) -> int:
        """It may lead into an object, by way of indexes and of names, whose lengths are negative and so odd."""
        number, steps = self.uint(), self.uint()
        for _ in range(steps):
            if self.uint() % 2:
                self._chunk()
        if steps:
            self._type_spec()
        return number

    def _type_spec(self) -> None:
        kind = _TypeSpec(self.uint())
        if kind in (_TypeSpec.NAMED, _TypeSpec.ARRAY):
            self.uint()
        if kind not in (_TypeSpec.NAMED, _TypeSpec.NIL):
            self._type_spec()

    def _chunk(self) -> bytes:
        start = self.position + _LENGTH_BYTES
        self.position = start + int.from_bytes(self._state[self.position : start])
        return self._state[start : self.position]
