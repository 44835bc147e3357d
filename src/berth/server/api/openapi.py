"""The OpenAPI document, generated from the table of routes and their types."""

import re
from functools import cache, reduce
from http import HTTPStatus
from operator import or_
from types import UnionType
from typing import Any, get_args, get_type_hints

import msgspec
from aiohttp import web

from berth.formats.native import applied_kinds, manifest_type
from berth.kinds.catalog import policies
from berth.model.api.status import Status
from berth.model.errors import ERRORS_BY_CODE
from berth.model.names import Kind
from berth.model.version import VERSION
from berth.net.health import LIVE_PATH, READY_PATH, Health
from berth.net.trust import AUTHORITY_PATH
from berth.server.api.responses import JSON, ErrorReply
from berth.server.api.route import Route
from berth.server.api.routes import ROUTES, SUMMARIES

Json = dict[str, Any]

DOCUMENT_PATH = "/v1/openapi.json"
PEM = "application/x-pem-file"

_REFERENCE = "#/components/schemas/{name}"
_NAME = {"type": "string", "pattern": "^[A-Za-z0-9_-]{1,63}$"}
_IN_PATH: dict[str, Json] = {"kind": {"enum": [kind.plural for kind in Kind]}, "snapshot": _NAME}
_MANIFESTS = {kind: manifest_type(kind) for kind in applied_kinds()}
_ANY_MANIFEST = reduce(or_, _MANIFESTS.values())
_SPECS = {kind: get_type_hints(cls)["spec"] for kind, cls in _MANIFESTS.items() if not cls.confidential}
_STATUSES = {kind: its.status_type for kind, its in sorted(policies().items()) if its.status_type is not Status}


@cache
def document() -> Json:
    typed = [each for route in ROUTES for each in (route.body, route.query, _json_reply(route)) if each]
    shapes = [ErrorReply, Health, _ANY_MANIFEST, *_SPECS.values(), *_STATUSES.values()]
    types = list(dict.fromkeys([*shapes, *(choice for each in typed for choice in _choices(each))]))
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))
    components["Documents"]["properties"]["items"]["items"] = schemas[_ANY_MANIFEST]
    components["Object"]["allOf"] = [_of_kind(kind, schemas) for kind in Kind if kind in _SPECS | _STATUSES]
    paths = _open_paths(schemas[Health])
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Berth", "version": VERSION},
        "paths": paths,
        "components": {
            "schemas": components,
            "responses": _error_responses(schemas[ErrorReply]),
            "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"token": []}],
    }


def _json_reply(route: Route) -> Any:
    return None if route.sends or route.reply is web.WebSocketResponse else route.reply


def _choices(annotation: Any) -> tuple[Any, ...]:
    """A route may reply in several shapes. msgspec describes a union only if its members are tagged."""
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _of_kind(kind: Kind, schemas: dict[Any, Json]) -> Json:
    parts = {name: schemas[types[kind]] for name, types in (("spec", _SPECS), ("status", _STATUSES)) if kind in types}
    return {"if": {"properties": {"kind": {"const": kind}}}, "then": {"properties": parts}}


def _reply(description: str, content_type: str, schema: Json | None = None) -> Json:
    return {"description": description, "content": {content_type: {"schema": schema} if schema else {}}}


def _error_responses(schema: Json) -> Json:
    codes: dict[int, list[str]] = {}
    for code, error in ERRORS_BY_CODE.items():
        codes.setdefault(error.http_status, []).append(code)
    texts = {number: f"The error's code is {' or '.join(its)}." for number, its in codes.items()}
    texts[HTTPStatus.INTERNAL_SERVER_ERROR.value] = "The server has a bug."
    return {str(number): _reply(text, JSON, schema) for number, text in sorted(texts.items())}


def _errors(*numbers: int) -> Json:
    return {str(number): {"$ref": f"#/components/responses/{number}"} for number in numbers}


def _open_paths(health: Json) -> Json:
    """Those that take no token, and so are not in the table."""

    def get(name: str, summary: str, responses: Json, *parameters: Json) -> Json:
        operation = {"operationId": name, "summary": summary, "security": [], "parameters": list(parameters)}
        return {"get": operation | {"responses": responses}}

    outcomes = {"200": _reply("Yes.", JSON, health), "503": _reply("No.", JSON, health)}
    one = _in_path("check", {"enum": ["leader", "store", "disk", "restore", "node"]})
    return {
        DOCUMENT_PATH: get("openapi", "This document.", {"200": _reply("Done.", JSON)} | _errors(503)),
        AUTHORITY_PATH: get("authority", "The cluster's CA.", {"200": _reply("Done.", PEM)} | _errors(503)),
        LIVE_PATH: get("live", "Whether this process answers.", {"200": outcomes["200"]}),
        READY_PATH: get("ready", "Whether this server can take work.", outcomes),
        READY_PATH + "/{check}": get("ready_by", "Whether one check passes.", outcomes | _errors(404), one),
    }


def _in_path(name: str, schema: Json) -> Json:
    return {"name": name, "in": "path", "required": True, "schema": schema}


def _operation(route: Route, schemas: dict[Any, Json], components: Json) -> Json:
    def schema_of(annotation: Any) -> Json:
        choices = [schemas[choice] for choice in _choices(annotation)]
        return {"anyOf": choices} if choices[1:] else choices[0]

    parameters = [_in_path(name, _IN_PATH.get(name, {"type": "string"})) for name in re.findall(r"{(\w+)}", route.path)]
    if route.query:
        query = components.pop(route.query.__name__)
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": _never_null(schema)}
            for name, schema in query["properties"].items()
        ]
    if route.reply is web.WebSocketResponse:
        done: Json = {"101": {"description": "It is a WebSocket from here on."}}
    else:
        done = {"200": _reply("Done.", route.sends) if route.sends else _reply("Done.", JSON, schema_of(route.reply))}
    operation = {
        "operationId": route.operation.__name__,
        "summary": SUMMARIES.get(route.operation, route.summary),
        "description": f"Needs the role {route.access.role}.",
        "parameters": parameters,
        "responses": done | _errors(*map(int, _error_responses({}))),
    }
    if route.body:
        operation["requestBody"] = {"required": True, "content": {JSON: {"schema": schema_of(route.body)}}}
    elif route.takes:
        operation["requestBody"] = {"content": {route.takes: {"schema": {"type": "string", "format": "binary"}}}}
    return operation


def _never_null(schema: Json) -> Json:
    """A query string has no null: such a parameter is left out."""
    choices = [each for each in schema.get("anyOf", [schema]) if each != {"type": "null"}]
    rest = {name: value for name, value in schema.items() if name != "anyOf" and value is not None}
    return rest | ({"anyOf": choices} if choices[1:] else choices[0])
