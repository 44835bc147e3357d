"""The builds that this server is running, or has lately run. A restart forgets them."""

import asyncio
import logging
import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from berth.model.api.builds import BuildView, LogLine
from berth.model.api.status import State
from berth.model.errors import Conflict, NotFound
from berth.model.names import Key
from berth.server.builds.uploads import Uploads
from berth.system import files
from berth.system.cancellation import TaskSet
from berth.system.clock import uptime

log = logging.getLogger(__name__)

MAX_OPEN, MAX_OPEN_IN_NAMESPACE = 32, 8
MAX_FINISHED = 64
PENDING_S = 15 * 60
"""How long a build waits for its next upload, or its recipe."""
MAX_LINE_CHARS, MAX_LOG_CHARS = 2000, 1 << 20
PAGE_LINES = 100

_LINE_COST_CHARS = 64


@dataclass(kw_only=True, eq=False)
class Build:
    image: Key
    uploads: Uploads
    id: str = field(default_factory=lambda: str(uuid.uuid4()))
    extra: Any = None
    """What its maker wants back when the recipe comes."""
    state: State = State.PENDING
    message: str | None = None
    step: str | None = None
    version: str | None = None
    task: asyncio.Task[None] | None = None
    touched_at: float = field(default_factory=uptime)
    changed: asyncio.Event = field(default_factory=asyncio.Event)
    _lines: list[LogLine] = field(default_factory=list)
    _output_chars: int = 0

    @property
    def is_open(self) -> bool:
        return self.state in (State.PENDING, State.RUNNING)

    def require_pending(self) -> None:
        if self.state is not State.PENDING:
            raise Conflict(f"Build {self.id} has {'begun' if self.is_open else 'ended'}. Make another.")

    def say(self, text: str) -> None:
        self._add(LogLine(datetime.now(UTC), text[:MAX_LINE_CHARS]))

    def output(self, text: str) -> None:
        before, self._output_chars = self._output_chars, self._output_chars + len(text) + _LINE_COST_CHARS
        if self._output_chars <= MAX_LOG_CHARS:
            self._add(LogLine(datetime.now(UTC), text, is_output=True))
        elif before <= MAX_LOG_CHARS:
            self.say("The log is full, so later output is shown only if its step fails.")

    def end(self, failure: str | None) -> None:
        self.state, self.message, self.extra = State.FAILED if failure else State.SUCCEEDED, failure, None
        self.uploads.close()
        self.changed.set()

    def cancel(self, why: str) -> None:
        if self.state is State.PENDING:
            self.end(why)
        elif self.is_open and self.task and not self.message:
            self.message = why
            self.task.cancel()

    def view(self, offset: int = 0) -> BuildView:
        lines = self._lines[offset : offset + PAGE_LINES]
        return BuildView(
            id=self.id,
            image=self.image.name,
            state=self.state,
            message=None if self.is_open else self.message,
            step=self.step,
            version=self.version,
            lines=lines,
            offset=offset + len(lines),
        )

    def _add(self, line: LogLine) -> None:
        self._lines.append(line)
        self.changed.set()


class Builds:
    def __init__(self, folder: Path, require_storage: Callable[[str, int], None] = lambda *_: None) -> None:
        """`require_storage` raises if a namespace has no room for so many bytes of uploads."""
        self._folder, self._tasks, self._require_storage = folder, TaskSet(log), require_storage
        self._all: dict[str, Build] = {}
        files.remove_tree(folder)

    def scratch(self) -> Path:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        return self._folder

    def new_uploads(self, namespace: str) -> Uploads:
        def admit(more_bytes: int) -> None:
            self._require_storage(namespace, self.uploaded_bytes(namespace) + more_bytes)

        admit(0)
        return Uploads(self.scratch(), admit)

    def uploaded_bytes(self, namespace: str) -> int:
        return sum(each.uploads.size_bytes for each in self.open() if each.image.namespace == namespace)

    def create(self, image: Key) -> Build:
        others = self.open()
        if sum(each.image.namespace == image.namespace for each in others) >= MAX_OPEN_IN_NAMESPACE:
            raise Conflict(f'The namespace "{image.namespace}" has {MAX_OPEN_IN_NAMESPACE} builds. Wait for one.')
        if len(others) >= MAX_OPEN:
            raise Conflict(f"The server has {MAX_OPEN} builds. Wait for one.")
        for old in [each for each in self._all.values() if not each.is_open][:-MAX_FINISHED]:
            del self._all[old.id]
        build = Build(image=image, uploads=self.new_uploads(image.namespace))
        self._all[build.id] = build
        return build

    def start(self, build: Build, work: Coroutine[Any, Any, None]) -> None:
        def ended(_: object) -> None:
            if build.is_open:  # It was cancelled before its first step, or after its last.
                build.end(build.message or "The build was stopped.")

        build.state, build.task = State.RUNNING, self._tasks.start(work)
        build.task.add_done_callback(ended)

    def find(self, image: Key, build_id: str) -> Build:
        if (build := self._all.get(build_id)) is None or build.image != image:
            raise NotFound(f'{image} has no build "{build_id[:40]}". A restart of the server ends its builds.')
        return build

    def open(self) -> list[Build]:
        return [each for each in self._all.values() if each.is_open]

    def expire(self) -> None:
        for build in self.open():
            if build.state is State.PENDING and uptime() > build.touched_at + PENDING_S:
                build.end(f"Its client sent nothing for {PENDING_S // 60} minutes.")

    async def close(self) -> None:
        for build in self.open():
            build.cancel("The server was stopped.")
        await self._tasks.close()
