"""Decodes plain data into the model's types, as generously as can be done without guessing.

The type decides what a scalar means, so `8080` is text in `env` and `"3"` is a number in `count`. Whatever a
type cannot say is in a rule. A refusal carries the path of the field at fault.
"""

import re
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct, inspect

from berth.formats.limits import MAX_DOCUMENT_CHARS, MAX_VALUES
from berth.model.errors import FieldPath, Invalid
from berth.model.names import suggestion
from berth.validation.rules import TITLE_RULES, Raw, Rules
from berth.validation.wording import NOT_TEXT, described, dotted, excerpt, quoted, within

S = TypeVar("S", bound=Struct)

WHOLE_NUMBER = re.compile(r"\s*([+-]?[0-9]{1,20})(?:\.0*)?\s*")
TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


class Decoder:
    """Reads the documents of one request, and keeps their total within bounds."""

    def __init__(self) -> None:
        self._values = 0
        self._chars = 0
        self._root: type[Struct] = Struct
        self._rules: Rules = {}

    def decode(self, document: object, cls: type[S], rules: Rules) -> S:
        self._root, self._rules, self._chars = cls, rules, 0
        decoded: S = self._value(document, _shape(cls), ())
        return decoded

    def _value(self, value: object, shape: inspect.Type, path: FieldPath) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            raise Invalid(f"the input has more than {MAX_VALUES:,} values. Apply it in parts.", path=path)
        match shape:
            case inspect.StrType():
                return self._text(value, path)
            case inspect.StructType():
                return self._struct(value, shape, path)
            case inspect.Metadata(type=inner, extra_json_schema=schema):
                rule = TITLE_RULES[(schema or {})["title"]]
                return _apply_rule(rule, self._value(value, inner, path), path)
            case inspect.UnionType(types=(inner, inspect.NoneType())):
                return self._value(value, inner, path)
            case inspect.UnionType(types=(inspect.StrType() as text, inspect.StructType() as struct)):
                return self._value(value, struct if isinstance(value, dict) else text, path)
            case inspect.DictType(value_type=inner):
                return self._map(value, inner, path)
            case inspect.VarTupleType(item_type=inner):
                items = enumerate(_items(value, path))
                return tuple(self._value(item, inner, (*path, index)) for index, item in items)
            case inspect.IntType():
                return _whole_number(value, shape, path)
            case inspect.BoolType():
                return _truth(value, path)
            case inspect.EnumType(cls=enum):
                return _choice(self._text(value, path), {each.value: each for each in enum}, path)
            case inspect.LiteralType(values=values):
                return _choice(self._text(value, path), {str(each): each for each in values}, path)
        raise TypeError(f"{dotted(path)} has a type that manifests cannot hold: {shape}")

    def _text(self, value: object, path: FieldPath) -> str:
        if not isinstance(value, str | int | float):
            raise Invalid(f"expected text, but found {described(value)}. Put text in quotes.", path=path)
        text = str(value).lower() if isinstance(value, bool) else str(value)
        self._chars += len(text)
        if self._chars > MAX_DOCUMENT_CHARS:
            hint = "Put large files in an image."
            raise Invalid(f"the object holds more than {MAX_DOCUMENT_CHARS >> 20} MiB. {hint}", path=path)
        if found := NOT_TEXT.search(text):
            raise Invalid(f"{quoted(found[0])} cannot be part of a text. Remove it.", path=path)
        return text

    def _map(self, value: object, shape: inspect.Type, path: FieldPath) -> dict[str, Any]:
        decoded = {}
        for raw_key, item in _entries(value, path).items():
            key = self._text(raw_key, path)
            blank = item is None and isinstance(shape, inspect.StrType | inspect.UnionType)
            decoded[key] = self._value("" if blank else item, shape, (*path, key))
        return dict(sorted(decoded.items()))  # The order of keys is no change to an object.

    def _struct(self, value: object, shape: inspect.StructType, path: FieldPath) -> Any:
        if rule := self._rules.get(Raw(shape.cls)):
            value = _apply_rule(rule, value, path)
        entries = _entries(value, path)
        known = [field.encode_name for field in shape.fields]
        for key in entries:
            if key not in known and key != shape.tag_field:
                hint = _hint(str(key), known, path, self._root)
                raise Invalid(f"there is no such field. {hint}", path=(*path, excerpt(str(key))))
        decoded = {}
        for field in shape.fields:
            here, item = (*path, field.encode_name), entries.get(field.encode_name)
            if item is not None:
                decoded[field.name] = self._value(item, field.type, here)
            elif field.required:
                raise Invalid(f"this field is missing. Add it{_contents(field.type)}.", path=here)
        struct = shape.cls(**decoded)
        return _apply_rule(rule, struct, path) if (rule := self._rules.get(shape.cls)) else struct


