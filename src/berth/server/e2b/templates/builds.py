"""The calls of a build: asking for one, uploading its files, starting it, and following it."""

import re
from contextlib import closing, suppress
from typing import Annotated, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct, field

from berth.kinds.actor.spec import ActorTemplate
from berth.model.api.builds import LogLine
from berth.model.api.status import State
from berth.model.errors import Conflict, Invalid, NotFound
from berth.model.images import BuiltImage
from berth.model.names import API_VERSION, BASE_TEMPLATE, Key, Kind
from berth.model.spec.manifests import Metadata
from berth.net.e2b import API_PATH
from berth.server.api.responses import json_response
from berth.server.api.route import upload
from berth.server.auth.grants import Grant
from berth.server.builds.registry import Build
from berth.server.e2b import credentials
from berth.server.e2b import template_names as names
from berth.server.e2b.control import snapshots
from berth.server.e2b.credentials import Purpose, namespace_of
from berth.server.e2b.route import acting
from berth.server.e2b.template_names import Tagged
from berth.server.e2b.templates import recipes
from berth.server.e2b.templates.catalog import require_template
from berth.server.e2b.wire import Request, read_json, read_query, unsupported
from berth.server.operations.base import Context, Count
from berth.server.operations.builds import requests
from berth.server.operations.builds.copying import archive_of
from berth.server.operations.builds.running import Running
from berth.server.operations.objects import changes

UPLOAD_PATH = "/template-files/{id}/{hash}/{token}"
MIN_BUILD_MEMORY_MB = 4096
"""It is a limit, and reserves nothing."""

_STATUSES = {State.PENDING: "waiting", State.RUNNING: "building", State.SUCCEEDED: "ready", State.FAILED: "error"}


class _Asked(Request):
    name: str | None = None
    alias: str | None = None
    tags: list[str] = []
    cpu_count: Annotated[int, Meta(ge=1, le=4096)] = 2
    memory_mb: Annotated[int, Meta(ge=1, le=2**30)] = field(default=1024, name="memoryMB")
    team_id: str | None = field(default=None, name="teamID")


class _Terms(NamedTuple):
    tags: list[str]
    memory_mb: int


class _Page(Struct, rename="camel"):
    logs_offset: Count = 0


async def create(context: Context, grant: Grant, http: web.Request) -> web.Response:
    asked = await read_json(http, _Asked)
    name, tag = Tagged.parse(text := asked.name or asked.alias or "")
    tags = names.check_tags([*([tag] if ":" in text or not asked.tags else []), *asked.tags])
    if await snapshots.look_for(context, grant, name):
        raise Conflict(f'A snapshot has the name "{name}". Choose another.')
    made = await requests.create_build(context, grant, image := Key.of(Kind.IMAGE, name, namespace_of(grant)))
    context.builds.find(image, made.id).extra = _Terms(tags, asked.memory_mb)
    reply = {"templateID": name, "buildID": made.id, "public": False, "names": [name], "aliases": [name], "tags": tags}
    return json_response(reply, 202)


async def offer_upload(context: Context, grant: Grant, http: web.Request) -> web.Response:
    image = _image(grant, http)
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,128}", digest := http.match_info["hash"]):
        raise Invalid("That is not the hash of some files.")
    _waiting(context, image)
    token = credentials.issue(context, grant.id, f"{image.name}/{digest}", Purpose.UPLOAD)
    path = UPLOAD_PATH.format(id=image.name, hash=digest, token=token)
    scheme = http.headers.get("X-Forwarded-Proto", http.scheme)
    return json_response({"present": False, "url": f"{scheme}://{http.host}{API_PATH}{path}"}, 201)


async def take_upload(context: Context, http: web.Request) -> web.Response:
    """A client sends no key here. Nor does it say which build the files are for, so each that waits gets them."""
    name, digest, token = (http.match_info[part] for part in ("id", "hash", "token"))
    grant = credentials.redeem(context, token, f"{name}/{digest}", Purpose.UPLOAD)
    async with acting(context, grant, http):
        waiting = _waiting(context, image := _image(grant, http))
        if len(waiting) == 1:
            await requests.upload_files(context, grant, image, waiting[0].id, upload(http), name=digest)
            return web.Response()
        with closing(context.builds.new_uploads(image.namespace)) as held:
            members = await held.add(upload(http))
            for build in waiting:
                with suppress(Conflict, NotFound):  # It has begun meanwhile.
                    await requests.upload_files(context, grant, image, build.id, archive_of(held, members), name=digest)
    return web.Response()


