"""Changing objects. Each request records an intent and replies once that is on disk."""

import asyncio
from collections.abc import Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from berth.core.admission.differences import differences
from berth.core.admission.review import Review
from berth.core.engine import Engine
from berth.core.events import ApplyAsked, DeleteAsked
from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.formats.native import read_documents, write_document
from berth.model.api.access import Role
from berth.model.api.status import Applied, Object
from berth.model.errors import Conflict
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest
from berth.server.api.routes.objects import get_object
from berth.server.api.table import Query, Request, route
from berth.system.cancellation import shielded

DOCUMENTS_READ_AT_ONCE = 10


class ApplyQuery(Query, frozen=True, kw_only=True):
    dry_run: bool = False
    create_only: bool = False


class Documents(Struct):
    items: list[Any]


class Results(Struct):
    items: list[Applied]


class DeleteQuery(Query, frozen=True, kw_only=True):
    force: bool = False


class Done(Struct):
    pass


@route("POST", "/v1/apply", Role.EDITOR)
async def apply(request: Request, query: ApplyQuery, body: Documents) -> Results:
    """Create or change objects: all of them, or none."""

    def read() -> list[Manifest]:
        return [request.services.sealer.seal_manifest(manifest) for manifest in read_documents(body.items)]

    # Thousands of documents take long enough to check that heartbeats and requests must go on meanwhile.
    manifests = await asyncio.to_thread(read) if len(body.items) > DOCUMENTS_READ_AT_ONCE else read()

    def precondition(cluster: Cluster) -> None:
        if query.create_only and (taken := [each.key for each in manifests if each.key in cluster.objects]):
            raise Conflict(f"{taken[0]} already exists.")

    return Results(await apply_manifests(request, manifests, precondition, dry_run=query.dry_run))


async def apply_manifests(
    request: Request, manifests: list[Manifest], precondition: Callable[[Cluster], None], *, dry_run: bool = False
) -> list[Applied]:
    for manifest in manifests:
        request.grant.require_write(manifest.key)
        request.grant.require_powers(manifest)
    event, results = ApplyAsked(manifests, by=request.grant.who), []

    def review(cluster: Cluster) -> None:
        precondition(cluster)
        reviewed = Review(cluster, manifests)
        # Whoever can change a task's files or environment can do whatever that task can.
        for key in reviewed.restarted:
            request.grant.require_powers(cluster.objects[key].manifest)
        for manifest, result in zip(manifests, reviewed.results, strict=True):
            if dry_run and (old := cluster.objects.get(manifest.key)):
                result.differences = differences(old.manifest, manifest)
            results.append(result)

    if dry_run:
        await request.control.preview(Engine.needs(event), review)
    else:
        await request.control.submit(event, review)
        await request.control.committed()
    return results


async def respecify(request: Request, key: Key, fields: Callable[[Cluster], dict[str, Any]]) -> Object:
    """Apply an object again with some fields of its spec changed, unless someone else changes it meanwhile."""
    before, changes = await request.control.preview(
        [key], lambda cluster: (cluster.require(Stored, key).manifest, fields(cluster))
    )
    after: Any = replace(before, spec=replace(before.spec, **changes))

    def unchanged_meanwhile(cluster: Cluster) -> None:
        if cluster.require(Stored, key).manifest != before:
            raise Conflict(f"{key} was changed at the same moment. Look at it, and try again.")

    await apply_manifests(request, read_documents([write_document(after)]), unchanged_meanwhile)
    return await get_object(request.control, key)


@route("DELETE", "/v1/{kind}/{name}", Role.EDITOR)
async def delete(request: Request, query: DeleteQuery) -> Done:
    """Begin deleting an object. Wait for `deleted` to know that it is gone."""
    key = request.key(query)
    request.grant.require_write(key)
    if key.kind is Kind.NODE and key.name == request.services.own_node:
        raise Conflict(f"{key} is part of this `berth up`. Cordon it, or run `berth server` in its place.")
    # Even if the client goes away, a deleted node must lose its credential.
    await shielded(_delete(request, DeleteAsked(key, query.force, by=request.grant.who)))
    return Done()


async def _delete(request: Request, event: DeleteAsked) -> None:
    await request.control.submit(event)
    await request.control.committed()
    if event.key.kind is Kind.NODE:
        await request.services.tokens.dismiss_node(event.key.name)
        if node := request.control.cluster.nodes.get(event.key.name):
            # It was quick enough to connect again before its credential had gone.
            await request.control.submit(DeleteAsked(node.key, force=True, by=event.by))
