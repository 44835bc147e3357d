"""One piece of code on its way through a context, and the lines of JSON that say what came of it. It does no I/O."""

from __future__ import annotations

import json
import re
import time

from ..commands import ABANDONED_S
from ..wire import RequestError
from .kernel import Message

MAX_TEXT_BYTES = 8 << 20
"""Of standard output and error together."""
MAX_RESULTS_BYTES = 24 << 20
MAX_LINE_BYTES = 16 << 20
MAX_TRACEBACK_CHARS = 64 << 10
GRACE_S = 5
"""How long code has to obey an interrupt, before its caller is told that it has not. It is then interrupted again."""

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")


class Execution:
    def __init__(self, code: str | None, env: dict[str, str], timeout_s: float | None) -> None:
        """With no code, it only sees to it that the kernel runs."""
        self.code, self.env, self._left_s = code, env, timeout_s
        self.setup: tuple[dict[str, str], str] = ({}, "")
        """Variables and code that its context must have had."""
        self.lines: list[bytes] | None = []
        """None once they are no longer kept."""
        self.size_bytes = 0
        self.refusal: RequestError | None = None
        self.attached = 0
        self.ended = self.interrupted = False
        self._detached_s = self._interrupted_s = 0.0
        self._timed_out = self._failed = self._truncated = False
        self._room_bytes = {"text": MAX_TEXT_BYTES, "results": MAX_RESULTS_BYTES}

    def count_time(self, passed_s: float) -> None:
        self._detached_s = 0 if self.attached else self._detached_s + passed_s
        if self.interrupted:
            self._interrupted_s += passed_s
        elif self._left_s is not None:
            self._left_s -= passed_s
            self._timed_out = self._left_s <= 0
        self.interrupted |= self._timed_out or self._detached_s >= ABANDONED_S
        if self._interrupted_s >= GRACE_S:
            self.fail("StillRunning", "The code runs on although it was interrupted. Wait, or restart its context.")

    @property
    def pause_s(self) -> float | None:
        """How soon its time is up."""
        return None if self.interrupted else self._left_s

    def take(self, message: Message) -> None:
        kind, content = message.kind, message.content
        if content is None:
            self._truncated |= kind != "execute_input"
        elif kind == "stream":
            self.write("stderr" if content.get("name") == "stderr" else "stdout", str(content.get("text", "")))
        elif kind in ("execute_result", "display_data"):
            self._show(content.get("data"), main=kind == "execute_result")
        elif kind == "execute_input":
            self._add(_line({"type": "start", "count": _whole(content.get("execution_count"))}))
        elif kind == "error":
            self._raised(content)

    def take_reply(self, reply: dict[str, object]) -> None:
        """Last, since it travels apart from the output."""
        pages = reply.get("payload")
        for page in pages if isinstance(pages, list) else ():
            self._show(page.get("data") if isinstance(page, dict) else None, main=False)
        if reply.get("status") == "error":
            self._raised(reply)
        elif reply.get("status") != "ok" and self.interrupted:
            self._error("KeyboardInterrupt", "")
        self.end()

    def write(self, stream: str, text: str) -> None:
        room_bytes = self._room_bytes["text"]
        self._truncated |= len(text) > room_bytes
        text = text[:room_bytes]
        while text and len(line := _line({"type": stream, "text": text, "time": time.time()})) > room_bytes:
            text, self._truncated = text[: len(text) // 2], True
            self._room_bytes["text"] = 0  # What follows a gap would mislead.
        if text:
            self._room_bytes["text"] = max(0, self._room_bytes["text"] - len(line))
            self._add(line)

    def _show(self, data: object, *, main: bool) -> None:
        if isinstance(data, dict):
            line = _line({"type": "result", "main": main, "data": data})
            if len(line) > min(self._room_bytes["results"], MAX_LINE_BYTES):
                self._truncated = True
            else:
                self._room_bytes["results"] -= len(line)
                self._add(line)

    def _raised(self, content: dict[str, object]) -> None:
        lines = content.get("traceback")
        traceback = "\n".join(map(str, lines)) if isinstance(lines, list) else ""
        self._error(str(content.get("ename") or "Error"), str(content.get("evalue", "")), _COLOURS.sub("", traceback))

    def _error(self, name: str, value: str, traceback: str = "") -> None:
        """Its value may be as long as a result, since some agents return their answers by raising them."""
        if self._failed:
            return
        self._failed = True
        fields = {"type": "error", "name": name[:256], "traceback": traceback[-MAX_TRACEBACK_CHARS:]}
        while len(line := _line({**fields, "value": value})) > MAX_LINE_BYTES:
            value, self._truncated = value[: len(value) // 2], True
        self._add(line)

    def fail(self, name: str, value: str) -> None:
        self._error(name, value)
        self.end()

    def refuse(self, error: RequestError) -> None:
        self.refusal = error
        self.fail("KernelUnavailable", str(error))

    def end(self) -> None:
        ending = {"timedOut": self._timed_out, "truncated": self._truncated, "time": time.time()}
        self._add(_line({"type": "end", **ending}))
        self.ended, self.code, self.env, self.setup = True, None, {}, ({}, "")

    def _add(self, line: bytes) -> None:
        if self.lines is not None and not self.ended:
            self.lines.append(line)
            self.size_bytes += len(line)


def _whole(value: object) -> int:
    return value if isinstance(value, int) else 0


def _line(event: dict[str, object]) -> bytes:
    return json.dumps(event, separators=(",", ":")).encode() + b"\n"
