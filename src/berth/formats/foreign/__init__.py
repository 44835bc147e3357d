"""Reads other systems' files as Berth documents. Nothing foreign goes past this package.

Each format has a module, named in `_READERS`, which is imported only when a foreign document turns up. It has:

    def owns(document: dict[str, Any]) -> bool
    def read(documents: list[Cursor], context: ReadContext) -> list[Converted]

The first reader that owns a document gets it, and gets all of its own at once. Each field that it does not consume
gives one warning.
"""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from berth.formats.files import Bundle, Document, parse_sources, read_bundle
from berth.formats.foreign.context import Converted, ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.formats.foreign.overrides import apply_overrides
from berth.validation.wording import quoted

_READERS = ("mantis", "ankaios", "substrate", "kubernetes")
_SUBSTRATE_MARKERS = ("ate.dev/", "atespace", "containers:")


def read_files(names: Iterable[str], context: ReadContext) -> Bundle:
    """Read what follows `-f`, in any mix of formats. The warnings are left in `context`."""
    return _translate(read_bundle(names, partial(_prepare, context)).sources, context)


def read_data(file: str, data: bytes, context: ReadContext) -> Bundle:
    """As `read_files`, for the contents of one file."""
    return _translate(parse_sources(file, data, prepare=partial(_prepare, context)), context)


def _reader(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def _prepare(context: ReadContext, file: str, text: str) -> str:
    """Substrate's files are templates, to be filled in before they are parsed. Messages count the resulting lines."""
    if any(marker in text for marker in _SUBSTRATE_MARKERS):
        text = _reader("substrate.variables").prepare(file, text, context)
    return text


def _translate(sources: list[Document], context: ReadContext) -> Bundle:
    if not any(_may_be_foreign(source.value) for source in sources):
        apply_overrides(sources, context)
        return Bundle(sources)
    context.bundle = [Cursor.of(source) for source in sources]
    owners = {cursor: _owner(cursor) for cursor in context.bundle}
    translated = [source for source, owner in zip(sources, owners.values(), strict=True) if owner is None]
    converted: list[Converted] = []
    for reader in dict.fromkeys(filter(None, owners.values())):
        converted += reader.read([cursor for cursor, owner in owners.items() if owner is reader], context)
    context.warnings += [line for cursor, owner in owners.items() if owner for line in cursor.warnings()]
    apply_overrides(translated, context)
    for each in converted:
        line = int(each.origin.place.rpartition(":")[2])
        translated.append(Document(each.origin.file, line, each.document, each.place, each.origin.incomplete))
    # Jobs queue in the order in which they were written, whatever their formats.
    files = {file: rank for rank, file in enumerate(dict.fromkeys(source.file for source in sources))}
    return Bundle(sorted(translated, key=lambda source: (files[source.file], source.line)))


def _may_be_foreign(document: Any) -> bool:
    return isinstance(document, dict) and not str(document.get("apiVersion")).lower().startswith("berth")


def _owner(cursor: Cursor) -> ModuleType | None:
    """None leaves the document to Berth's own reader, which says what is wrong with one that is of no format."""
    if not _may_be_foreign(cursor.value):
        return None
    for name in _READERS:
        if (reader := _reader(name)).owns(cursor.value):
            return reader
    match cursor.value:
        case {"apiVersion": str(version), "kind": str(kind)} if "/" in version:
            cursor["kind"].refuse(
                f"Berth has no controller for {quoted(kind)} of {quoted(version)}, so nothing would act on it. "
                "Write what it runs as a Job or a Service with `apiVersion: berth/v1`, or take it out of the file."
            )
    return None
