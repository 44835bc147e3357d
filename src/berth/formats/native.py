"""Berth's own manifests. Files and the API both pass through here, so they are refused in the same words."""

from functools import cache
from typing import Any, TypeVar, get_args

import msgspec

from berth.formats.limits import MAX_DOCUMENTS
from berth.formats.shapes import Fitter
from berth.formats.validation.secrets import check_secret
from berth.formats.wording import described, dotted, excerpt, quoted, sort_of
from berth.model.errors import Invalid
from berth.model.names import API_VERSION, Key, Kind, suggestion
from berth.model.spec.manifests import Document, Manifest, Node, Secret

D = TypeVar("D", bound=Document)

_TYPES: dict[Kind, type[Manifest]] = {Kind(cls.__name__): cls for cls in get_args(Manifest)}

# What the server adds to an object. It is skipped, so that the output of `get` can be applied again.
_SHOWN_METADATA = ("generation", "uid", "createdAt")


def read_documents(raw: object) -> list[Manifest]:
    """Check plain data and fill in its defaults. Raises `Invalid`, with the document and field at fault."""
    return _read_all(raw, _TYPES)


def read_with_nodes(raw: object) -> list[Manifest | Node]:
    """As `read_documents`, for `berth plan`, which alone takes Nodes."""
    types: dict[Kind, type[Manifest | Node]] = {**_TYPES, Kind.NODE: Node}
    return _read_all(raw, types)


def _read_all(raw: object, types: dict[Kind, type[D]]) -> list[D]:
    if not isinstance(raw, list | tuple):
        raise Invalid(f"Expected a list of documents, but found {sort_of(raw)}.")
    if len(raw) > MAX_DOCUMENTS:
        message = f"There are more than {MAX_DOCUMENTS:,} documents. Apply them in parts."
        raise Invalid(message, document=MAX_DOCUMENTS)
    fitter = Fitter()
    manifests: dict[Key, D] = {}
    for index, document in enumerate(raw):
        try:
            manifest = _read(document, types, fitter)
            if manifests.setdefault(manifest.key, manifest) is not manifest:
                message = "an earlier document has this name, letter case aside. Rename or remove one."
                raise Invalid(message, path=("metadata", "name"))
        except Invalid as error:
            parts = (_subject(document), dotted(error.path), error.message)
            raise Invalid(": ".join(filter(None, parts)), document=index, path=error.path) from None
    return list(manifests.values())


def write_document(manifest: Manifest) -> dict[str, Any]:
    """Plain data that reads back as `manifest`: defaults are spelt out, and unset fields are left out."""
    document = {"apiVersion": API_VERSION, **_plain(manifest)}
    if not manifest.kind.namespaced:
        del document["metadata"]["namespace"]
    return document


def _plain(value: object) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if not isinstance(value, msgspec.Struct):
        return [_plain(item) for item in value] if isinstance(value, tuple) else msgspec.to_builtins(value)
    config = value.__struct_config__
    fields = zip(value.__struct_encode_fields__, msgspec.structs.astuple(value), strict=True)
    tag = {config.tag_field: config.tag} if config.tag_field else {}
    required = _required(type(value))
    return tag | {name: _plain(item) for name, item in fields if item not in (None, (), {}) or name in required}


@cache
def _required(cls: type[msgspec.Struct]) -> frozenset[str]:
    return frozenset(field.encode_name for field in msgspec.structs.fields(cls) if field.required)


def _read(document: object, types: dict[Kind, type[D]], fitter: Fitter) -> D:
    if not isinstance(document, dict):
        mend = "Write a map with apiVersion, kind, metadata and spec."
        raise Invalid(f"Expected a manifest, but found {sort_of(document)}. {mend}")
    if (version := document.get("apiVersion")) != API_VERSION:
        cause = "this field is missing" if version is None else f"Berth does not read {described(version)}"
        raise Invalid(f"{cause}. Write `apiVersion: {API_VERSION}`.", path=("apiVersion",))
    asked = {key: value for key, value in document.items() if key != "status"}
    if isinstance(metadata := asked.get("metadata"), dict):
        asked["metadata"] = {key: value for key, value in metadata.items() if key not in _SHOWN_METADATA}
    if (cls := _type_of(document.get("kind"), types)) is Secret:
        check_secret(asked)
    return fitter.fit(asked, cls)


def _type_of(word: object, types: dict[Kind, type[D]]) -> type[D]:
    choices = f"Use one of: {', '.join(types)}."
    if not isinstance(word, str):
        cause = "this field is missing" if word is None else f"{described(word)} is not a kind"
        raise Invalid(f"{cause}. {choices}", path=("kind",))
    try:
        kind = Kind.parse(word)
    except Invalid:
        mend = suggestion(word, list(types))
        raise Invalid(f"{quoted(word)} is not a kind. {mend}", path=("kind",)) from None
    if kind not in types:
        raise Invalid(f"a {kind} is made by Berth and cannot be applied. {choices}", path=("kind",))
    return types[kind]


def _subject(document: object) -> str:
    """As much of `Job "train"` as a faulty document gives away."""
    match document:
        case {"kind": str(kind), "metadata": {"name": str() | int() as name}}:
            return f"{excerpt(kind)} {quoted(str(name))}"
        case {"kind": str(kind)}:
            return excerpt(kind)
    return ""
