"""Code in an actor's Jupyter kernels. What comes of it is lines of JSON, which `docs/reference/guest.md` describes."""

import json
from typing import Required, TypedDict
from urllib.parse import quote

from msgspec import Struct

from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.operations.actors.guest import GuestRequest, call, extended, stream
from berth.server.operations.base import Chunks, Context, Count, writes


class Setup(TypedDict, total=False):
    """What a context is given once, and again only when it changes."""

    env: dict[str, str]
    code: dict[str, str]
    """By language."""


class ExecutionSpec(TypedDict, total=False):
    """The guest validates it."""

    id: Required[str]
    code: Required[str]
    language: str | None
    context: str | None
    env: dict[str, str]
    timeout: float | None
    setup: Setup


class ContextSpec(TypedDict, total=False):
    """The guest validates it."""

    id: Required[str]
    language: str | None
    cwd: str | None
    env: dict[str, str]


class CodeContext(Struct):
    id: str
    language: str
    cwd: str
    busy: bool


class CodeContexts(Struct):
    items: list[CodeContext]
    cwd: str
    """That of a language's default context."""


@writes(Kind.ACTOR)
def run_code(context: Context, grant: Grant, key: Key, spec: ExecutionSpec) -> Chunks:
    """Run code in a kernel of an actor, and stream what comes of it."""
    return stream(context, grant, key, GuestRequest("POST", extended("/executions"), json.dumps(spec).encode()))


@writes(Kind.ACTOR)
def follow_execution(
    context: Context, grant: Grant, key: Key, execution: str, *, offset: Count | None = None
) -> Chunks:
    """What comes of code that was started before, but for so many lines."""
    return stream(context, grant, key, GuestRequest("GET", extended(f"/executions/{_part(execution)}", offset=offset)))


@writes(Kind.ACTOR)
async def interrupt_execution(context: Context, grant: Grant, key: Key, execution: str) -> None:
    """Interrupt code that runs, or withdraw code that waits."""
    await call(context, grant, key, GuestRequest("POST", extended(f"/executions/{_part(execution)}/interrupt")), object)


@writes(Kind.ACTOR)
async def list_contexts(context: Context, grant: Grant, key: Key) -> CodeContexts:
    """An actor's contexts, each of which is a kernel."""
    return await call(context, grant, key, GuestRequest("GET", extended("/contexts")), CodeContexts)


@writes(Kind.ACTOR)
async def create_context(context: Context, grant: Grant, key: Key, spec: ContextSpec) -> CodeContext:
    """Start a kernel of its own in an actor."""
    request = GuestRequest("POST", extended("/contexts"), json.dumps(spec).encode())
    return await call(context, grant, key, request, CodeContext)


@writes(Kind.ACTOR)
async def restart_context(context: Context, grant: Grant, key: Key, name: str) -> None:
    """Give a context a new kernel, which ends its code and forgets its variables."""
    await call(context, grant, key, GuestRequest("POST", extended(f"/contexts/{_part(name)}/restart")), object)


@writes(Kind.ACTOR)
async def remove_context(context: Context, grant: Grant, key: Key, name: str) -> None:
    """End a context's kernel, and all that it has started."""
    await call(context, grant, key, GuestRequest("DELETE", extended(f"/contexts/{_part(name)}")), object)


def _part(name: str) -> str:
    return quote(name, safe="", errors="replace")
