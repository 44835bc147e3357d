"""E2B's volumes, which are Volumes.

A volume has one writer, and its memory is lost if another writes while it sleeps. So it is for one sandbox at a time,
until that is killed. An annotation of the Volume names the last.
"""

from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

from aiohttp import web
from msgspec import field

from berth.core.records.objects import VolumeRecord
from berth.formats.native import write_document
from berth.guest.provisioning import USER_ID
from berth.kinds.actor.record import ActorRecord
from berth.model.errors import BerthError, Conflict, NotFound
from berth.model.names import API_VERSION, Key, Kind, check_name
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b import credentials
from berth.server.e2b.control.settings import Document
from berth.server.e2b.control.turns import turn_at
from berth.server.e2b.credentials import Purpose, namespace_of
from berth.server.e2b.sandbox import START_TIMEOUT_S, Sandbox, present
from berth.server.e2b.wire import Reply, Request, no_content, read_json
from berth.server.operations.base import Context
from berth.server.operations.objects import changes, waits
from berth.server.operations.volumes import files

SIZE = "10Gi"
"""It takes room only as it fills."""

_MOUNTED_BY = "e2b/mounted-by"


class _NewVolume(Request):
    name: str


class _Volume(Reply, omit_defaults=True):
    id: str = field(name="volumeID")
    name: str
    token: str | None = None


async def create(context: Context, grant: Grant, http: web.Request) -> web.Response:
    name = check_name((await read_json(http, _NewVolume)).name)
    key = Key.of(Kind.VOLUME, name, namespace_of(grant))
    metadata, spec = {"name": name, "namespace": key.namespace}, {"size": SIZE, "sparse": True}
    async with turn_at(key):
        document = {"apiVersion": API_VERSION, "kind": Kind.VOLUME, "metadata": metadata, "spec": spec}
        await changes.apply(context, grant, [document], create_only=True)
        try:
            await files.change_volume_entry(context, grant, key, path=files.TOP, uid=USER_ID, gid=USER_ID)
        except BaseException:
            with suppress(BerthError):
                await changes.delete(context, grant, key)
            raise
        return json_response(_shown(context, grant, _named(context, grant, name)), 201)


async def list_volumes(context: Context, grant: Grant, http: web.Request) -> web.Response:
    records = (each for each in context.control.cluster.each(VolumeRecord) if each.key.namespace == grant.namespace)
    shown = [_Volume(_id_of(each), each.manifest.metadata.name) for each in records if each.owner is None]
    await context.control.committed()
    return json_response(shown)


async def get(context: Context, grant: Grant, http: web.Request) -> web.Response:
    return json_response(_shown(context, grant, find(context, grant, http.match_info["id"])))


async def delete(context: Context, grant: Grant, http: web.Request) -> web.Response:
    async with turn_at(find(context, grant, http.match_info["id"]).key):
        await _require_free(context, grant, volume := find(context, grant, http.match_info["id"]))
        await changes.delete(context, grant, volume.key)
    return no_content()


def find(context: Context, grant: Grant, volume_id: str) -> VolumeRecord:
    """An id has its Volume's uid, so a token for one that was deleted does not open another of the same name."""
    with suppress(NotFound):
        if _id_of(volume := _named(context, grant, volume_id.rpartition("-")[0])) == volume_id:
            return volume
    raise NotFound(f'The volume "{volume_id[:100]}" was not found.')


async def user_of(context: Context, grant: Grant, volume: VolumeRecord) -> Sandbox | None:
    """The sandbox that has it mounted. One that is on its way out is waited for."""
    if name := volume.manifest.metadata.annotations.get(_MOUNTED_BY):
        for record in await context.control.fetch([Key.of(Kind.ACTOR, name, volume.key.namespace)]):
            assert isinstance(record, ActorRecord)
            if box := present(context, grant, record):
                return box if any(each.key == f"volume/{volume.key.name}" for each in box.task.volumes) else None
            await waits.wait(context, grant, record.key, goal=waits.DELETED, timeout_s=START_TIMEOUT_S)
    return None


@asynccontextmanager
async def claimed(context: Context, grant: Grant, names: Sequence[str], by: Key) -> AsyncIterator[list[Document]]:
    """The documents that say whose these volumes are, to be applied with that sandbox's."""
    claims = []
    async with AsyncExitStack() as stack:
        for key in sorted({_named(context, grant, name).key for name in names}):
            await stack.enter_async_context(turn_at(key))
            await _require_free(context, grant, volume := _named(context, grant, key.name))
            claims.append(document := write_document(volume.manifest))
            document["metadata"]["annotations"] = volume.manifest.metadata.annotations | {_MOUNTED_BY: by.name}
        yield claims


async def _require_free(context: Context, grant: Grant, volume: VolumeRecord) -> None:
    if box := await user_of(context, grant, volume):
        cause = f'The sandbox "{box.id}" has the volume "{volume.key.name}" mounted'
        raise Conflict(f"{cause}, and in Berth a volume is for one sandbox at a time. Kill that one first.")


def _named(context: Context, grant: Grant, name: str) -> VolumeRecord:
    """A workload's own is none of E2B's business."""
    volume = context.control.cluster.get(VolumeRecord, Key.of(Kind.VOLUME, name, namespace_of(grant)))
    if volume is None or volume.owner:
        raise NotFound(f'The volume "{name[:80]}" was not found.')
    return volume


def _id_of(volume: VolumeRecord) -> str:
    return f"{volume.key.name}-{volume.uid}"


def _shown(context: Context, grant: Grant, volume: VolumeRecord) -> _Volume:
    token = credentials.issue(context, grant.id, _id_of(volume), Purpose.VOLUME)
    return _Volume(_id_of(volume), volume.manifest.metadata.name, token)
