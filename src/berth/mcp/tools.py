"""Sandboxes as tools of the Model Context Protocol. It needs the extra `mcp`, and only `berth mcp` loads it.

Whoever starts the server chooses the namespace and the template, and the model cannot. Every answer is bounded,
since it goes into a model's context.
"""

import base64
import codecs
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import Annotated, Literal

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ImageContent, TextContent, ToolAnnotations
from pydantic import BaseModel, Field

from berth.client import connect_async
from berth.client.actors.actors import AsyncActor, AsyncActors
from berth.client.actors.code import Execution
from berth.client.actors.commands import AsyncCommand
from berth.model.errors import BerthError, Invalid, TimedOut
from berth.model.version import VERSION

OUTPUT_CHARS = 16_000
"""Of each of stdout and stderr: the first quarter and the last three."""
FILE_BYTES = 64_000
MAX_ENTRIES = 500
MAX_IMAGES = 8
MAX_IMAGE_CHARS = 4 << 20
"""In Base64."""

_INSTRUCTIONS = """Each sandbox is a private Linux machine. It keeps its files and running processes between calls
and for as long as it exists, and costs nothing while it is unused. Fork one to try something without risk."""

Encoding = Literal["utf-8", "base64"]
Seconds = Annotated[float, Field(gt=0, le=3600)]


class Sandbox(BaseModel):
    sandbox: str


class Sandboxes(BaseModel):
    sandboxes: list[str]
    truncated: bool


class Outcome(BaseModel):
    command_id: str
    exit_code: int | None = Field(description="Null while it is running.")
    timed_out: bool
    out_of_memory: bool = Field(description="It was killed for lack of memory.")
    stdout: str
    stderr: str
    truncated: bool


class Content(BaseModel):
    content: str
    encoding: Encoding
    next_offset: int | None = Field(description="Where to read on, or null at the end of the file.")


class FolderEntry(BaseModel):
    name: str
    type: str
    size: int


class Folder(BaseModel):
    entries: list[FolderEntry]
    truncated: bool


