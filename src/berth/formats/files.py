"""Reads manifests from files, folders and standard input, and knows the line that each field came from."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from berth.formats.limits import MAX_BYTES
from berth.formats.native import placed, read_documents
from berth.formats.syntax import InputSize, List, Malformed, Map, decode, parse_text
from berth.model.errors import FieldPath, Invalid
from berth.model.names import Kind
from berth.model.spec.manifests import Manifest
from berth.validation.wording import quoted

STDIN = "-"
_SUFFIXES = (".yaml", ".yml", ".json", ".tmpl")

Prepare = Callable[[str, str], str]
"""Given a file's name and its text, the text to parse."""


@dataclass(frozen=True)
class Document:
    """One document as it was written."""

    file: str
    line: int
    value: Any
    origin: Callable[[FieldPath], str] | None = None
    """For a document that was made from a foreign one: the place there that a field came from."""
    incomplete: bool = False
    """It has a gap that the user must fill in, so it may not pass Berth's checks yet."""

    def place(self, path: FieldPath) -> str:
        """`file:line` of a field, or of the nearest thing around it if the field is missing."""
        return self.origin(path) if self.origin else f"{self.file}:{self.line_of(path)}"

    def line_of(self, path: FieldPath) -> int:
        """A number picks a map's entry by its position."""
        value, line = self.value, self.line
        with suppress(AttributeError, LookupError, TypeError):
            for step in path:
                key = list(value)[step] if isinstance(value, Map) and isinstance(step, int) else step
                value, line = value[key], value.lines[key]
        return line


@dataclass(frozen=True)
class Bundle:
    """The documents of one command, in the order in which they were read."""

    sources: list[Document]
    default_namespace: str | None = None
    """For documents that name none. It does not bar the others."""

    def manifests(self, namespace: str | None = None, also: Iterable[Kind] = ()) -> list[Manifest]:
        """Check the documents. With a `namespace`, those that name none go there, and no other is allowed."""
        with self.locating():
            manifests = read_documents(
                [placed(source.value, namespace or self.default_namespace) for source in self.sources], also
            )
            for index, manifest in enumerate(manifests):
                if namespace and manifest.key.namespace not in ("", namespace.lower()):
                    message = f"{manifest.key} is not in the namespace {quoted(namespace)}. Leave out -n."
                    raise Invalid(message, document=index, path=("metadata", "namespace"))
        return manifests

    @contextmanager
    def locating(self) -> Iterator[None]:
        """Put `file:line:` in front of a refusal of a document, be it the reader's or the server's."""
        try:
            yield
        except Invalid as error:
            if error.document is None or not 0 <= error.document < len(self.sources):
                raise
            raise Invalid(f"{self.sources[error.document].place(error.path)}: {error.message}") from None


def read_bundle(names: Iterable[str], prepare: Prepare | None = None) -> Bundle:
    """Parse files, the manifests directly in folders, and `-` for standard input."""
    names = list(dict.fromkeys(names))
    sources: list[Document] = []
    size, room = InputSize(), MAX_BYTES
    try:
        for file in (file for name in names for file in _files(name)):
            data = _read(file, room + 1)
            if (room := room - len(data)) < 0:
                raise Invalid(f"{_shown(file)}: The input is over {MAX_BYTES >> 20} MiB. Apply it in parts.")
            sources += parse_sources(_shown(file), data, size, prepare)
    except OSError as error:
        raise Invalid(f"{error.filename or _shown(STDIN)}: {error.strerror}. Check the path after -f.") from None
    if not sources:
        where = ", ".join(map(_shown, names))
        raise Invalid(f"{where}: There is no manifest here. In a folder, Berth reads {', '.join(_SUFFIXES)}.")
    return Bundle(sources)


def parse_sources(
    file: str, data: bytes, size: InputSize | None = None, prepare: Prepare | None = None
) -> list[Document]:
    try:
        text = decode(data)
        return list(documents_in(file, parse_text(prepare(file, text) if prepare else text, size or InputSize())))
    except Malformed as error:
        raise Invalid(f"{file}:{error.line}: {error}") from None


def documents_in(file: str, values: List) -> Iterator[Document]:
    for value, line in zip(values, values.lines, strict=True):
        if isinstance(value, Map) and value.get("kind", "List") == "List" and "items" in value:
            value = value["items"]
        if isinstance(value, List):
            yield from documents_in(file, value)
        elif value is not None:
            yield Document(file, line, value)


def _files(name: str) -> list[str]:
    if name in (STDIN, "") or not Path(name).is_dir():
        return [name]
    # Editors and macOS leave hidden files with a manifest's suffix beside the real ones.
    found = (path for path in Path(name).iterdir() if not path.name.startswith("."))
    return sorted(str(path) for path in found if path.suffix.lower() in _SUFFIXES and not path.is_dir())


def _read(file: str, most: int) -> bytes:
    if file == STDIN:
        return sys.stdin.buffer.read(most)
    with Path(file).open("rb") as stream:
        return stream.read(most)


def _shown(file: str) -> str:
    return "<stdin>" if file == STDIN else file
