"""`${VAR}` in Substrate's files, which its scripts fill in as text before anything parses them."""

import re
from contextlib import suppress

import yaml

from berth.formats.foreign.context import ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.formats.limits import MAX_BYTES, MAX_DEPTH
from berth.model.errors import Invalid

PLACEHOLDER = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*+)\}")

_SEPARATOR = re.compile(r"(?m)^(?=---)")
_OWN = re.compile(r"""(?m)\bapiVersion["']?: *+["']?ate\.dev/|^containers:|\batespace["']?:""")
_BESIDE = re.compile(r"""(?m)^kind: *+["']?(?:Namespace|Secret|ConfigMap|ServiceAccount|(?:Cluster)?Role)""")
_OTHERS = re.compile(r"""\bapiVersion["']?: *+["']?(?!ate\.dev/)[A-Za-z]""")
_MAX_SCANNED = 256 << 10


def prepare(file: str, text: str, context: ReadContext) -> str:
    """Documents of other systems in the same file are left alone: their `${VAR}` is for a shell."""
    documents = _SEPARATOR.split(text)
    own = [bool(_OWN.search(each) and not _OTHERS.search(each)) for each in documents]
    if not any(own):
        return text
    room = MAX_BYTES

    def value(found: re.Match[str]) -> str:
        nonlocal room
        filled = context.environment.get(found[1], found[0]).replace("\r\n", "\n")
        if (room := room - len(filled)) < 0:
            raise Invalid(f"{file}: With its variables, the input is over {MAX_BYTES >> 20} MiB. Use shorter ones.")
        return filled

    lines: list[str] = []
    for document, is_own in zip(documents, own, strict=True):
        wanted = is_own or _BESIDE.search(document)
        first = len(lines)
        for line in re.findall(r".*\n|.+", document):
            if not wanted or line.lstrip().startswith("#"):
                lines.append(line)
            elif (alone := PLACEHOLDER.fullmatch(line.rstrip())) and alone[1] not in context.environment:
                # It stands for optional lines, and is not YAML as it is.
                context.warnings.append(
                    f"{file}:{len(lines) + 1}: warning: {alone[0]} is not set, so its line is empty."
                )
                lines.append("\n")
            else:
                lines.append(PLACEHOLDER.sub(value, line))
        if wanted:
            lines[first:] = re.findall(r".*\n|.+", _quote_unset("".join(lines[first:])))
    return "".join(lines)


def _quote_unset(document: str) -> str:
    """Inside `[...]` and `{...}`, YAML would take the braces of an unquoted placeholder for its own."""
    masked = PLACEHOLDER.sub(r"$(\1)", document)
    if masked == document or len(document) > _MAX_SCANNED:
        return document
    parts: list[str] = []
    done = depth = 0
    with suppress(yaml.YAMLError):  # The parser says what is wrong.
        for token in yaml.scan(masked, yaml.BaseLoader):
            depth += isinstance(token, yaml.FlowSequenceStartToken | yaml.FlowMappingStartToken)
            depth -= isinstance(token, yaml.FlowSequenceEndToken | yaml.FlowMappingEndToken)
            if depth > MAX_DEPTH:
                break
            if depth and isinstance(token, yaml.ScalarToken) and token.plain:
                start, end = token.start_mark.index, token.end_mark.index
                if (written := document[start:end]) != masked[start:end]:
                    parts += document[done:start], "'", written.replace("'", "''"), "'"
                    done = end
    return "".join(parts) + document[done:]


def is_unset(cursor: Cursor, context: ReadContext) -> bool:
    """Whether this field, which is needed, still has a placeholder. If so, `apply` refuses it."""
    if not (found := PLACEHOLDER.search(cursor.value) if isinstance(cursor.value, str) else None):
        return False
    hint = f"Set {found[1]} in the environment or, if it is meant for a shell, write ${found[1]}."
    context.incomplete(cursor, f"{found[0]} is not set. {hint}")
    return True


def needed(cursor: Cursor, context: ReadContext, default: str | None = None) -> str:
    is_unset(cursor, context)
    return cursor.text() if default is None else cursor.text(default)
