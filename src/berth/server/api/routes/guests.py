"""Commands and files inside an actor. Each request is passed to the actor's guest, through a tunnel of its own."""

import asyncio
import random
import socket
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from string import punctuation
from typing import Any
from urllib.parse import quote, unquote

import msgspec
from aiohttp import web

from berth.core.state.cluster import Cluster
from berth.kinds.actor.commands import require_actor
from berth.kinds.actor.record import ActorRecord
from berth.kinds.actor.revisions import revision_to_run
from berth.model.api.access import Power, Role
from berth.model.api.status import Reason
from berth.model.errors import BerthError, Forbidden, Invalid, NotFound, Unavailable
from berth.model.names import Key, Kind
from berth.model.runtimes import RuntimeName
from berth.model.timeouts import stretched
from berth.net.sockets import keep_alive
from berth.server.api.table import BYTES, JSON, Count, Query, Request, Stream, route
from berth.server.auth.grants import Grant
from berth.server.control import Control
from berth.server.feed import rung
from berth.server.nodes.tunnels import Tunnel
from berth.system.clock import uptime

LISTING_TIMEOUT_S = stretched(10.0)
MAX_LISTING_BYTES = 16 * 2**20
UPLOAD_BYTES = 256 * 1024
RETURN_TIMEOUT_S = stretched(10.0)

_TAR = "application/x-tar"
_COMMANDS = "/v1/actors/{name}/commands"
_OURS = ("namespace", "keepAwake")
_TCP_ESTABLISHED = 1


class _Listed(msgspec.Struct):
    id: str
    running: bool


class _Listing(msgspec.Struct):
    items: list[_Listed]


class StartQuery(Query, frozen=True, kw_only=True):
    keep_awake: bool = False


class OutputQuery(Query, frozen=True, kw_only=True):
    offset: Count | None = None


class StdinQuery(Query, frozen=True, kw_only=True):
    close: bool | None = None


class SignalQuery(Query, frozen=True, kw_only=True):
    name: str | None = None


class ResizeQuery(Query, frozen=True, kw_only=True):
    rows: Count
    cols: Count


class PathQuery(Query, frozen=True, kw_only=True):
    path: str


class RangeQuery(PathQuery, frozen=True, kw_only=True):
    offset: Count
    length: Count


class WriteQuery(PathQuery, frozen=True, kw_only=True):
    mode: str | None = None


class RemoveQuery(PathQuery, frozen=True, kw_only=True):
    recursive: bool | None = None


class FolderQuery(Query, frozen=True, kw_only=True):
    path: str | None = None
    after: str | None = None
    limit: Count | None = None


@route("POST", _COMMANDS, Role.EDITOR, sends=BYTES)
async def start_command(request: Request, query: StartQuery, body: dict[str, Any]) -> Stream:
    """Run a command in an actor, and stream its output. With `keepAwake` the actor stays awake until it exits."""
    vigil = b""
    if query.keep_awake:
        if not (isinstance(command := body.get("id"), str) and 0 < len(command) <= 256):
            raise Invalid("keepAwake needs to know the command. Give it an id.")
        request.grant.require_write(key := request.key(query, Kind.ACTOR))
        request.services.tunnels.note_vigil(key, command)
        vigil = _vigil(command)
    return await _pass_on(request, query, "/commands", BYTES, whole=await request.http.read(), vigil=vigil)


@route("GET", _COMMANDS, Role.EDITOR, sends=JSON)
async def list_commands(request: Request, query: Query) -> Stream:
    """The commands that an actor runs, or has lately run."""
    return await _pass_on(request, query, "/commands", JSON)


@route("GET", _COMMANDS + "/{id}/output", Role.EDITOR, sends=BYTES)
async def command_output(request: Request, query: OutputQuery) -> Stream:
    """A command's output from an offset on, until it exits."""
    return await _pass_on(request, query, _of_command(request, "output"), BYTES)


@route("GET", _COMMANDS + "/{id}/wait", Role.EDITOR, sends=JSON)
async def wait_for_command(request: Request, query: Query) -> Stream:
    """Reply when a command has exited."""
    return await _pass_on(request, query, _of_command(request, "wait"), JSON)


@route("POST", _COMMANDS + "/{id}/stdin", Role.EDITOR, takes=BYTES, sends=JSON)
async def feed_command(request: Request, query: StdinQuery) -> Stream:
    """Pass the body to a command's standard input as it comes, and then close that if asked."""
    return await _pass_on(request, query, _of_command(request, "stdin"), JSON)


@route("POST", _COMMANDS + "/{id}/signal", Role.EDITOR, sends=JSON)
async def signal_command(request: Request, query: SignalQuery) -> Stream:
    """Send a command a signal."""
    return await _pass_on(request, query, _of_command(request, "signal"), JSON)


@route("POST", _COMMANDS + "/{id}/resize", Role.EDITOR, sends=JSON)
async def resize_terminal(request: Request, query: ResizeQuery) -> Stream:
    """Change the size of a command's terminal."""
    return await _pass_on(request, query, _of_command(request, "resize"), JSON)


