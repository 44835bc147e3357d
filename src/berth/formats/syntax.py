"""Turns the bytes of a YAML or JSON file into plain data that remembers its lines.

Every scalar but null stays the text that was written, so `no`, `22:22`, `010` and `1.10` mean what the field
that holds them says. The data is built from a flat stream of events, without recursion, and the bounds are
checked as it grows: libyaml's own composer recurses in C, and a deep enough file would overflow its stack.
"""

import codecs
import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from berth.formats.limits import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from berth.validation.wording import excerpt, quoted

_Loader = getattr(yaml, "CBaseLoader", yaml.BaseLoader)

_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_MERGE = "<<"
_QUOTE_IT = "If it is text, put it in quotes."
_SECRET = re.compile("secret", re.IGNORECASE)
_UNPRINTABLE = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ud800-\udfff\ufffe\uffff]")

# Mistakes that the parser's own words do not explain, by the start of the line that has them.
_COMMON_MISTAKES = {
    r" *\t": "Indent with spaces, not tabs.",
    r"```": "Remove the ``` lines around it.",
    r"\s*//": 'Remove the "//" comment; a comment starts with "#".',
    r"[\w :-]*\xa0": "It has a no-break space, as text from a web page often does. Type the spaces again.",
}

_GAP = r"(?:\s++|//[^\n]*+|/\*(?s:.*?)\*/)*+"
_JSON_START = re.compile(rf'{_GAP}(?:\[{_GAP})?[{{\[]{_GAP}["}}\]]')
_JSON_SPACE = re.compile(r"[ \t\n]*")
_JSON_TOKEN = re.compile(r'"(?:[^"\\]++|\\.)*+"|[{}\[\]]|\n\s*|[^\s,:{}\[\]"]+')


