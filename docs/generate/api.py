"""The page of the HTTP API, from its OpenAPI document."""

import json
from collections.abc import Iterator
from typing import Any

from berth.model.errors import ERRORS_BY_CODE
from berth.server.api.openapi import document

from .markdown import bounded, choices, link, one_line, table

Json = dict[str, Any]

INTRODUCTION = """\
The API speaks JSON, and takes a [token](../operations/security.md#tokens-and-roles) as `Authorization: Bearer TOKEN`.
`/v1/openapi.json` has this page as an OpenAPI 3.1 document. The [Python SDK](sdk.md) is a client of the whole API.

- `{kind}` is a kind's plural in lower case, such as `jobs`.
- Routes about objects take the parameter `namespace`. It defaults to the token's own, or else to `default`.
  `*` means all namespaces.
- Times are in seconds. The `since` of a log counts back from now.
- A change is answered once it is stored, unless its route says that it waits.
- Events, watches and a stream's workers are sent as one JSON value on each line. Blank lines keep the connection alive.
- A watch sends `{type, revision, object}`, where `type` is `CHANGED` or `DELETED`. An object that changes and does not
  match `selector` is sent once as `DELETED`, even if it never matched.
- [The guest](guest.md) describes the bodies of the routes for an actor's commands and files."""

ERRORS = """\
An error is `{"error": {"code", "message", "document", "path"}}`, where the last two locate a fault in an apply. After
`TimedOut` the request still stands. After `Expired`, list again. Only agents get `NodeDeleted`."""

_NO_LIMIT = 2**62
"""The bound of a count that only has to fit the database."""


def render() -> Iterator[str]:
    api = document()
    paths = sorted(api["paths"].items())
    operations = {f"`{method.upper()} {path}`": each for path, item in paths for method, each in sorted(item.items())}
    yield "# HTTP API"
    yield INTRODUCTION
    yield "## Errors"
    yield ERRORS
    statuses = sorted((error.http_status, code) for code, error in ERRORS_BY_CODE.items())
    yield table(("Status", "Code"), ((str(status), f"`{code}`") for status, code in statuses))
    schemas = api["components"]["schemas"]
    yield "## Routes"
    for heading, operation in operations.items():
        yield from _route(heading, operation, schemas)
    yield "## Types"
    yield "An [Object](#object)'s `spec` is as in its [manifest](manifests.md), and its `status` is that of its kind."
    bodies = [_bodies(operation) for operation in operations.values()]
    statuses_of_kinds = [each["then"]["properties"].get("status") for each in schemas["Object"]["allOf"]]
    for name in sorted(set(_structs([bodies, statuses_of_kinds], schemas))):
        yield from _struct(name, schemas)


def _route(heading: str, operation: Json, schemas: Json) -> Iterator[str]:
    yield f"### {heading}"
    yield one_line(f"{operation['summary']} {operation.get('description', 'Needs no token.')}")
    rows = [
        (f"`{each['name']}`", _type(each["schema"], schemas), _default(each["schema"], each["required"]))
        for each in operation["parameters"]
        if each["in"] == "query" and each["name"] != "namespace"
    ]
    yield table(("Parameter", "Type", "Default"), rows)
    yield " ".join(f"{role}: {_body(body, schemas)}." for role, body in _bodies(operation).items())


def _bodies(operation: Json) -> Json:
    bodies = {"Request": operation.get("requestBody"), "Reply": operation["responses"].get("200")}
    return {role: body for role, body in bodies.items() if body}


def _body(body: Json, schemas: Json) -> str:
    schema = body["content"].get("application/json", {}).get("schema")
    return _type(schema, schemas) if schema else choices(body["content"])


def _structs(part: object, schemas: Json) -> Iterator[str]:
    """The names of the structs that a part of the document leads to. Manifests have a page of their own."""
    match part:
        case {"$ref": reference} if "properties" in schemas[name := reference.rpartition("/")[2]]:
            yield name
            yield from _structs(schemas[name]["properties"], schemas)
        case dict() if not _is_manifests(part):
            yield from _structs(list(part.values()), schemas)
        case list():
            for each in part:
                yield from _structs(each, schemas)


def _is_manifests(schema: Json) -> bool:
    return "discriminator" in schema.get("items", {})


def _struct(name: str, schemas: Json) -> Iterator[str]:
    yield f"### {name}"
    yield one_line(schemas[name].get("description"))
    rows = ((f"`{field}`", _type(schema, schemas)) for field, schema in schemas[name]["properties"].items())
    yield table(("Field", "Type"), rows)


def _type(schema: Json, schemas: Json) -> str:
    match schema:
        case {"$ref": reference}:
            name = reference.rpartition("/")[2]
            return link(name) if "properties" in schemas[name] else _type(schemas[name], schemas)
        case {"title": "State" | "Reason" as title}:
            return f"[{title}](conventions.md#{title.lower()}s)"
        case {"items": _} if _is_manifests(schema):
            return "list of [manifests](manifests.md)"
        case {"anyOf": options}:
            return " or ".join(_type(each, schemas) for each in options)
        case {"enum": values}:
            return choices(values)
        case {"items": dict(item)}:
            return f"list of {_type(item, schemas)}"
        case {"additionalProperties": dict(value)}:
            return f"map to {_type(value, schemas)}"
    high = schema.get("maximum")
    name = schema.get("format") or schema.get("type", "any")
    return bounded(name, schema.get("minimum"), None if high == _NO_LIMIT else high)


def _default(schema: Json, required: bool) -> str:
    if required:
        return "required"
    text = json.dumps(schema.get("default", "")).strip('"')
    return text and f"`{text}`"