@route("GET", "/v1/actors/{name}/files", Role.EDITOR, sends=BYTES)
async def read_file(request: Request, query: PathQuery) -> Stream:
    """The bytes of a file in an actor. A path is percent-encoded bytes, which need not be UTF-8."""
    return await _pass_on(request, query, "/files", BYTES)


@route("GET", "/v1/actors/{name}/files/range", Role.EDITOR, sends=BYTES)
async def read_range(request: Request, query: RangeQuery) -> Stream:
    """So many bytes of a file in an actor, from an offset."""
    return await _pass_on(request, query, "/files/range", BYTES)


@route("PUT", "/v1/actors/{name}/files", Role.EDITOR, takes=BYTES, sends=JSON)
async def write_file(request: Request, query: WriteQuery) -> Stream:
    """Write the body to a file in an actor."""
    return await _pass_on(request, query, "/files", JSON)


@route("DELETE", "/v1/actors/{name}/files", Role.EDITOR, sends=JSON)
async def remove_file(request: Request, query: RemoveQuery) -> Stream:
    """Remove a file or a folder in an actor."""
    return await _pass_on(request, query, "/files", JSON)


@route("GET", "/v1/actors/{name}/folders", Role.EDITOR, sends=JSON)
async def list_folder(request: Request, query: FolderQuery) -> Stream:
    """A page of the entries of a folder in an actor."""
    return await _pass_on(request, query, "/folders", JSON)


@route("GET", "/v1/actors/{name}/archive", Role.EDITOR, sends=_TAR)
async def read_archive(request: Request, query: PathQuery) -> Stream:
    """A path in an actor, as a tar archive."""
    return await _pass_on(request, query, "/archive", _TAR)


@route("PUT", "/v1/actors/{name}/archive", Role.EDITOR, takes=_TAR, sends=JSON)
async def write_archive(request: Request, query: PathQuery) -> Stream:
    """Unpack the body, a tar archive, in an actor."""
    return await _pass_on(request, query, "/archive", JSON)


@route("GET", "/v1/tunnels/{id}", Role.AGENT)
async def join_tunnel(request: Request) -> web.WebSocketResponse:
    """The WebSocket on which a node that was asked to carries one request to an actor's guest."""
    return await request.services.tunnels.join(request.http.match_info["id"], request.grant.node, request.http)


async def _pass_on(
    request: Request, query: Query, path: str, content_type: str, whole: bytes | None = None, vigil: bytes = b""
) -> Stream:
    """`whole` is a body that has been read already."""
    key, control, http = request.key(query, Kind.ACTOR), request.control, request.http
    request.grant.require_write(key)
    await _await_a_node(control)
    # Not `preview`, which would wait for other requests' commits. What is read here is only acted on, and not shown.
    actor = next(iter(await control.fetch([key])), None)
    if not isinstance(actor, ActorRecord) or actor.deleting:
        raise NotFound(f"{key} does not exist." if actor is None else f"{key} is being deleted.")
    live = control.cluster.live(actor)
    runtime = live[0].launch.runtime if live else revision_to_run(control.cluster, actor).spec.task.runtime
    _require_power(request.grant, key, runtime)
    node, target = _choose_node(control.cluster, actor), path + _query_for_guest(http, query)

    async def exchange() -> AsyncGenerator[bytes, None]:
        async with request.services.tunnels.open(node, key, vigil, partial(_check_client, request)) as tunnel:
            # The name may be another actor's by now.
            reached = await tunnel.granted()
            if (attempt := control.cluster.attempts.get(reached)) is None or attempt.launch.workload != key:
                raise Unavailable(f"{key} stopped just now. Try again.")
            _require_power(request.grant, key, attempt.launch.runtime)
            sending = asyncio.create_task(_send_request(request, tunnel, target, whole))
            try:
                async with aclosing(tunnel.answer()) as pieces:
                    async for piece in pieces:
                        yield piece
            except NotFound as error:
                raise _with_rollback(error, control.cluster, key) if path.startswith("/commands/") else error from None
            finally:
                sending.cancel()

    return Stream(exchange(), content_type)


def _with_rollback(error: NotFound, cluster: Cluster, key: Key) -> NotFound:
    """A command that passes a limit takes its sandbox with it, and the guest that comes back has never heard of it."""
    actor = cluster.objects.get(key)
    note = actor.note if isinstance(actor, ActorRecord) else None
    if note and note.reason not in (Reason.SUSPEND_FAILED, Reason.NOT_ANSWERING):
        return NotFound(f"{key} has no such command, and was stopped lately ({note.reason}). {note.message}")
    return error


async def renew_vigils(request: Request, key: Key) -> None:
    """After a brief suspend, which cut them, have a node wait again for the commands that kept the actor awake."""
    tunnels = request.services.tunnels
    if not (commands := tunnels.vigils(key)):
        return
    with suppress(BerthError, TimeoutError, msgspec.DecodeError):  # The fork or the snapshot stands all the same.
        running = await _running_commands(request, key)
        for command in commands:
            if command in running:
                await _running_commands(request, key, _vigil(command))
            else:
                tunnels.forget_vigil(key, command)


