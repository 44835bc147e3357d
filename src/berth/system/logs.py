"""A daemon's log, on stderr: one line for each record, as text or as JSON, whatever the record holds."""

import json
import logging
import re
import sys
import traceback
from datetime import UTC, datetime

from berth.model.names import Key

FORMATS = ("text", "json")
LEVELS = ("debug", "info", "warning", "error")
MAX_TEXT_CHARS = 16_000

# Berth's own messages hold no token, but a library may quote a request that it could not read.
_TOKEN = re.compile(r"(berth_(?:[0-9a-f]{12}|task_\w{26}|actor)_|e2b_[0-9a-f]{12})[0-9a-f]+")


def about(key: Key | None = None, **more: str | None) -> dict[str, dict[str, str]]:
    """A record's `extra`: the object that it concerns, and such fields as `attempt` and `node`."""
    fields = {"kind": key.kind, "namespace": key.namespace, "name": key.name} if key else {}
    return {"about": {name: str(value) for name, value in (fields | more).items() if value}}


def configure(form: str = "text", level: str = "info", node: str | None = None) -> None:
    """`node` is the one that this process runs."""
    handler, threshold = logging.StreamHandler(), logging.getLevelNamesMapping()[level.upper()]
    handler.setFormatter(JsonLines(node) if form == "json" else TextLines(node))
    # Below a warning, libraries would log queries and requests, with all that is in them.
    logging.basicConfig(handlers=[handler], level=max(threshold, logging.WARNING))
    logging.getLogger("berth").setLevel(threshold)
    logging.getLogger("asyncio").addFilter(_is_worth_logging)
    logging.captureWarnings(True)
    sys.unraisablehook = _report_unraisable


def _report_unraisable(report: "sys.UnraisableHookArgs") -> None:
    """`ssl` would print a traceback for each client that asks for a host which is not ASCII. It refuses them too."""
    if not (report.exc_type is UnicodeDecodeError and isinstance(report.object, bytes)):
        sys.__unraisablehook__(report)


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """False if uvloop's TLS has itself written to a connection that had just closed, which its user hears of anyway."""
    _, error, trace = record.exc_info or (None, None, None)
    if not (isinstance(error, RuntimeError) and "the handler is closed" in str(error)):
        return True
    return not all(frame.filename.startswith("uvloop/") for frame in traceback.extract_tb(trace))


class _Lines(logging.Formatter):
    def __init__(self, node: str | None = None) -> None:
        super().__init__()
        self._node = node

    def fields(self, record: logging.LogRecord) -> dict[str, str]:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        fields = {
            "time": moment.replace("+00:00", "Z"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": _redacted(record.getMessage())[:MAX_TEXT_CHARS],
            **getattr(record, "about", {}),
        }
        if self._node and record.name.startswith(("berth.agent", "berth.router")):
            fields.setdefault("node", self._node)
        if record.exc_info:
            fields["traceback"] = _redacted(self.formatException(record.exc_info))[-MAX_TEXT_CHARS:]
        return fields


class JsonLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        # All but printable ASCII is escaped, so the line is safe on a terminal too.
        return json.dumps(self.fields(record))


class TextLines(_Lines):
    def format(self, record: logging.LogRecord) -> str:
        fields = self.fields(record)
        line = [fields.pop("time"), fields.pop("level").upper(), fields.pop("message")]
        line += [f"{name}={value}" for name, value in fields.items() if name != "logger"]
        text = " ".join(line)
        return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def _redacted(text: str) -> str:
    return _TOKEN.sub(r"\1(hidden)", text)
