"""A foreign document, read a field at a time, so that each field that no reader consumed gets a warning.

Stepping to a field with `cursor["spec"]["replicas"]` never fails for a missing one, and consumes nothing. The
accessors consume it, as do `skip` and `warn`. An accessor without a default refuses a missing field.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import reduce
from operator import getitem
from typing import Any, NoReturn, TypeVar

from berth.formats.decoding import TRUTHS, WHOLE_NUMBER
from berth.formats.files import Document, documents_in
from berth.formats.syntax import InputSize, Malformed, parse_text
from berth.model.errors import FieldPath, Invalid
from berth.model.names import suggestion
from berth.validation.wording import described, dotted, excerpt, quoted, sort_of

T = TypeVar("T")

NO_EFFECT = "this field has no effect in Berth."

_REQUIRED: Any = object()
_NUMBER = re.compile(r"\s*([+-]?(?:[0-9]{1,20}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:[eE][+-]?[0-9]{1,2})?)\s*")


@dataclass
class _ReadState:
    """What has been read of one document."""

    source: Document
    subject: str
    consumed: set[FieldPath] = field(default_factory=set)
    entered: set[FieldPath] = field(default_factory=set)
    warnings: dict[FieldPath, str] = field(default_factory=dict)
    embedded: list["Cursor"] = field(default_factory=list)
    host: "Cursor | None" = None
    """The field whose text this document is."""
    incomplete: bool = False


class Cursor:
    """A position in a foreign document. Reading `value` does not consume it: text, a map, a list or None."""

    def __init__(self, state: _ReadState, path: FieldPath, value: Any) -> None:
        self._state = state
        self.path = path
        self.value = value

    @classmethod
    def of(cls, source: Document) -> "Cursor":
        return cls(_ReadState(source, _subject(source.value)), (), source.value)

    def __getitem__(self, key: str) -> "Cursor":
        return Cursor(self._state, (*self.path, key), self._map().get(key))

    def first(self, *keys: str) -> "Cursor":
        """The first of these fields that is there, or else the first of all."""
        return next((self[key] for key in keys if self[key]), self[keys[0]])

    def __bool__(self) -> bool:
        """Whether the field is there and is not null."""
        return self.value is not None

    def __iter__(self) -> Iterator["Cursor"]:
        return iter(self.items())

    @property
    def file(self) -> str:
        return self._state.source.file

    @property
    def place(self) -> str:
        """`file:line`."""
        return self._state.source.place(self.path)

    def at(self, path: FieldPath) -> "Cursor":
        """A place further in, which is known to be there."""
        return Cursor(self._state, (*self.path, *path), reduce(getitem, path, self.value))

    def set_subject(self, subject: str) -> None:
        """Set how messages name this document, where it has no `kind` and `metadata.name`."""
        self._state.subject = subject

    def items(self) -> list["Cursor"]:
        """The items of a list, not yet consumed. A missing list is empty."""
        if self and not isinstance(self.value, list):
            self.refuse(f"expected a list, but found {sort_of(self.value)}. Write [a, b].")
        self._enter()
        return [Cursor(self._state, (*self.path, index), item) for index, item in enumerate(self.value or ())]

    def entries(self) -> dict[str, "Cursor"]:
        """The entries of a map, not yet consumed. A missing map is empty."""
        self._enter()
        return {key: self[key] for key in self._map()}

    def consume(self) -> Any:
        """The plain value, with all that is in it."""
        self._state.consumed.add(self.path)
        self._enter()
        return self.value

    def skip(self, *keys: str) -> None:
        """Consume these fields, or with no keys this one, without a warning."""
        for cursor in [self[key] for key in keys] or [self]:
            cursor.consume()

    def text(self, default: T = _REQUIRED) -> str | T:
        if self.consume() is None:
            return self._default(default)
        if not isinstance(self.value, str):
            self.refuse(f"expected text, but found {described(self.value)}. Put text in quotes.")
        return self.value

    def integer(self, default: T = _REQUIRED) -> int | T:
        if self.consume() is None:
            return self._default(default)
        return int(self._matching(WHOLE_NUMBER, "a whole number", "Write digits only."))

    def number(self, default: T = _REQUIRED) -> Decimal | T:
        if self.consume() is None:
            return self._default(default)
        return Decimal(self._matching(_NUMBER, "a number", "Write one such as 2 or 0.5."))

    def boolean(self, default: bool = False) -> bool:
        if self.consume() is None:
            return default
        if (truth := TRUTHS.get(self.value.strip().lower()) if isinstance(self.value, str) else None) is None:
            self.refuse(f"found {described(self.value)}. Write true or false.")
        return truth

    def choice(self, choices: dict[str, T], default: T = _REQUIRED) -> T:
        """What `choices` has for this text, whatever its letter case."""
        if self.consume() is None:
            return self._default(default)
        text = self.text()
        folded = {spelling.lower(): choice for spelling, choice in choices.items()}
        if text.lower() not in folded:
            self.refuse(f"{quoted(text)} is not a choice. {suggestion(text, list(choices))}")
        return folded[text.lower()]

    def texts(self) -> list[str]:
        return [item.text("") for item in self.items()]

    def text_map(self) -> dict[str, str]:
        return {key: item.text("") for key, item in self.entries().items()}

    def embedded(self, text: str | None = None) -> list["Cursor"]:
        """The YAML or JSON documents in this field's text, or in `text` that was made from it. They are tracked too."""
        text = self.text() if text is None else text
        self.consume()
        # A block scalar's text starts on the line after its key. In any other, the lines are near enough.
        above = self._state.source.line_of(self.path) - ("\n" not in text)
        try:
            sources = documents_in(self.file, parse_text(text, InputSize(), lines_above=above))
        except Malformed as error:
            raise Invalid(self._message(str(error), f"{self.file}:{error.line}")) from None
        cursors = [Cursor(_ReadState(each, self._state.subject, host=self), (), each.value) for each in sources]
        self._state.embedded += cursors
        return cursors

    def refuse(self, message: str) -> NoReturn:
        """`message` gives the cause, starting in lower case, and then what to do."""
        raise Invalid(self._message(message))

    def forbid(self, message: str) -> None:
        """Refuse the field unless it is missing or empty."""
        if self.value:
            self.refuse(message)

    def warn(self, message: str = NO_EFFECT) -> None:
        """Consume the field, with a warning in these words. A missing field gives none, and no field gives two."""
        if self.consume() is not None:
            self._state.warnings.setdefault(self.path, message)

    def note(self, message: str) -> None:
        """Warn, even of a missing field, and leave what is in it still to be read."""
        self._state.warnings.setdefault(self.path, message)

    def mark_incomplete(self, message: str) -> None:
        """Warn, even of a missing field, and excuse what is made of this document from Berth's checks."""
        self.consume()
        self._state.warnings[self.path] = message
        cursor: Cursor | None = self
        while cursor is not None:
            cursor._state.incomplete, cursor = True, cursor._state.host

    @property
    def incomplete(self) -> bool:
        return self._state.incomplete

    def warnings(self, *, of_unconsumed: bool = True) -> list[str]:
        """Of a whole document, once it has been read: the reader's own, and one for each field that it left."""
        left = self._unconsumed(self.path, self.value) if of_unconsumed else ()
        found = dict.fromkeys(left, NO_EFFECT) | self._state.warnings
        paths = sorted(found, key=self._state.source.line_of)
        own = [Cursor(self._state, path, None)._message(found[path], level="warning") for path in paths]
        return list(dict.fromkeys(own + [line for cursor in self._state.embedded for line in cursor.warnings()]))

    def _unconsumed(self, path: FieldPath, value: Any) -> Iterator[FieldPath]:
        if value is None or path in self._state.consumed:
            return
        if (path and path not in self._state.entered) or not isinstance(value, dict | list):
            yield path
            return
        children: Iterable[tuple[str | int, Any]] = value.items() if isinstance(value, dict) else enumerate(value)
        for step, child in children:
            yield from self._unconsumed((*path, step), child)

    def _enter(self) -> None:
        self._state.entered.update(self.path[:length] for length in range(len(self.path) + 1))

    def _map(self) -> dict[str, Any]:
        if self and not isinstance(self.value, dict):
            self.refuse(f"expected a map, but found {sort_of(self.value)}. Write `key: value` pairs.")
        return self.value or {}

    def _default(self, default: T) -> T:
        if default is _REQUIRED:
            self.refuse("this field is missing. Add it.")
        return default

    def _matching(self, pattern: re.Pattern[str], what: str, hint: str) -> str:
        if not (match := pattern.fullmatch(self.value) if isinstance(self.value, str) else None):
            self.refuse(f"expected {what}, but found {described(self.value)}. {hint}")
        return match[1]

    def _message(self, message: str, place: str | None = None, level: str = "") -> str:
        parts = (place or self.place, level, self._state.subject, dotted(self._whole_path()), message)
        return ": ".join(filter(None, parts))

    def _whole_path(self) -> FieldPath:
        host = self._state.host
        return self.path if host is None else (*host._whole_path(), *self.path)


def _subject(document: object) -> str:
    match document:
        case {"kind": str(kind), "metadata": {"name": str(name)} | {"generateName": str(name)}}:
            return f"{excerpt(kind)} {quoted(name)}"
        case {"kind": str(kind)}:
            return excerpt(kind)
    return ""
