"""Reads other systems' files as Berth documents. Nothing foreign goes past this package.

Each format has a module, named in `_READERS`, which is imported only when a foreign document turns up. It has:

    def owns(document: dict[str, Any]) -> bool
    def read(documents: list[View], context: Context) -> list[Made]

The first reader that owns a document gets it, and gets all of its own at once. Each field that it does not take from
the `View` gives one warning. A reader in `_MARKS` also has

    def prepare(file: str, text: str, context: Context) -> str

which may rewrite a file that has one of its marks before it is parsed. Messages count the lines that it returns.
"""

from collections.abc import Iterable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from berth.formats.files import Bundle, Document, parse_sources, read_bundle
from berth.formats.foreign.amending import amend
from berth.formats.foreign.context import Context, Converted
from berth.formats.foreign.view import View
from berth.validation.wording import quoted

_READERS = ("mantis", "ankaios", "substrate", "kubernetes")
_MARKS = {"substrate": ("ate.dev/", "atespace", "containers:")}


def read_files(names: Iterable[str], context: Context) -> Bundle:
    """Read what follows `-f`, in any mix of formats. The warnings are left in `context`."""
    return _translate(read_bundle(names, partial(_prepare, context)).sources, context)


def read_data(file: str, data: bytes, context: Context) -> Bundle:
    """As `read_files`, for the contents of one file."""
    return _translate(parse_sources(file, data, prepare=partial(_prepare, context)), context)


def _reader(name: str) -> ModuleType:
    return import_module(f"{__name__}.{name}")


def _prepare(context: Context, file: str, text: str) -> str:
    for name, marks in _MARKS.items():
        if any(mark in text for mark in marks):
            text = _reader(name).prepare(file, text, context)
    return text


def _translate(sources: list[Document], context: Context) -> Bundle:
    if not any(_may_be_foreign(source.value) for source in sources):
        amend(sources, context)
        return Bundle(sources)
    context.bundle = [View.of(source) for source in sources]
    owners = [_owner(view) for view in context.bundle]
    translated = [source for source, owner in zip(sources, owners, strict=True) if owner is None]
    converted: list[Converted] = []
    for reader in dict.fromkeys(filter(None, owners)):
        converted += reader.read(
            [view for view, its in zip(context.bundle, owners, strict=True) if its is reader], context
        )
    for view, owner in zip(context.bundle, owners, strict=True):
        context.warnings += view.warnings() if owner else ()
    amend(translated, context)
    for each in converted:
        line = int(each.origin.place.rpartition(":")[2])
        translated.append(Document(each.origin.file, line, each.document, each.place, each.origin.unfinished))
    # Jobs queue in the order in which they were written, whatever their formats.
    files = {file: rank for rank, file in enumerate(dict.fromkeys(source.file for source in sources))}
    return Bundle(sorted(translated, key=lambda source: (files[source.file], source.line)))


def _may_be_foreign(document: Any) -> bool:
    return isinstance(document, dict) and not str(document.get("apiVersion")).lower().startswith("berth")


def _owner(view: View) -> ModuleType | None:
    """None leaves the document to Berth's own reader, which says what is wrong with one that is of no format."""
    if not _may_be_foreign(view.value):
        return None
    for name in _READERS:
        if (reader := _reader(name)).owns(view.value):
            return reader
    match view.value:
        case {"apiVersion": str(version), "kind": str(kind)} if "/" in version:
            view["kind"].refuse(
                f"Berth has no controller for {quoted(kind)} of {quoted(version)}, so nothing would act on it. "
                "Write what it runs as a Job or a Service with `apiVersion: berth/v1`, or take it out of the file."
            )
    return None
