"""The page of manifests, from their types. A field's meaning is the docstring below it, or else that of its type."""

import ast
import inspect
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from typing import get_type_hints

import msgspec
from msgspec import inspect as types

from berth.formats.native import applied_kinds, manifest_type
from berth.model.names import Kind
from berth.model.spec.fields import Spec
from berth.model.spec.manifests import Metadata

from .markdown import bounded, choices, link, one_line, table

INTRODUCTION = """\
Every document has `apiVersion: berth/v1`, a `kind`, [`metadata`](#metadata) and a `spec`. The table for each kind lists
the fields of its `spec`. [Conventions](conventions.md#values) describes names, durations, quantities, labels and
tolerations, and how files are read. [examples/](../../examples) has whole manifests."""

_NAMED_TYPES = ("name", "duration", "duration or never", "labels", "tolerations")
"""The titles that the page of conventions explains."""
_SCALARS: dict[type, str] = {types.StrType: "string", types.BoolType: "boolean"}


def kinds() -> list[type]:
    return sorted(map(manifest_type, (*applied_kinds(), Kind.NODE)), key=_name)


def render() -> Iterator[str]:
    specs = [get_type_hints(kind)["spec"] for kind in kinds()]
    nested = sorted({Metadata, *(each for spec in specs for each in _nested(spec))} - set(specs), key=_name)
    yield "# Manifests"
    yield INTRODUCTION
    yield "## Kinds"
    yield ", ".join(link(kind.__name__) for kind in kinds())
    for kind, spec in zip(kinds(), specs, strict=True):
        scope = "" if Kind(kind.__name__).namespaced else "It has no namespace."
        yield from _section(kind.__name__, f"{kind.__doc__ or spec.__doc__ or ''} {scope}", spec)
    yield "## Nested types"
    for struct in nested:
        yield from _section(_name(struct), struct.__doc__, struct)


def _name(struct: type) -> str:
    return struct.__name__.removesuffix("Spec")


def _fields(struct: type) -> tuple[types.Field, ...]:
    info = types.type_info(struct)
    assert isinstance(info, types.StructType)
    return info.fields


def _parts(of: types.Type) -> Iterator[types.Type]:
    """A type and those that it is made of, down to the structs."""
    yield of
    match of:
        case types.UnionType():
            for each in of.types:
                yield from _parts(each)
        case types.Metadata(type=inner) | types.VarTupleType(item_type=inner) | types.DictType(value_type=inner):
            yield from _parts(inner)


def _nested(struct: type) -> Iterator[type]:
    for part in (part for field in _fields(struct) for part in _parts(field.type)):
        if isinstance(part, types.StructType):
            yield part.cls
            yield from _nested(part.cls)


def _section(heading: str, summary: str | None, struct: type) -> Iterator[str]:
    yield f"### {heading}"
    yield one_line(summary)
    rows = (
        (f"`{each.encode_name}`", _type(each.type), _default(each), _meaning(struct, each)) for each in _fields(struct)
    )
    yield table(("Field", "Type", "Default", "Meaning"), rows)


def _type(of: types.Type) -> str:
    match of:
        case types.Metadata(extra_json_schema={"title": str(title)}) if title in _NAMED_TYPES:
            return title
        case types.Metadata():
            return _type(of.type)
        case types.UnionType():
            return " or ".join(_type(each) for each in of.types if not isinstance(each, types.NoneType))
        case types.VarTupleType():
            return f"list of {_type(of.item_type)}"
        case types.DictType():
            return f"map to {_type(of.value_type)}"
        case types.StructType():
            return link(_name(of.cls))
        case types.EnumType():
            return choices(member.value for member in of.cls)
        case types.LiteralType():
            return choices(of.values)
        case types.IntType():
            return bounded("integer", of.ge, of.le)
    return _SCALARS[type(of)]


def _default(field: types.Field) -> str:
    """It is empty for a field that is unset, is empty, or has only its own fields' defaults."""
    if field.required:
        return "required"
    if not isinstance(field.default, str | int):
        return ""
    return "`" + msgspec.json.encode(field.default).decode().strip('"') + "`"


def _meaning(struct: type, field: types.Field) -> str:
    for owner in struct.__mro__:
        if issubclass(owner, Spec) and (docstring := _attribute_docstrings(owner).get(field.name)):
            return docstring
    classes = (part.cls for part in _parts(field.type) if isinstance(part, types.StructType | types.EnumType))
    return next((each.__doc__ for each in classes if each.__doc__), "")


@cache
def _attribute_docstrings(struct: type) -> dict[str, str]:
    """Python does not keep them, so they are read from the source."""
    [definition] = ast.parse(inspect.getsource(struct)).body
    found = {}
    for pair in pairwise(ast.iter_child_nodes(definition)):
        match pair:
            case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(text))):
                found[name] = text
    return found
