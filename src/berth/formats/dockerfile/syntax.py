"""A Dockerfile's instructions, each with its line: comments, continued lines, flags and here-documents."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from berth.model.errors import Invalid

_DIRECTIVE = re.compile(r"#\s*(\w+)\s*=\s*(\S.*?)\s*")
_CONTINUED = re.compile(r"\\[ \t]*$")
_FLAG = re.compile(r"""--([A-Za-z-]+)(?:=((?:[^\s"']|"[^"]*"|'[^']*')*))?(?:\s+|$)""")
_HERE_DOCUMENT = re.compile(r"""\\.|'[^']*'|"[^"]*"|(?<![^\s\d])<<(-?)(["']?)([A-Za-z_][\w.-]*)\2""")


class HereDocument(NamedTuple):
    marker: str
    """As it is written in the instruction."""
    end: str
    text: str


class Instruction(NamedTuple):
    line: int
    name: str
    flags: dict[str, str]
    text: str
    here_documents: list[HereDocument]


class BadLine(Invalid):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def instructions(text: str) -> Iterator[Instruction]:
    all_lines = re.split(r"\r\n?|\n", text)
    _check_directives(all_lines)
    lines = enumerate(all_lines, start=1)
    for number, line in lines:
        if _is_blank(line):
            continue
        whole = _CONTINUED.sub("", line)
        while _CONTINUED.search(line):
            line = next((each for _, each in lines if not _is_blank(each)), "")
            whole += _CONTINUED.sub("", line)
        if "\0" in whole:
            raise BadLine(number, "it has a NUL character. Save the file as UTF-8.")
        name, rest = (*whole.split(None, 1), "", "")[:2]
        flags, rest = {}, rest.strip()
        while flag := _FLAG.match(rest):
            flags[flag[1].lower()], rest = flag[2] or "", rest[flag.end() :]
        takes_documents = name.upper() in ("RUN", "COPY", "ADD") and not rest.startswith("[")
        markers = [each for each in _HERE_DOCUMENT.finditer(rest) if each[3]] if takes_documents else []
        yield Instruction(number, name.upper(), flags, rest, [_read_until(number, each, lines) for each in markers])


def _is_blank(line: str) -> bool:
    return line.lstrip()[:1] in ("", "#")


def _check_directives(lines: list[str]) -> None:
    for number, line in enumerate(lines, start=1):
        if not (directive := _DIRECTIVE.fullmatch(line)):
            return
        if directive[1].lower() == "escape" and directive[2] != "\\":
            raise BadLine(number, "only the backslash is supported as the escape character. Remove this line.")


def _read_until(number: int, marker: re.Match[str], lines: Iterator[tuple[int, str]]) -> HereDocument:
    text = ""
    for _, written in lines:
        if (line := written.lstrip("\t") if marker[1] else written) == marker[3]:
            return HereDocument(marker[0], marker[3], text)
        text += f"{line}\n"
    raise BadLine(number, f"its here-document has no last line, {marker[3]}.")
