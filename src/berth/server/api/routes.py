"""The table of all routes that take a token. `route` says how a line of it is read.

Before it come the few functions for a request or a response that has another shape than its operation's signature.
"""

from functools import partial
from typing import Any, cast

from aiohttp import WSMsgType, web
from msgspec import Struct

from berth.model.api.access import NewToken, TokenRequest
from berth.model.api.status import Applied, Object
from berth.model.errors import Invalid
from berth.model.link.messages import MAX_FRAME_BYTES
from berth.model.names import Key
from berth.server.api.responses import BYTES, JSON, JSON_LINES
from berth.server.api.route import Route, bearer_token
from berth.server.auth.grants import Grant
from berth.server.metrics import scrape
from berth.server.operations import agents, workloads
from berth.server.operations.actors import alarms, code, commands, files, lifecycle, outbound, rollouts, usage
from berth.server.operations.actors import watches as file_watches
from berth.server.operations.base import Chunks, Context
from berth.server.operations.builds import requests as builds
from berth.server.operations.cluster import backups, consistency, nodes, overview, status, tokens
from berth.server.operations.cluster.usage import get_usage
from berth.server.operations.objects import changes, logs, reading, waits, watches
from berth.server.operations.volumes import files as volume_files
from berth.server.operations.volumes import recovery
from berth.snapshots import transfer_format

METRICS_PATH = "/metrics"

_TAR, _SNAPSHOT = "application/x-tar", transfer_format.CONTENT_TYPE
_ACTOR, _STREAM = "/v1/actors/{name}", "/v1/streams/{name}"
_BUILD = "/v1/images/{name}/builds/{id}"
_VOLUME = "/v1/{kind}/{name}/volume"
_EXECUTION, _CONTEXT = _ACTOR + "/executions/{id}", _ACTOR + "/contexts/{id}"
_COMMAND = _ACTOR + "/commands/{id}"
_guest = partial(Route, sends=JSON, probe_client=True)
_lines = partial(Route, sends=JSON_LINES)


class Documents(Struct):
    items: list[Any]


class Results(Struct):
    items: list[Applied]


class Done(Struct):
    pass


async def _apply(
    context: Context, grant: Grant, body: Documents, *, dry_run: bool = False, create_only: bool = False
) -> Results:
    return Results(await changes.apply(context, grant, body.items, dry_run=dry_run, create_only=create_only))


def _start_command(
    context: Context, grant: Grant, key: Key, body: dict[str, Any], *, keep_awake: bool = False
) -> Chunks:
    """Run a command in an actor, and stream its output. With `keepAwake` the actor stays awake until it exits."""
    if keep_awake and not (isinstance(command := body.get("id"), str) and 0 < len(command) <= 256):
        raise Invalid("keepAwake needs to know the command. Give it an id.")
    return commands.start_command(context, grant, key, cast(commands.CommandSpec, body), keep_awake=keep_awake)


async def _create_token(
    context: Context, grant: Grant, body: TokenRequest, http: web.Request, *, reuse: bool = False
) -> NewToken:
    """Make a token, which only this reply shows. With `reuse`, a caller gets the same one while it lasts."""
    return await tokens.create_token(context, grant, body, seed=(bearer_token(http) or "") if reuse else "")


async def _create_sign_in_code(context: Context, grant: Grant, http: web.Request) -> tokens.SignInCode:
    return await tokens.create_sign_in_code(context, grant, bearer_token(http) or "")


async def _put_snapshot(context: Context, grant: Grant, snapshot: str, http: web.Request) -> dict[str, str]:
    await agents.put_snapshot(context, grant, snapshot, http.content.readexactly)
    return {"id": snapshot}