@cache
def _shape(cls: type[Struct]) -> inspect.Type:
    return inspect.type_info(cls)


def _apply_rule(rule: Callable[[Any], Any], value: object, path: FieldPath) -> Any:
    with within(path):
        return rule(value)


def _entries(value: object, path: FieldPath) -> dict[object, object]:
    if not isinstance(value, dict):
        raise Invalid(f"expected a map, but found {described(value)}. Write `key: value` pairs.", path=path)
    return value


def _items(value: object, path: FieldPath) -> list[object] | tuple[object, ...]:
    if isinstance(value, list | tuple):
        return value
    hint = "Write [a, b]."
    if isinstance(value, str) and (words := excerpt(value).split()):
        plain = re.fullmatch(r"[\w ./=:@%+-]{1,80}", value)
        hint = f"Write [{', '.join(words)}]." if plain else 'To use a shell, write [sh, -c, "..."].'
    raise Invalid(f"expected a list, but found {described(value)}. {hint}", path=path)


def _whole_number(value: object, shape: inspect.IntType, path: FieldPath) -> int:
    match = WHOLE_NUMBER.fullmatch(str(value)) if isinstance(value, str | int | float) else None
    if not match:
        raise Invalid(f"expected a whole number, but found {described(value)}. Write digits only.", path=path)
    number = int(match[1])
    if shape.ge is not None and number < shape.ge:
        raise Invalid(f"{number} is too small. Write {shape.ge} or more.", path=path)
    if shape.le is not None and number > shape.le:
        raise Invalid(f"{number} is too large. Write {shape.le} or less.", path=path)
    return number


def _truth(value: object, path: FieldPath) -> bool:
    truth = TRUTHS.get(str(value).lower()) if isinstance(value, str | bool) else None
    if truth is None:
        raise Invalid(f"found {described(value)}. Write true or false.", path=path)
    return truth


def _choice(text: str, choices: dict[str, Any], path: FieldPath) -> Any:
    for spelling, choice in choices.items():
        if spelling.lower() == text.lower():
            return choice
    raise Invalid(f"{quoted(text)} is not a choice. {suggestion(text, list(choices))}", path=path)


def _contents(shape: inspect.Type) -> str:
    fields = shape.fields if isinstance(shape, inspect.StructType) else ()
    required = [f'"{field.encode_name}"' for field in fields if field.required]
    return f", with {' and '.join(required)} in it" if required else ""


_CALLED_HERE = {"mountPath": "path", "hostPath": "host", "claimName": "volume"}
"""Kubernetes' names for fields, which likeness would not lead to."""


def _hint(key: str, known: list[str], path: FieldPath, root: type[Struct]) -> str:
    """The place where a field of this name belongs, or else the nearest name at this level."""
    if _CALLED_HERE.get(key) in known:
        return f'Did you mean "{_CALLED_HERE[key]}"?'
    homes = [home for home in _field_paths(_shape(root), ()) if home[-1] == key]
    if not homes:
        return suggestion(key, known)
    nearest = max(homes, key=lambda home: sum(a == b for a, b in zip(home, path, strict=False)))
    return f'Did you mean "{dotted(nearest)}"? Check its indentation.'


def _field_paths(shape: inspect.Type, path: FieldPath) -> Iterator[FieldPath]:
    if isinstance(shape, inspect.UnionType):
        yield from _field_paths(shape.types[0], path)
    elif isinstance(shape, inspect.StructType):
        for field in shape.fields:
            yield (*path, field.encode_name)
            yield from _field_paths(field.type, (*path, field.encode_name))