class Malformed(Exception):
    """The text is not sound YAML or JSON, or is out of bounds. A message that quotes the text has a `redacted` twin."""

    def __init__(self, line: int, message: str, *, redacted: str | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.redacted = redacted or message


class Map(dict[str, Any]):
    def __init__(self) -> None:
        self.lines: dict[str, int] = {}


class List(list[Any]):
    def __init__(self) -> None:
        self.lines: list[int] = []


@dataclass(slots=True)
class InputSize:
    """How much has been read, with aliases expanded. Files that are applied together share one."""

    values: int = 0
    chars: int = 0


def parse_text(text: str, size: InputSize, *, lines_above: int = 0) -> List:
    """The documents of one file, in which an empty one is None. Text that is a part of a file has `lines_above` it."""
    try:
        return _parse("\n" * lines_above + text, size)
    except Malformed as error:
        # Broken text has no structure to go by, so all of a file that may hold a Secret counts as one.
        raise Malformed(error.line, error.redacted if _SECRET.search(text) else str(error)) from None


def _parse(text: str, size: InputSize) -> List:
    json_fault = None
    if _JSON_START.match(text) and not (json_fault := _json_fault(text)):
        return _parse_json(text, _Builder(size))
    try:
        return _parse_yaml(text, _Builder(size))
    except yaml.MarkedYAMLError as error:
        # What only looks like JSON may be YAML in flow style. If it is neither, JSON's words fit best.
        raise json_fault or _yaml_fault(error, text) from None
    except UnicodeDecodeError:  # libyaml lets through %-escapes that Python then cannot decode.
        line = text.count("\n", 0, text.find("%")) + 1
        raise Malformed(line, "A tag has a %-escape that is not UTF-8. Remove the tag.") from None


def decode(data: bytes) -> str:
    encoding = json.detect_encoding(data)  # YAML tells its encodings apart by the same marks.
    try:
        text = codecs.decode(data, encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise Malformed(line, f"This is not {name} text. Save the file as UTF-8.") from None
    # Files that were joined with `cat` have a byte order mark at the start of each.
    return text.replace("\r\n", "\n").replace("\r", "\n").replace("\n\ufeff", "\n").lstrip("\ufeff")


@dataclass(slots=True)
class _Open:
    """A list or a map whose end is still to come."""

    value: Map | List
    line: int
    anchor: str | None
    before: InputSize
    height: int = 1
    key: str | None = None
    merging: bool = False
    merged: tuple[Map, ...] = ()


@dataclass(frozen=True, slots=True)
class _Anchored:
    value: object
    size: InputSize
    height: int


class _Builder:
    def __init__(self, size: InputSize) -> None:
        self.documents = List()
        self._size = size
        self._open = [_Open(self.documents, 1, None, size)]
        self._anchors: dict[str, _Anchored] = {}

    def scalar(self, text: str, line: int, *, bare: bool, anchor: str | None = None) -> None:
        """Only a bare scalar, one without quotes, can be null or the merge key."""
        self._count(1, len(text), line)
        top = self._open[-1]
        is_key = isinstance(top.value, Map) and top.key is None
        if is_key:
            top.merging = bare and text == _MERGE
        value = None if bare and text in _NULLS and not is_key else text
        if anchor:
            self._anchors[anchor] = _Anchored(value, InputSize(1, len(text)), 0)
        self._add(value, line, 0)

    def alias(self, anchor: str, line: int) -> None:
        if not (found := self._anchors.get(anchor)):
            name = excerpt(anchor)
            redacted = f"An alias here has no anchor before it. {_QUOTE_IT}"
            raise Malformed(line, f"*{name} needs a whole &{name} before it. {_QUOTE_IT}", redacted=redacted)
        self._count(found.size.values, found.size.chars, line)
        self._check_depth(found.height, line)
        self._add(found.value, line, found.height)

    def begin(self, value: Map | List, line: int, anchor: str | None = None) -> None:
        self._check_depth(1, line)
        self._open.append(_Open(value, line, anchor, InputSize(self._size.values, self._size.chars)))
        self._count(1, 0, line)

    def end(self) -> None:
        done = self._open.pop()
        if isinstance(done.value, Map):
            for source in done.merged:
                for key, value in source.items():
                    done.value.setdefault(key, value)
                    done.value.lines.setdefault(key, source.lines[key])
        if done.anchor:
            size = InputSize(self._size.values - done.before.values, self._size.chars - done.before.chars)
            self._anchors[done.anchor] = _Anchored(done.value, size, done.height)
        self._add(done.value, done.line, done.height)

    def _add(self, value: object, line: int, height: int) -> None:
        top = self._open[-1]
        top.height = max(top.height, height + 1)
        if isinstance(top.value, List):
            top.value.append(value)
            top.value.lines.append(line)
        elif top.key is None:
            top.key = _new_key(top.value, value, line)
        elif top.merging:
            top.merged, top.key, top.merging = _merge_sources(value, line), None, False
        else:
            top.value[top.key], top.key = value, None

    def _count(self, values: int, chars: int, line: int) -> None:
        self._size.values += values
        self._size.chars += chars
        if self._size.values > MAX_VALUES or self._size.chars > MAX_BYTES:
            bound = f"{MAX_VALUES:,} values or {MAX_BYTES >> 20} MiB"
            raise Malformed(line, f"With any aliases expanded, the input is over {bound}. Apply it in parts.")

    def _check_depth(self, height: int, line: int) -> None:
        if len(self._open) - 1 + height > MAX_DEPTH:
            raise _too_deep(line)


def _too_deep(line: int) -> Malformed:
    return Malformed(line, f"This is nested more than {MAX_DEPTH} deep, which no manifest is.")


def _new_key(entries: Map, key: object, line: int) -> str:
    if not isinstance(key, str):
        raise Malformed(line, "A key must be text. If this is a {{ template }}, fill it in or put it in quotes.")
    if key in entries.lines:
        hint = 'Remove one, or put "---" between two documents.'
        rest = f"it is also on line {entries.lines[key]}. {hint}"
        raise Malformed(line, f"Duplicate key {quoted(key)}: {rest}", redacted=f"Duplicate key: {rest}")
    entries.lines[key] = line
    return key


def _merge_sources(value: object, line: int) -> tuple[Map, ...]:
    sources = tuple(value) if isinstance(value, List) else (value,)
    maps = tuple(source for source in sources if isinstance(source, Map))
    if len(maps) != len(sources):
        raise Malformed(line, f'"{_MERGE}" merges maps. Write `{_MERGE}: *anchor` or `{_MERGE}: [*a, *b]`.')
    return maps


def _parse_yaml(text: str, builder: _Builder) -> List:
    if found := _UNPRINTABLE.search(text):
        line = text.count("\n", 0, found.start()) + 1
        message = f"YAML cannot hold the control character {quoted(found[0])}. Remove it."
        raise Malformed(line, message, redacted="YAML cannot hold a control character. Remove it.")
    for event in yaml.parse(text, _Loader):
        line = event.start_mark.line + 1 if event.start_mark else 1
        tag = getattr(event, "tag", None)
        if tag is not None and tag not in _TAGS:
            shown = quoted(tag.replace("tag:yaml.org,2002:", "!!"))
            redacted = f"Berth does not read tags. {_QUOTE_IT}"
            raise Malformed(line, f"Berth does not read the tag {shown}. {_QUOTE_IT}", redacted=redacted)
        match event:
            case yaml.ScalarEvent():
                bare = tag.endswith("null") if tag else not event.style
                builder.scalar(event.value, line, bare=bare, anchor=event.anchor)
            case yaml.MappingStartEvent():
                builder.begin(Map(), line, event.anchor)
            case yaml.SequenceStartEvent():
                builder.begin(List(), line, event.anchor)
            case yaml.CollectionEndEvent():
                builder.end()
            case yaml.AliasEvent():
                builder.alias(str(event.anchor), line)
    return builder.documents


def _yaml_fault(error: yaml.MarkedYAMLError, text: str) -> Malformed:
    lines = text.rstrip("\n").split("\n")
    line = min(error.problem_mark.line + 1 if error.problem_mark else 1, len(lines))
    if "nesting depth" in str(error.problem):  # Some builds of libyaml look ahead and meet their own bound.
        return _too_deep(line)
    context = f" {error.context} from line {error.context_mark.line + 1}" if error.context_mark else ""
    for pattern, hint in _COMMON_MISTAKES.items():
        for number in range(max(line - 1, 1), line + 1):  # The parser may notice a line late.
            if re.match(pattern, lines[number - 1]):
                return Malformed(number, f"This is not valid YAML. {hint}")
    hint = 'Check the indentation and the brackets, and put quotes around text with ": " or "#" in it.'
    message = f"This is not valid YAML: {error.problem}{context}. {hint}"
    return Malformed(line, message, redacted=f"This is not valid YAML. {hint}")


def _json_fault(text: str) -> Malformed | None:
    """What keeps the text from being one or more JSON values."""
    # Only the syntax matters here, so objects are dropped and numbers are not converted.
    decoder = json.JSONDecoder(parse_int=len, parse_float=len, object_pairs_hook=len)
    position = 0
    try:
        for _ in range(MAX_VALUES):
            if (space := _JSON_SPACE.match(text, position)) is None or space.end() == len(text):
                break
            _, position = decoder.raw_decode(text, space.end())
    except json.JSONDecodeError as error:
        if text.startswith(("//", "/*"), error.pos):  # It is raised, since YAML might take it for a part of a value.
            raise Malformed(error.lineno, "This is not valid JSON, which has no comments. Remove this one.") from None
        rest = f"(column {error.colno}). Check the commas, quotes and brackets."
        message = f"This is not valid JSON: {error.msg} {rest}"
        return Malformed(error.lineno, message, redacted=f"This is not valid JSON {rest}")
    except RecursionError:
        return _too_deep(1)
    return None


def _parse_json(text: str, builder: _Builder) -> List:
    """Read text known to be JSON. The `json` module gives no lines, and YAML has other escapes."""
    line = 1
    for found in _JSON_TOKEN.finditer(text):
        token = found[0]
        match token[0]:
            case "\n":
                line += token.count("\n")
            case "{":
                builder.begin(Map(), line)
            case "[":
                builder.begin(List(), line)
            case "}" | "]":
                builder.end()
            case '"':
                builder.scalar(json.loads(token), line, bare=False)
            case _:
                builder.scalar(token, line, bare=True)
    return builder.documents
