"""Creating a sandbox, connecting to it and killing it."""

import secrets
from typing import Any
from urllib.parse import urlsplit

import msgspec
from aiohttp import web
from msgspec import field

from berth.model.names import API_VERSION, PYTHON_TEMPLATE, Key, Kind
from berth.net.e2b import domain
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import credentials, sandbox
from berth.server.e2b.credentials import Purpose, namespace_of
from berth.server.e2b.sandbox import Sandbox, find
from berth.server.e2b.wire import Reply, Request, no_content, read_json
from berth.server.operations.actors import lifecycle
from berth.server.operations.base import Context
from berth.server.operations.objects import changes


class NewSandbox(Request, kw_only=True):
    template: str = field(name="templateID")
    timeout: int = 300
    metadata: dict[str, str] = {}
    env_vars: dict[str, str] = {}
    secure: bool = True
    auto_pause: bool = False
    auto_resume: Any = None
    allow_internet_access: bool = field(default=True, name="allow_internet_access")


class Connection(Reply, kw_only=True):
    id: str = field(name="sandboxID")
    template: str = field(name="templateID")
    client: str = field(default="berth", name="clientID")
    envd_version: str = sandbox.ENVD_VERSION
    envd_access_token: str
    traffic_access_token: str
    domain: str


async def create(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked = await read_json(http, NewSandbox)
    key = Key.of(Kind.ACTOR, f"i{secrets.token_hex(12)}", namespace_of(grant))
    annotations = {
        sandbox.METADATA: msgspec.json.encode(asked.metadata).decode(),
        sandbox.ENV: context.keyring.encrypt(key, sandbox.ENV, msgspec.json.encode(asked.env_vars).decode()),
    }
    metadata = {"name": key.name, "namespace": key.namespace, "labels": {sandbox.LABEL: ""}, "annotations": annotations}
    template = PYTHON_TEMPLATE if asked.template == "base" else asked.template
    spec = {"template": template, "lifetime": f"{asked.timeout}s"}
    await changes.apply(
        context, grant, [{"apiVersion": API_VERSION, "kind": "Actor", "metadata": metadata, "spec": spec}]
    )
    await lifecycle.resume(context, grant, key)
    return json_response(await _connection(await find(context, grant, key.name), http), 201)


async def connect(context: Context, grant: Grant, http: web.Request) -> web.Response:
    return json_response(await _connection(await find(context, grant, http.match_info["id"]), http))


async def kill(context: Context, grant: Grant, http: web.Request) -> web.Response:
    await changes.delete(context, grant, (await find(context, grant, http.match_info["id"])).key)
    return no_content()


async def health(context: Context, box: Sandbox, http: web.Request) -> web.Response:
    return no_content()


async def _connection(box: Sandbox, http: web.Request) -> Connection:
    context, grant = box.context, box.grant
    routed = await lifecycle.actor_token(context, grant, box.key)
    return Connection(
        id=box.id,
        template=box.record.manifest.spec.template,
        envd_access_token=credentials.issue(context, grant.id, box.id),
        traffic_access_token=f"{routed.token}.{credentials.issue(context, grant.id, box.id, Purpose.TRAFFIC)}",
        domain=domain(box.key.namespace, http.url.host or "localhost", urlsplit(routed.router or "").port or 0),
    )