def _waiting(context: Context, image: Key) -> list[Build]:
    if found := [each for each in context.builds.open() if each.image == image and each.state is State.PENDING]:
        return found
    raise NotFound(f'No build of the template "{image.name}" is waiting for files.')


async def start(context: Context, grant: Grant, http: web.Request) -> web.Response:
    (build := context.builds.find(_image(grant, http), http.match_info["build"])).require_pending()
    try:
        await _start(context, grant, build, await read_json(http, recipes.Description))
    except (Invalid, NotFound, Conflict) as refusal:  # Its client will not come back to it.
        if build.state is State.PENDING:
            build.cancel(refusal.message)
        raise
    return web.Response(status=202)


async def _start(context: Context, grant: Grant, build: Build, description: recipes.Description) -> None:
    if not isinstance(terms := build.extra, _Terms):
        raise Conflict(f"Build {build.id} was not asked for in E2B's protocol.")
    if bool(description.from_image) == bool(description.from_template):
        raise Invalid("A template is built from an image or from a template. Name one.")
    image = None if description.from_image in recipes.DEFAULT_IMAGES else description.from_image
    like = require_template(context, grant, Tagged.parse(description.from_template or BASE_TEMPLATE)).spec
    if not (like.task.passive and like.task.runtime_can.host_image):
        raise Invalid(f'The template "{description.from_template}" is no passive sandbox, so none can be built on it.')
    translation = recipes.Translation(description, like, image)
    secret = await _store_login(context, grant, build.image, description)

    async def finish(running: Running, built: BuiltImage) -> None:
        spec = translation.template(running.reference(built), built, f"{max(terms.memory_mb, 256)}Mi", secret)
        for tagged in (Tagged(build.image.name, tag) for tag in terms.tags):
            await running.begin_step(f"Starting the template {tagged.name}:{tagged.tag}")
            metadata = Metadata(
                name=tagged.template,
                namespace=build.image.namespace,
                labels={names.LABEL: tagged.name},
                annotations={names.TAG: tagged.tag, names.BUILD: build.id},
            )
            await running.make_template(ActorTemplate(metadata=metadata, spec=spec))

    recipe = translation.recipe(f"{max(terms.memory_mb, MIN_BUILD_MEMORY_MB)}Mi", secret)
    requests.begin(context, grant, build, recipe, finish)


async def _store_login(context: Context, grant: Grant, image: Key, description: recipes.Description) -> str | None:
    """In a Secret, since each node that runs the template pulls its base."""
    match description.from_image_registry:
        case None:
            return None
        case {"type": "registry", "username": str(username), "password": str(password)}:
            metadata = {"name": names.secret_for(image.name), "namespace": image.namespace}
            spec = {"data": {"username": username, "password": password}}
            document = {"apiVersion": API_VERSION, "kind": Kind.SECRET, "metadata": metadata, "spec": spec}
            await changes.apply(context, grant, [document])
            return metadata["name"]
    raise unsupported("logging in to AWS's or Google's registry. Give from_image a username and a password")


async def status(context: Context, grant: Grant, http: web.Request) -> web.Response:
    offset = read_query(http, _Page).logs_offset
    shown = await requests.get_build(context, grant, _image(grant, http), http.match_info["build"], offset=offset)
    reply = {
        "templateID": shown.image,
        "buildID": shown.id,
        "status": _STATUSES[shown.state],
        "logs": [line.text for line in shown.lines],
        "logEntries": list(map(_entry, shown.lines)),
    }
    reason: dict[str, object] = {"message": shown.message, "step": recipes.step_called(shown.step), "logEntries": []}
    return json_response(reply | ({"reason": reason} if shown.message else {}))


def _image(grant: Grant, http: web.Request) -> Key:
    return Key.of(Kind.IMAGE, Tagged.parse(http.match_info["id"]).name, namespace_of(grant))


def _entry(line: LogLine) -> dict[str, object]:
    return {"timestamp": line.time, "level": "info", "message": f"  {line.text}" if line.is_output else line.text}
