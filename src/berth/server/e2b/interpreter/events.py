"""A line of Berth's account of an execution, as E2B's clients read it."""

import json
from typing import Any

from berth.model.errors import BerthError
from berth.model.executions import TABLE

KEEP_ALIVE = b'{"type":"keepalive"}\n'
END = b'{"type":"end_of_execution"}\n'

_TRUNCATED = "[Berth has left out some of the output, which was too large.]\n"
_FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    TABLE: "data",
    "e2b/data": "data",
    "e2b/chart": "chart",
}


def translate(line: bytes) -> list[bytes]:
    """The last is `END` if the execution is over."""
    if not line:
        return [KEEP_ALIVE]
    try:
        match json.loads(line):
            case {"type": "start", "count": int(count)}:
                return [_line(type="number_of_executions", execution_count=count)]
            case {"type": "stdout" | "stderr" as stream, "text": str(text), "time": float(time_s)}:
                return [_line(type=stream, text=text, timestamp=int(time_s * 1e9))]
            case {"type": "result", "main": bool(main), "data": dict(formats)}:
                return [_line(type="result", is_main_result=main, **_result(formats))]
            case {"type": "error", "name": str(name), "value": str(value), "traceback": str(traceback)}:
                return [_line(type="error", name=name, value=value, traceback=traceback)]
            case {"type": "end", "truncated": bool(truncated), "time": float(time_s)}:
                return [*[_line(type="stderr", text=_TRUNCATED, timestamp=int(time_s * 1e9))] * truncated, END]
    except (ValueError, OverflowError, RecursionError):
        pass
    raise BerthError("The sandbox's guest gave an answer that makes no sense.")


def _result(formats: dict[str, Any]) -> dict[str, Any]:
    fields = {_FIELDS[kind]: value for kind, value in formats.items() if kind in _FIELDS}
    if isinstance(text := fields.get("text"), str) and len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        fields["text"] = text[1:-1]  # As E2B shows a string.
    return fields | {"extra": {kind: value for kind, value in formats.items() if kind not in _FIELDS}}


def _line(**event: object) -> bytes:
    return json.dumps(event, separators=(",", ":"), allow_nan=False).encode() + b"\n"
