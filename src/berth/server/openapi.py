"""The OpenAPI document, generated from the table of routes and their types."""

import re
from functools import cache
from types import UnionType
from typing import Any, get_args

import msgspec
from aiohttp import web

from berth.model.manifests import Manifest
from berth.model.names import Kind
from berth.server.routes.table import ROUTES, ErrorReply, Route, Stream
from berth.version import VERSION

Json = dict[str, Any]

_REFERENCE = "#/components/schemas/{name}"


@cache
def document() -> Json:
    typed = [each for route in ROUTES for each in (route.body, route.query, route.reply) if _is_json(each)]
    types = list(dict.fromkeys([ErrorReply, Manifest, *(choice for each in typed for choice in _choices(each))]))
    references, components = msgspec.json.schema_components(types, ref_template=_REFERENCE)
    schemas = dict(zip(types, references, strict=True))
    components["Documents"]["properties"]["items"]["items"] = schemas[Manifest]
    paths: Json = {}
    for route in ROUTES:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Berth", "version": VERSION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
        "security": [{"token": []}],
    }


def _is_json(annotation: Any) -> bool:
    return annotation not in (None, Stream, web.WebSocketResponse, web.StreamResponse)


def _choices(annotation: Any) -> tuple[Any, ...]:
    """A route may reply in several shapes. msgspec describes a union only if its members are tagged."""
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def _operation(route: Route, schemas: dict[Any, Json], components: Json) -> Json:
    def content(annotation: Any) -> Json:
        if not _is_json(annotation):
            return {}
        choices = [schemas[choice] for choice in _choices(annotation)]
        return {"content": {"application/json": {"schema": {"anyOf": choices} if choices[1:] else choices[0]}}}

    kinds = {"enum": [kind.plural for kind in Kind]}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": kinds if name == "kind" else {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    if route.query:
        query = components[route.query.__name__]
        parameters += [
            {"name": name, "in": "query", "required": name in query["required"], "schema": schema}
            for name, schema in query["properties"].items()
        ]
    return {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "description": f"Needs the role {route.role}.",
        "parameters": parameters,
        **({"requestBody": content(route.body)} if route.body else {}),
        "responses": {
            "200": {"description": "Done.", **content(route.reply)},
            "default": {"description": "Refused, or failed.", **content(ErrorReply)},
        },
    }