async def _running_commands(request: Request, key: Key, vigil: bytes = b"") -> set[str]:
    node, listing = _choose_node(request.control.cluster, require_actor(request.control.cluster, key)), b""
    async with request.services.tunnels.open(node, key, vigil, partial(_check_client, request)) as tunnel:
        await tunnel.granted()
        await tunnel.send(_head("GET", "/commands"))
        async with asyncio.timeout(LISTING_TIMEOUT_S), aclosing(tunnel.answer()) as pieces:
            async for piece in pieces:
                if len(listing := listing + piece) > MAX_LISTING_BYTES:
                    break
    return {each.id for each in msgspec.json.decode(listing, type=_Listing).items if each.running}


def _vigil(command: str) -> bytes:
    return _head("GET", f"/commands/{quote(command, safe='')}/wait")


def _require_power(grant: Grant, key: Key, runtime: RuntimeName | None) -> None:
    if runtime is not RuntimeName.GVISOR and Power.PROCESS not in grant.powers:
        raise Forbidden(
            f"{key} is not in a sandbox, so its commands and files are the host's, which this token has no power "
            f"over. Use `runtime: gvisor`, or ask an admin for a token with `--allow {Power.PROCESS}`."
        )


async def _await_a_node(control: Control) -> None:
    """After a restart the API is back a moment before the nodes, and a caller cannot safely repeat every request."""
    nodes, deadline = control.cluster.nodes, uptime() + RETURN_TIMEOUT_S
    if any(node.link for node in nodes.values()):
        return
    with control.feed.bell(None) as bell:
        while nodes and not any(node.link for node in nodes.values()) and await rung(bell, deadline - uptime()):
            nodes = control.cluster.nodes


def _choose_node(cluster: Cluster, actor: ActorRecord) -> str:
    """Any will do, but the one that has the actor, or is likely to get it, saves a hop."""
    likely = [attempt.node for attempt in cluster.live(actor)] + (actor.chosen.nodes if actor.chosen else [])
    for name in likely:
        if (node := cluster.nodes.get(name)) and node.takes_work:
            return name
    if not (connected := [node for node in cluster.nodes.values() if node.link]):
        raise Unavailable(f"No node is connected, so {actor.key} is out of reach. See `berth get nodes`.")
    return random.choice([node for node in connected if node.takes_work] or connected).name


def _of_command(request: Request, verb: str) -> str:
    return f"/commands/{quote(request.http.match_info['id'], safe='', errors='replace')}/{verb}"


def _query_for_guest(http: web.Request, query: Query) -> str:
    """Text goes on as it was spelt, since decoding it would spoil a path that is not UTF-8."""
    pairs = [pair.partition("=") for pair in http.raw_path.partition("?")[2].split("&")]
    spelt = {unquote(name): quote(text, safe=punctuation, errors="surrogateescape") for name, _, text in pairs[::-1]}
    fields = [
        f"{name}={spelt.get(name, '') if isinstance(value, str) else str(value).lower()}"
        for name, value in msgspec.to_builtins(query).items()
        if value is not None and name not in _OURS
    ]
    return f"?{'&'.join(fields)}" if fields else ""


def _head(method: str, target: str, framing: str = "") -> bytes:
    return f"{method} {target} HTTP/1.1\r\nHost: guest\r\nConnection: close\r\n{framing}\r\n".encode()


async def _send_request(request: Request, tunnel: Tunnel, target: str, whole: bytes | None) -> None:
    http = request.http
    if whole is not None or http.method not in ("POST", "PUT") or not http.body_exists:
        await tunnel.send(_head(http.method, target, f"Content-Length: {len(whole or b'')}\r\n") + (whole or b""))
        return
    await tunnel.send(_head(http.method, target, "Transfer-Encoding: chunked\r\n"))
    try:
        while piece := await http.content.read(UPLOAD_BYTES):
            _check_token(request)
            await tunnel.send(b"%x\r\n%b\r\n" % (len(piece), piece))
    except Exception:
        # Whatever broke the body, the guest must not see its end. Losing its connection cancels the handler.
        if http.transport:
            http.transport.abort()
    else:
        await tunnel.send(b"0\r\n\r\n")


def _check_token(request: Request) -> None:
    """A task's token ends with its attempt, and nothing announces that."""
    request.services.tokens.check(request.http.headers.get("Authorization", ""))


def _check_client(request: Request) -> None:
    """A client that has vanished, or has left while it was not being read, would keep the actor awake for ever."""
    _check_token(request)
    if (transport := request.http.transport) and (sock := transport.get_extra_info("socket")):
        with suppress(OSError):
            keep_alive(sock)
            if sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 1)[0] != _TCP_ESTABLISHED:
                transport.abort()