async def _link(
    context: Context, grant: Grant, http: web.Request, *, protocol: int, version: str = "unknown"
) -> web.WebSocketResponse:
    """The WebSocket that an agent keeps open. It takes a node's own credential."""
    serve = agents.link(context, grant, protocol=protocol, version=version)
    socket = web.WebSocketResponse(max_msg_size=MAX_FRAME_BYTES, compress=False, timeout=1)

    async def frames() -> Chunks:
        while (message := await socket.receive()).type is WSMsgType.BINARY:
            yield message.data

    await socket.prepare(http)
    await serve(socket.send_bytes, frames())
    return socket


async def _join_tunnel(context: Context, grant: Grant, ticket_id: str, http: web.Request) -> web.WebSocketResponse:
    """The WebSocket on which a node that was asked to carries requests to actors' guests, one at a time."""
    ticket, transport = agents.join_tunnel(context, grant, ticket_id), http.transport
    await (socket := web.WebSocketResponse(compress=False, timeout=0)).prepare(http)
    await context.tunnels.serve(ticket, socket)
    if transport:
        transport.abort()  # A close frame would queue behind whatever the guest has not read.
    return socket


ROUTES = [
    # Actors.
    Route("POST", _ACTOR + "/suspend", lifecycle.suspend),
    Route("POST", _ACTOR + "/pause", lifecycle.pause),
    Route("POST", _ACTOR + "/resume", lifecycle.resume),
    Route("POST", _ACTOR + "/deadline", lifecycle.set_deadline),
    Route("POST", _ACTOR + "/fork", lifecycle.fork),
    Route("PUT", _ACTOR + "/snapshots/{snapshot}", lifecycle.name_snapshot),
    Route("DELETE", _ACTOR + "/snapshots/{snapshot}", lifecycle.delete_snapshot),
    Route("POST", _ACTOR + "/rollback", lifecycle.rollback),
    Route("POST", _ACTOR + "/keep-awake", lifecycle.keep_awake),
    Route("PUT", _ACTOR + "/outbound", outbound.set_outbound),
    Route("POST", _ACTOR + "/alarms", alarms.set_alarm),
    Route("DELETE", _ACTOR + "/alarms/{alarm}", alarms.cancel_alarm, reply=Done),
    Route("POST", _ACTOR + "/token", lifecycle.actor_token),
    Route("GET", _ACTOR + "/usage", usage.actor_usage),
    _guest("POST", _ACTOR + "/commands", commands.start_command, via=_start_command, sends=BYTES),
    _guest("GET", _ACTOR + "/commands", commands.list_commands),
    _guest("GET", _COMMAND + "/output", commands.command_output, sends=BYTES),
    _guest("GET", _COMMAND + "/wait", commands.wait_for_command),
    _guest("POST", _COMMAND + "/stdin", commands.feed_command, takes=BYTES),
    _guest("POST", _COMMAND + "/signal", commands.signal_command),
    _guest("POST", _COMMAND + "/resize", commands.resize_terminal),
    _guest("POST", _ACTOR + "/executions", code.run_code, sends=JSON_LINES),
    _guest("GET", _EXECUTION, code.follow_execution, sends=JSON_LINES),
    _guest("POST", _EXECUTION + "/interrupt", code.interrupt_execution),
    _guest("GET", _ACTOR + "/contexts", code.list_contexts),
    _guest("POST", _ACTOR + "/contexts", code.create_context),
    _guest("POST", _CONTEXT + "/restart", code.restart_context),
    _guest("DELETE", _CONTEXT, code.remove_context),
    _guest("GET", _ACTOR + "/files", files.read_file, sends=BYTES),
    _guest("GET", _ACTOR + "/files/range", files.read_range, sends=BYTES),
    _guest("PUT", _ACTOR + "/files", files.write_file, takes=BYTES),
    _guest("DELETE", _ACTOR + "/files", files.remove_file),
    _guest("POST", _ACTOR + "/files/move", files.move_file),
    _guest("GET", _ACTOR + "/files/entry", files.describe_file),
    _guest("GET", _ACTOR + "/folders", files.list_folder),
    _guest("PUT", _ACTOR + "/folders", files.make_folder),
    _guest("POST", _ACTOR + "/watches", file_watches.create_watch),
    _guest("GET", _ACTOR + "/watches/{id}", file_watches.read_watch),
    _guest("DELETE", _ACTOR + "/watches/{id}", file_watches.remove_watch),
    _guest("GET", _ACTOR + "/archive", files.read_archive, sends=_TAR),
    _guest("PUT", _ACTOR + "/archive", files.write_archive, takes=_TAR),
    # Images.
    Route("POST", "/v1/images/{name}/builds", builds.create_build),
    Route("PUT", _BUILD + "/files", builds.upload_files, takes=_TAR, sends=JSON, probe_client=True),
    Route("POST", _BUILD + "/start", builds.start_build),
    Route("GET", _BUILD, builds.get_build),
    Route("DELETE", _BUILD, builds.cancel_build, reply=Done),
    Route("POST", _ACTOR + "/save", builds.save_actor),
    # Other workloads.
    Route("POST", "/v1/actortemplates/{name}/restart", rollouts.restart_template),
    Route("POST", "/v1/actortemplates/{name}/undo", rollouts.undo_template),
    Route("POST", "/v1/services/{name}/restart", workloads.restart_service),
    Route("POST", "/v1/services/{name}/scale", workloads.scale),
    Route("POST", "/v1/services/{name}/undo", workloads.undo),
    Route("GET", "/v1/services/{name}/versions", workloads.versions),
    Route("POST", "/v1/services/{name}/token", workloads.service_token),
    Route("POST", _STREAM + "/token", workloads.stream_token),
    Route("POST", _STREAM + "/scale", workloads.scale_stage),
    Route("POST", _STREAM + "/resubmit", workloads.resubmit),
    Route("POST", _STREAM + "/restart", workloads.restart_stream),
    Route("POST", _STREAM + "/undo", workloads.undo_stream),
    Route("GET", _STREAM + "/versions", workloads.stream_versions),
    _lines("GET", _STREAM + "/workers", workloads.discover),
    Route("POST", "/v1/jobs/{name}/suspend", workloads.suspend_job),
    Route("POST", "/v1/jobs/{name}/resume", workloads.resume_job),
    Route("POST", "/v1/queues/{name}/stop", workloads.stop_queue),
    # The cluster.
    Route("GET", "/v1/status", status.status),
    _lines("GET", "/v1/events", status.events),
    Route("GET", "/v1/needs", status.get_needs),
    Route("GET", METRICS_PATH, status.metrics, sends=scrape.CONTENT_TYPE),
    Route("GET", "/v1/overview", overview.overview),
    Route("GET", "/v1/usage", get_usage),
    Route("GET", "/v1/occupancy", nodes.occupancy),
    Route("GET", "/v1/check", consistency.check),
    Route("POST", "/v1/nodes/{name}/cordon", nodes.cordon),
    Route("POST", "/v1/nodes/{name}/uncordon", nodes.uncordon),
    Route("POST", "/v1/nodes/{name}/drain", nodes.drain),
    Route("GET", "/v1/nodes/{name}/tasks", nodes.node_tasks),
    Route("GET", "/v1/backup", backups.get_backup, sends=BYTES),
    Route("GET", "/v1/restore", backups.survey_restore),
    Route("POST", "/v1/restore/confirm", backups.confirm_restore),
    Route("POST", "/v1/tokens", tokens.create_token, via=_create_token),
    Route("GET", "/v1/tokens", tokens.list_tokens),
    Route("POST", "/v1/tokens/reinstate", tokens.reinstate_tokens),
    Route("DELETE", "/v1/tokens/{id}", tokens.revoke_token),
    Route("POST", "/v1/sign-in-codes", tokens.create_sign_in_code, via=_create_sign_in_code),
    Route("GET", "/v1/session", tokens.session),
    # For agents.
    Route("POST", "/v1/join", agents.join),
    Route("POST", "/v1/certificate", agents.renew_certificate),
    Route("POST", "/v1/certificate/router", agents.certify_router),
    Route("GET", "/v1/link", agents.link, via=_link),
    Route("GET", "/v1/tunnels/{id}", agents.join_tunnel, via=_join_tunnel),
    Route("POST", "/v1/snapshots/{id}/packs", agents.find_packs),
    Route("PUT", "/v1/snapshots/{id}", agents.put_snapshot, via=_put_snapshot, takes=_SNAPSHOT),
    Route("GET", "/v1/snapshots/{id}", agents.get_snapshot, sends=_SNAPSHOT),
    Route("POST", "/v1/snapshot-cache", agents.report_cache),
    Route("POST", "/v1/idle-disks", agents.offer_disks, sends=JSON),
    Route("GET", "/v1/attempts/{id}/alarms", alarms.own_alarms),
    Route("POST", "/v1/attempts/{id}/alarms", alarms.set_own_alarm),
    Route("DELETE", "/v1/attempts/{id}/alarms", alarms.cancel_own_alarm, reply=Done),
    # Objects of any kind. They come last, since `{kind}` matches any word.
    Route("POST", "/v1/apply", changes.apply, via=_apply),
    _lines("GET", "/v1/watch/{kind}", watches.watch),
    Route("GET", "/v1/search/{kind}", reading.search),
    Route("GET", "/v1/{kind}", reading.list_objects),
    Route("GET", "/v1/{kind}/{name}", reading.get),
    Route("DELETE", "/v1/{kind}/{name}", changes.delete),
    Route("GET", "/v1/{kind}/{name}/describe", reading.describe),
    Route("GET", "/v1/{kind}/{name}/why", reading.why),
    Route("GET", "/v1/{kind}/{name}/wait", waits.wait, reply=Object | dict[str, None]),
    Route("GET", "/v1/{kind}/{name}/logs", logs.logs, sends=BYTES),
    Route("GET", "/v1/{kind}/{name}/actions", reading.actions),
    Route("POST", "/v1/{kind}/{name}/recover", recovery.recover),
    Route("GET", _VOLUME + "/source", volume_files.find_source),
    Route("GET", _VOLUME + "/folders", volume_files.list_volume_folder),
    Route("GET", _VOLUME + "/files", volume_files.read_volume_file, sends=BYTES, probe_client=True),
    Route("PUT", _VOLUME + "/files", volume_files.write_volume_file, takes=BYTES, sends=JSON, probe_client=True),
    Route("DELETE", _VOLUME + "/files", volume_files.remove_volume_file, sends=JSON),
    Route("PATCH", _VOLUME + "/files", volume_files.change_volume_entry, reply=Done),
    Route("PUT", _VOLUME + "/folders", volume_files.make_volume_folder, reply=Done),
    Route("GET", _VOLUME + "/archive", volume_files.read_volume_archive, sends=_TAR, probe_client=True),
    Route("PUT", _VOLUME + "/archive", volume_files.write_volume_archive, takes=_TAR, sends=JSON, probe_client=True),
]

SUMMARIES = {
    commands.feed_command: "Pass the body to a command's standard input as it comes, and then close that if asked.",
    files.read_file: "The bytes of a file in an actor. A path is percent-encoded bytes, which need not be UTF-8.",
    files.write_file: "Write the body to a file in an actor.",
    files.write_archive: "Unpack the body, a tar archive, in an actor.",
    workloads.discover: "Each stage's started workers, on one line; with `watch`, on another at each change.",
    status.events: "Events, one to a line, oldest first. Those of nodes and pools belong to every namespace.",
    watches.watch: "Objects as they change, one to a line, from a list's revision on.",
}
"""For the OpenAPI document, in place of the docstring, where there is something to say about the encoding."""
