"""Berth's own manifests. Files and the API both pass through here, so they are refused in the same words."""

from collections.abc import Iterable
from functools import cache
from typing import Any

import msgspec
from msgspec.structs import replace

from berth.formats.decoding import Decoder
from berth.formats.limits import MAX_DOCUMENTS
from berth.kinds import REGISTRY, module_of
from berth.model.errors import Invalid
from berth.model.names import API_VERSION, DEFAULT_NAMESPACE, Key, Kind, suggestion
from berth.model.spec.manifests import Manifest
from berth.validation.rules import SHARED_RULES, Rules
from berth.validation.wording import described, dotted, excerpt, quoted, sort_of

# What the server adds to an object. It is skipped, so that the output of `get` can be applied again.
_SHOWN_METADATA = ("generation", "uid", "createdAt")


def manifest_type(kind: Kind) -> type[Manifest]:
    return _schema_of(kind)[0]


def applied_kinds() -> list[Kind]:
    return [kind for kind in REGISTRY if not kind.derived]


@cache
def _schema_of(kind: Kind) -> tuple[type[Manifest], Rules]:
    module = module_of(kind, "validation")
    return next(cls for cls in module.MANIFESTS if cls.__name__ == kind), SHARED_RULES | module.RULES


def read_documents(raw: object, also: Iterable[Kind] = ()) -> list[Manifest]:
    """Check plain data and fill in its defaults. Raises `Invalid`, with the document and field at fault.

    `also` lets in kinds that cannot be applied, as `berth plan` does Nodes.
    """
    if not isinstance(raw, list | tuple):
        raise Invalid(f"Expected a list of documents, but found {sort_of(raw)}.")
    if len(raw) > MAX_DOCUMENTS:
        message = f"There are more than {MAX_DOCUMENTS:,} documents. Apply them in parts."
        raise Invalid(message, document=MAX_DOCUMENTS)
    decoder, kinds = Decoder(), [*applied_kinds(), *also]
    manifests: dict[Key, Manifest] = {}
    for index, document in enumerate(raw):
        try:
            manifest = _read(document, kinds, decoder)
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


def placed(document: object, namespace: str | None) -> object:
    """The document with this namespace, if it names none."""
    match document:
        case dict({"metadata": dict(metadata)}) if namespace and metadata.get("namespace") is None:
            return {**document, "metadata": {**metadata, "namespace": namespace}}
    return document


@cache
def _required(cls: type[msgspec.Struct]) -> frozenset[str]:
    return frozenset(field.encode_name for field in msgspec.structs.fields(cls) if field.required)


def _read(document: object, kinds: list[Kind], decoder: Decoder) -> Manifest:
    if not isinstance(document, dict):
        hint = "Write a map with apiVersion, kind, metadata and spec."
        raise Invalid(f"Expected a manifest, but found {sort_of(document)}. {hint}")
    if (version := document.get("apiVersion")) != API_VERSION:
        cause = "this field is missing" if version is None else f"Berth does not read {described(version)}"
        raise Invalid(f"{cause}. Write `apiVersion: {API_VERSION}`.", path=("apiVersion",))
    asked = {key: value for key, value in document.items() if key != "status"}
    if isinstance(metadata := asked.get("metadata"), dict):
        asked["metadata"] = {key: value for key, value in metadata.items() if key not in _SHOWN_METADATA}
    kind = _kind_of(document.get("kind"), kinds)
    manifest = decoder.decode(asked, *_schema_of(kind))
    if kind.namespaced:
        return manifest
    return replace(manifest, metadata=replace(manifest.metadata, namespace=DEFAULT_NAMESPACE))


def _kind_of(word: object, kinds: list[Kind]) -> Kind:
    choices = f"Use one of: {', '.join(kinds)}."
    if not isinstance(word, str):
        cause = "this field is missing" if word is None else f"{described(word)} is not a kind"
        raise Invalid(f"{cause}. {choices}", path=("kind",))
    try:
        kind = Kind.parse(word)
    except Invalid:
        raise Invalid(f"{quoted(word)} is not a kind. {suggestion(word, [*kinds])}", path=("kind",)) from None
    if kind not in kinds:
        raise Invalid(f"a {kind} is made by Berth and cannot be applied. {choices}", path=("kind",))
    return kind


def _subject(document: object) -> str:
    """As much of `Job "train"` as a faulty document gives away."""
    match document:
        case {"kind": str(kind), "metadata": {"name": str() | int() as name}}:
            return f"{excerpt(kind)} {quoted(str(name))}"
        case {"kind": str(kind)}:
            return excerpt(kind)
    return ""