class Excerpt:
    """The two ends of a text of any length."""

    def __init__(self) -> None:
        self._head = self._tail = ""
        self.left_out = 0

    def add(self, text: str) -> None:
        room = OUTPUT_CHARS // 4 - len(self._head)
        self._head, tail = self._head + text[:room], self._tail + text[room:]
        self._tail = tail[-(OUTPUT_CHARS * 3 // 4) :]
        self.left_out += len(tail) - len(self._tail)

    def __str__(self) -> str:
        return self._head + (f"\n[{self.left_out:,} characters left out]\n" if self.left_out else "") + self._tail


class Tools:
    def __init__(self, namespace: str, template: str, delete_after_idle: str | None) -> None:
        self._namespace, self._template, self._delete_after_idle = namespace, template, delete_after_idle

    def server(self) -> MCPServer:
        server: MCPServer = MCPServer("berth", instructions=_INSTRUCTIONS, version=VERSION, log_level="WARNING")
        for tool in (self.create_sandbox, self.fork_sandbox):
            server.add_tool(tool, annotations=ToolAnnotations(destructive_hint=False))
        for reading in (self.list_sandboxes, self.command_output, self.read_file, self.list_files):
            server.add_tool(reading, annotations=ToolAnnotations(read_only_hint=True))
        for changing in (self.exec, self.kill_command, self.write_file, self.remove_file, self.delete_sandbox):
            server.add_tool(changing)
        server.add_tool(self.run_code, structured_output=False)
        return server

    async def create_sandbox(self, name: str | None = None) -> Sandbox:
        """Make a new sandbox. A name is up to 63 letters, digits, - or _; without one, it gets a new one."""
        async with self._actors() as actors:
            made = await actors.create(
                name, template=self._template, namespace=self._namespace, delete_after_idle=self._delete_after_idle
            )
        return Sandbox(sandbox=made.name)

    async def fork_sandbox(self, sandbox: str, name: str | None = None) -> Sandbox:
        """Make an independent copy of a sandbox, with its files, memory and running processes."""
        async with self._actor(sandbox) as box:
            return Sandbox(sandbox=(await box.fork(name)).name)

    async def list_sandboxes(self) -> Sandboxes:
        """The names of the sandboxes that there are."""
        async with self._actors() as actors:
            names = [each.name for each in await actors.list(namespace=self._namespace)]
        return Sandboxes(sandboxes=names[:MAX_ENTRIES], truncated=len(names) > MAX_ENTRIES)

    async def delete_sandbox(self, sandbox: str) -> str:
        """Delete a sandbox and all that is in it, for good."""
        async with self._actor(sandbox) as box:
            await box.delete()
        return "Deleted."

    async def exec(
        self,
        sandbox: str,
        command: str | list[str],
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        stdin: str | None = None,
        timeout_s: Seconds = 120,
        background: bool = False,
    ) -> Outcome:
        """Run a shell line, or a program with its arguments, and wait for it. The middle of long output is left out.

        It is killed after timeout_s. With background, as for a server, it has no time limit and no stdin, and this
        returns at once with a command_id for command_output.
        """
        out, err = Excerpt(), Excerpt()
        async with self._actor(sandbox) as box:
            if background:
                if stdin is not None:
                    raise Invalid("A background command takes no stdin. Write a file, and redirect from it.")
                return _outcome(await box.start(command, cwd=cwd, env=env), out, err)
            async with box.stream(command, stdin=stdin is not None, cwd=cwd, env=env, timeout_s=timeout_s) as running:
                await running.result(stdin=stdin, on_stdout=out.add, on_stderr=err.add, keep_bytes=0)
        return _outcome(running, out, err)

    async def run_code(
        self, sandbox: str, code: str, language: str = "python", timeout_s: Seconds = 120, restart: bool = False
    ) -> list[TextContent | ImageContent]:
        """Run code as a notebook cell: variables last between calls, the last expression is shown, and so are charts.

        Python takes IPython's syntax, such as `!pip install x`. The language may also be javascript or bash. The code
        is interrupted after timeout_s. With restart, it runs in a new kernel, without the earlier variables.
        """
        async with self._actor(sandbox) as box:
            if restart:
                await box.restart_context(language)
            return _as_content(await box.run_code(code, language=language, timeout_s=timeout_s))

    async def command_output(self, sandbox: str, command_id: str, wait_s: Seconds = 1) -> Outcome:
        """What a background command has written so far. It waits up to wait_s for the command to exit."""
        out, err = Excerpt(), Excerpt()
        async with self._actor(sandbox) as box:
            await box.commands()  # The time that a wake takes is not to be taken from the wait.
            command = box.attach(command_id)
            with suppress(TimedOut):
                await command.result(on_stdout=out.add, on_stderr=err.add, keep_bytes=0, timeout_s=wait_s)
        return _outcome(command, out, err)

    async def kill_command(self, sandbox: str, command_id: str, signal: str = "TERM") -> str:
        """Send a signal, such as TERM or KILL, to a background command."""
        async with self._actor(sandbox) as box:
            await box.attach(command_id).kill(signal)
        return "Sent."

    async def read_file(self, sandbox: str, path: str, offset: Annotated[int, Field(ge=0)] = 0) -> Content:
        """Up to 64,000 bytes of a file, from an offset in bytes. What is not text comes as base64."""
        async with self._actor(sandbox) as box:
            found = await box.read_range(path, offset, FILE_BYTES + 1)
        data, more = found[:FILE_BYTES], len(found) > FILE_BYTES
        encoding: Encoding = "utf-8"
        try:
            # Unless it is the file's last, a character that is cut short is left for the next read.
            content, length = codecs.utf_8_decode(data, "strict", not more)
        except UnicodeError:
            content, length, encoding = base64.b64encode(data).decode(), len(data), "base64"
        return Content(content=content, encoding=encoding, next_offset=offset + length if more else None)

    async def write_file(self, sandbox: str, path: str, content: str, encoding: Encoding = "utf-8") -> str:
        """Make or replace a file, and the folders above it."""
        try:
            data = base64.b64decode(content, validate=True) if encoding == "base64" else content.encode()
        except ValueError as error:
            raise ToolError(f"The content is not {encoding}: {error}.") from None
        async with self._actor(sandbox) as box:
            await box.write_file(path, data)
        return f"Wrote {len(data):,} bytes."

    async def list_files(self, sandbox: str, path: str = ".") -> Folder:
        """The first 500 entries of a folder, by name."""
        async with self._actor(sandbox) as box:
            found = await box.list_files(path, limit=MAX_ENTRIES + 1)
        entries = [FolderEntry(name=_text(each.name)[:255], type=each.type, size=each.size) for each in found]
        return Folder(entries=entries[:MAX_ENTRIES], truncated=len(entries) > MAX_ENTRIES)

    async def remove_file(self, sandbox: str, path: str, recursive: bool = False) -> str:
        """Remove a file or an empty folder; with recursive, any folder."""
        async with self._actor(sandbox) as box:
            await box.remove(path, recursive=recursive)
        return "Removed."

    @asynccontextmanager
    async def _actors(self) -> AsyncIterator[AsyncActors]:
        """A client for each call, so that the tools may be started before Berth is."""
        try:
            async with connect_async() as client:
                yield client.actors
        except BerthError as error:
            raise ToolError(_text(error.message[:OUTPUT_CHARS])) from error

    @asynccontextmanager
    async def _actor(self, name: str) -> AsyncIterator[AsyncActor]:
        async with self._actors() as actors:
            yield actors.named(name, namespace=self._namespace)


def _outcome(command: AsyncCommand, out: Excerpt, err: Excerpt) -> Outcome:
    return Outcome(
        command_id=command.id,
        exit_code=command.exit_code,
        timed_out=command.timed_out,
        out_of_memory=command.out_of_memory,
        stdout=str(out),
        stderr=str(err),
        truncated=bool(out.left_out or err.left_out or command.lost_bytes),
    )


def _as_content(execution: Execution) -> list[TextContent | ImageContent]:
    images: list[ImageContent] = []
    shown = []
    for result in execution.results:
        kind = next((each for each in ("image/png", "image/jpeg") if isinstance(result.formats.get(each), str)), None)
        if kind and len(images) < MAX_IMAGES and len(result.formats[kind]) <= MAX_IMAGE_CHARS:
            images.append(ImageContent(type="image", data="".join(result.formats[kind].split()), mime_type=kind))
        else:
            shown.append(f"{result.text or ''}{' [an image is left out]' * bool(kind)}")
    error = execution.error
    notes = ("It ran out of time." * execution.timed_out, "Some of its output is left out." * execution.truncated)
    parts = {
        "stdout": execution.stdout,
        "stderr": execution.stderr,
        "result": "\n".join(shown),
        "error": f"{error.traceback}\n{error.name}: {error.value}".strip() if error else "",
        "note": " ".join(filter(None, notes)),
    }
    text = "\n".join(f"[{name}]\n{_excerpt(part)}" for name, part in parts.items() if part)
    return [TextContent(type="text", text=_text(text) or "It ran, and printed nothing."), *images]


def _excerpt(text: str) -> Excerpt:
    (excerpt := Excerpt()).add(text)
    return excerpt


def _text(name: str) -> str:
    """A name that is not UTF-8 has no spelling in JSON."""
    return name.encode(errors="replace").decode()
