"""Reads parts of the file in which gVisor saves its kernel's state.

The format is that of gVisor's `pkg/state/wire`: a table of types, and then each object with its number. It is too
long to decode whole, so the few objects that matter are searched for. A task's own data is in it too, and may be made
to mislead.
"""

import itertools
import mmap
import re
from collections.abc import Iterator
from enum import IntEnum
from typing import Any, NamedTuple

NAME = "checkpoint.img"
NOT_UNDERSTOOD = (ValueError, KeyError, RecursionError)
MORE = 0x80
"""Set in each byte of a number but its last."""

_FIRST_TYPE = b"pkg/sentry/kernel.Kernel"
_LENGTH_BYTES = 4


class Tag(IntEnum):
    BOOL, INT, UINT, FLOAT32, FLOAT64, NIL, REF, STRING, SLICE, ARRAY, MAP, STRUCT = range(12)
    NO_FIELDS, FIELDS, INTERFACE, TYPE = 12, 13, 14, 17


class _TypeSpec(IntEnum):
    NAMED, POINTER, ARRAY, SLICE, MAP, NIL = range(6)


class Type(NamedTuple):
    number: int
    fields: list[bytes]


class StateFile:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        for self.is_framed in (True, False):
            if (start := data.find(self.encode(Tag.TYPE, len(_FIRST_TYPE)) + self.frame(_FIRST_TYPE))) >= 0:
                break
        else:
            raise ValueError("It is in no format that Berth knows.")
        reader, self.types = Reader(self, start), dict[bytes, Type]()
        for number in itertools.count(1):
            if reader.uint() != Tag.TYPE:
                break
            name = reader.string()
            self.types[name] = Type(number, [reader.string() for _ in range(reader.uint())])

    def frame(self, chunk: bytes) -> bytes:
        """The 2024 release puts a length before each string, and before each single byte of anything else."""
        return len(chunk).to_bytes(_LENGTH_BYTES) + chunk if self.is_framed else chunk

    def encode(self, *numbers: int) -> bytes:
        encoded = b""
        for number in numbers:
            while number >= MORE:
                encoded += self.frame(bytes([number % MORE | MORE]))
                number //= MORE
            encoded += self.frame(bytes([number]))
        return encoded

    def readers_at(self, pattern: bytes) -> Iterator["Reader"]:
        """Each search goes on from where the last reader stopped, so that no byte is decoded twice."""
        search, position = re.compile(pattern).search, 0
        while match := search(self.data, position):
            yield (reader := Reader(self, match.start()))
            position = max(match.end(), reader.position)


class Reader:
    def __init__(self, state: StateFile, position: int) -> None:
        self._state, self.position = state, position

    def uint(self) -> int:
        number = 0
        for shift in range(0, 64, 7):
            (byte,) = self._chunk(1)
            number |= byte % MORE << shift
            if byte < MORE:
                return number
        raise ValueError("The number is too long.")

    def string(self) -> bytes:
        return self._chunk(self.uint())

    def value(self, tag: int | None = None) -> Any:
        """A list for a struct or an array, an object's number for a pointer, and for a number the place where it is."""
        match self.uint() if tag is None else tag:
            case Tag.BOOL | Tag.INT | Tag.UINT | Tag.FLOAT32 | Tag.FLOAT64:
                start = self.position
                self.uint()
                return slice(start, self.position)
            case Tag.NIL | Tag.NO_FIELDS:
                return None
            case Tag.REF:
                return self.pointer()
            case Tag.STRING:
                return self.string()
            case Tag.SLICE:
                _length, _capacity = self.uint(), self.uint()
                return self.pointer()
            case Tag.ARRAY:
                return self._rows(columns=1)
            case Tag.MAP:
                return self._rows(columns=2)
            case Tag.STRUCT:
                self.uint()
                return self.value()
            case Tag.FIELDS:
                return [self.value() for _ in range(self.uint())]
            case Tag.INTERFACE:
                self._type_spec()
                return self.value()
        raise ValueError("It has a value of an unknown sort.")

    def pointer(self) -> int:
        """It may lead into an object, by way of indexes and of names, whose lengths are negative and so odd."""
        number, steps = self.uint(), self.uint()
        for _ in range(steps):
            if (step := self.uint()) % 2:
                self._chunk(step // 2 + 1)
        if steps:
            self._type_spec()
        return number

    def _rows(self, columns: int) -> list[Any]:
        """Only the first row has tags."""
        values, tags = [], list[int]()
        for index in range(self.uint() * columns):
            if index < columns:
                tags.append(self.uint())
            elif {Tag.NIL, Tag.NO_FIELDS}.issuperset(tags):
                raise ValueError("An array of nothing could be of any length.")
            values.append(self.value(tags[index % columns]))
        return values

    def _type_spec(self) -> None:
        kind = _TypeSpec(self.uint())
        if kind in (_TypeSpec.NAMED, _TypeSpec.ARRAY):
            self.uint()
        if kind is _TypeSpec.MAP:
            self._type_spec()
        if kind not in (_TypeSpec.NAMED, _TypeSpec.NIL):
            self._type_spec()

    def _chunk(self, size_bytes: int) -> bytes:
        start = self.position + (_LENGTH_BYTES if self._state.is_framed and size_bytes else 0)
        self.position = start + size_bytes
        return self._state.data[start : self.position]
