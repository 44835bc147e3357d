"""Writes a bundle as the manifests that a person would: checked, and without the defaults that nobody wrote."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import msgspec

from berth.formats.files import Bundle, Document
from berth.model.errors import Invalid
from berth.model.names import API_VERSION
from berth.model.spec.manifests import Manifest


def convert(bundle: Bundle, namespace: str | None) -> list[dict[str, Any]]:
    return [
        _unchecked(source.value, namespace) if manifest is None else _document(manifest, source.value, namespace)
        for source, manifest in checked_if_complete(bundle, namespace)
    ]


def checked_if_complete(bundle: Bundle, namespace: str | None) -> Iterator[tuple[Document, Manifest | None]]:
    """Each document with its manifest, or with None if a `${VAR}` that was left in it keeps it from being checked."""
    whole = [not _is_incomplete(source, namespace) for source in bundle.sources]
    complete = [each for each, ok in zip(bundle.sources, whole, strict=True) if ok]
    manifests = iter(Bundle(complete, bundle.default_namespace).manifests(namespace))
    return ((source, next(manifests) if ok else None) for source, ok in zip(bundle.sources, whole, strict=True))


def _is_incomplete(source: Document, namespace: str | None) -> bool:
    if not (source.incomplete and "$" in str(source.value)):
        return False
    with suppress(Invalid):
        Bundle([source]).manifests(namespace)
        return False
    return True


def _document(manifest: Manifest, written: Any, namespace: str | None) -> dict[str, Any]:
    metadata = _without_defaults(manifest.metadata, written["metadata"])
    if not manifest.kind.namespaced:
        metadata.pop("namespace", None)
    elif namespace:
        metadata["namespace"] = manifest.metadata.namespace
    spec = _without_defaults(manifest.spec, written.get("spec"))
    return {"apiVersion": API_VERSION, "kind": manifest.kind.value, "metadata": metadata, "spec": spec}


def _without_defaults(value: object, written: Any) -> Any:
    """A number or a word that was written stays, even if it is the default."""
    if isinstance(value, tuple):
        alike = isinstance(written, list) and len(written) == len(value)
        return [_without_defaults(item, written[index] if alike else None) for index, item in enumerate(value)]
    written = written if isinstance(written, dict) else {}
    if isinstance(value, dict):
        return {key: _without_defaults(item, written.get(key)) for key, item in value.items()}
    if not isinstance(value, msgspec.Struct):
        return msgspec.to_builtins(value)
    brief = {}
    for field in msgspec.structs.fields(value):
        item, as_written = getattr(value, field.name), written.get(field.encode_name)
        default = field.default if field.default_factory is msgspec.NODEFAULT else field.default_factory()
        if item != default or (as_written is not None and item and isinstance(item, str | int)):
            brief[field.encode_name] = _without_defaults(item, as_written)
    return brief


def _unchecked(document: dict[str, Any], namespace: str | None) -> dict[str, Any]:
    plain: dict[str, Any] = {"spec": {}} | _without_nulls(document)
    if namespace:
        plain["metadata"].setdefault("namespace", namespace)
    return {key: plain[key] for key in ("apiVersion", "kind", "metadata", "spec")}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item not in (None, [], ())}
    return [_without_nulls(item) for item in value] if isinstance(value, list | tuple) else msgspec.to_builtins(value)
