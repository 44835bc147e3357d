"""Finding, listing, tagging and deleting templates."""

from contextlib import suppress
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct
from msgspec.structs import replace

from berth.core.records.images import ImageRecord
from berth.formats.native import write_document
from berth.kinds.actor.built_in import built_in
from berth.kinds.actor.record import TemplateRecord
from berth.kinds.actor.revisions import revisions
from berth.kinds.actor.spec import ActorTemplate
from berth.model.errors import Conflict, NotFound
from berth.model.names import Key, Kind
from berth.model.quantities import MEMORY, amount
from berth.model.spec.tasks import DEFAULT_DISK
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import template_names as names
from berth.server.e2b.control import snapshots
from berth.server.e2b.credentials import namespace_of
from berth.server.e2b.sandbox import ENVD_VERSION
from berth.server.e2b.template_names import Tagged
from berth.server.e2b.wire import Request, no_content, read_json, read_query
from berth.server.operations.base import Context
from berth.server.operations.builds.workshop import LABEL as BUILD_LABEL
from berth.server.operations.objects import changes

_NO_BUILD = "00000000-0000-0000-0000-000000000000"


class _Assignment(Request):
    target: str
    tags: list[str]


class _Removal(Request):
    name: str
    tags: list[str]


class _Page(Struct, rename="camel"):
    limit: Annotated[int, Meta(ge=1, le=1000)] = 1000
    next_token: str = ""


def require_template(context: Context, grant: Grant, tagged: Tagged) -> ActorTemplate:
    record = context.control.cluster.get(TemplateRecord, key := tagged.key(namespace_of(grant)))
    if template := record.manifest if record and not record.deleting else built_in(key):
        return template
    raise NotFound(f'The template "{tagged.name}" was not found, or has no tag "{tagged.tag}".')


async def find_alias(context: Context, grant: Grant, http: web.Request) -> web.Response:
    tagged = Tagged.parse(text := http.match_info["alias"])
    if ":" in text or not _named(context, grant, tagged.name):
        require_template(context, grant, tagged)
    return json_response({"templateID": tagged.name, "public": False})


async def list_templates(context: Context, grant: Grant, http: web.Request) -> web.Response:
    page, newest = read_query(http, _Page), {_name_of(each): each for each in _all(context, grant)}
    following = sorted(name for name in newest if name > page.next_token)
    reply = json_response([_shown(context, newest[name]) for name in following[: page.limit]])
    if len(following) > page.limit:
        reply.headers["X-Next-Token"] = following[page.limit - 1]
    return reply


async def delete(context: Context, grant: Grant, http: web.Request) -> web.Response:
    """A snapshot, or a template with all its tags and its image. Sandboxes that were made from it run on."""
    if snapshot := await snapshots.look_for(context, grant, http.match_info["id"]):
        await changes.delete(context, grant, snapshot.key)
        return no_content()
    name, namespace = Tagged.parse(http.match_info["id"]).name, namespace_of(grant)
    templates, image = _named(context, grant, name), Key.of(Kind.IMAGE, name, namespace)
    if not (templates or context.control.cluster.get(ImageRecord, image)):
        raise NotFound(f'The template or snapshot "{name}" was not found.')
    for key in (*(each.key for each in templates), image, Key.of(Kind.SECRET, names.secret_for(name), namespace)):
        with suppress(NotFound, Conflict):  # Something else uses the image.
            await changes.delete(context, grant, key)
    return no_content()


async def assign_tags(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked = await read_json(http, _Assignment)
    target, tags = Tagged.parse(asked.target), names.check_tags(asked.tags)
    metadata = (source := require_template(context, grant, target)).metadata

    def copy(tag: str) -> ActorTemplate:
        labels, notes = metadata.labels | {names.LABEL: target.name}, metadata.annotations | {names.TAG: tag}
        its = replace(metadata, name=Tagged(target.name, tag).template, labels=labels, annotations=notes)
        return replace(source, metadata=its)

    await changes.apply(context, grant, [write_document(copy(tag)) for tag in tags])
    return json_response({"tags": tags, "buildID": metadata.annotations.get(names.BUILD, _NO_BUILD)}, 201)


async def remove_tags(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked = await read_json(http, _Removal)
    name, tags = Tagged.parse(asked.name).name, names.check_tags(asked.tags)
    for record in _require_named(context, grant, name):
        if _tag_of(record) in tags:
            await changes.delete(context, grant, record.key)
    return no_content()


async def list_tags(context: Context, grant: Grant, http: web.Request) -> web.Response:
    found = _require_named(context, grant, Tagged.parse(http.match_info["id"]).name)
    moment = context.control.cluster.moment
    return json_response(
        [{"tag": _tag_of(it), "buildID": _build_of(it), "createdAt": moment(it.created_at)} for it in found]
    )


def _all(context: Context, grant: Grant) -> list[TemplateRecord]:
    """The oldest first, without the sandboxes of builds."""
    own = (each for each in context.control.cluster.each(TemplateRecord) if each.key.namespace == grant.namespace)
    lasting = (each for each in own if not (each.deleting or BUILD_LABEL in each.manifest.metadata.labels))
    return sorted(lasting, key=lambda each: each.revision)


def _named(context: Context, grant: Grant, name: str) -> list[TemplateRecord]:
    return [each for each in _all(context, grant) if _name_of(each) == name]


def _require_named(context: Context, grant: Grant, name: str) -> list[TemplateRecord]:
    if found := _named(context, grant, name):
        return found
    raise NotFound(f'The template "{name}" was not found.')


def _name_of(record: TemplateRecord) -> str:
    return record.manifest.metadata.labels.get(names.LABEL, record.key.name)


def _tag_of(record: TemplateRecord) -> str:
    return record.manifest.metadata.annotations.get(names.TAG, names.DEFAULT_TAG)


def _build_of(record: TemplateRecord) -> str:
    return record.manifest.metadata.annotations.get(names.BUILD, _NO_BUILD)


def _shown(context: Context, record: TemplateRecord) -> dict[str, object]:
    cluster, task, name = context.control.cluster, record.manifest.spec.task, _name_of(record)
    revision = revisions(cluster)[record.revision]
    return {
        "templateID": name,
        "buildID": _build_of(record),
        "names": [name],
        "aliases": [name],
        "public": False,
        "cpuCount": 2,
        "memoryMB": amount(MEMORY, task.memory_limit or "0") >> 20,
        "diskSizeMB": amount(MEMORY, task.limits.disk or DEFAULT_DISK) >> 20,
        "createdAt": cluster.moment(record.created_at),
        "updatedAt": cluster.moment(record.created_at),
        "createdBy": None,
        "lastSpawnedAt": None,
        "spawnCount": revision.actors,
        "buildCount": record.generation,
        "envdVersion": ENVD_VERSION,
        "buildStatus": "error" if record.failure else "ready" if revision.proven else "building",
    }
