"""Changing objects. Each operation records an intent and returns once that is on disk."""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from berth.core.admission.apply import losses
from berth.core.admission.differences import differences
from berth.core.admission.review import Review
from berth.core.engine import Engine
from berth.core.events import ApplyAsked, DeleteAsked
from berth.core.policy.base import policy_for
from berth.core.records.objects import Stored
from berth.core.state.cluster import Cluster
from berth.formats.native import placed, read_documents, write_document
from berth.kinds.actor.spec import Actor
from berth.model.api.access import Role
from berth.model.api.status import Applied, Losses, Object
from berth.model.errors import Conflict, Invalid
from berth.model.names import Key, Kind
from berth.model.spec.manifests import Manifest
from berth.server import turns
from berth.server.auth.grants import Grant
from berth.server.certificates import rotation
from berth.server.operations.base import Context, requires, writes
from berth.server.operations.objects.reading import get_object
from berth.system.cancellation import shielded

DOCUMENTS_READ_AT_ONCE = 10
MAX_DOCUMENTS_OF_A_NAMESPACE = 1000
"""An apply is one step, for which every other namespace waits."""


@requires(Role.EDITOR)
async def apply(
    context: Context, grant: Grant, documents: list[Any], *, dry_run: bool = False, create_only: bool = False
) -> list[Applied]:
    """Create or change objects: all of them, or none."""

    def read() -> list[Manifest]:
        given = read_documents([placed(each, grant.namespace) for each in documents])
        return [context.keyring.encrypt_manifest(manifest) for manifest in given]

    def precondition(cluster: Cluster) -> None:
        if create_only and (taken := [each.key for each in manifests if each.key in cluster.objects]):
            raise Conflict(f"{taken[0]} already exists.")

    if grant.namespace and len(documents) > MAX_DOCUMENTS_OF_A_NAMESPACE:
        most = f"A token for one namespace applies up to {MAX_DOCUMENTS_OF_A_NAMESPACE:,} documents at once"
        raise Invalid(f"{most}. Apply them in parts.", document=MAX_DOCUMENTS_OF_A_NAMESPACE)
    is_long = len(documents) > DOCUMENTS_READ_AT_ONCE
    async with turns.long_work() if is_long else nullcontext():
        # Thousands of documents take long enough to check that heartbeats and requests must go on meanwhile.
        manifests = await asyncio.to_thread(read) if is_long else read()
        return await _apply(context, grant, manifests, precondition, dry_run)


async def _apply(
    context: Context, grant: Grant, manifests: list[Manifest], precondition: Callable[[Cluster], None], dry_run: bool
) -> list[Applied]:
    for manifest in manifests:
        grant.require_write(manifest.key)
        grant.require_powers(manifest)
    await rotation.refuse_unusable(context.control.cluster, context.keyring, manifests)
    event, results = ApplyAsked(manifests, by=grant.who), []

    def review(cluster: Cluster) -> None:
        precondition(cluster)
        reviewed = Review(cluster, manifests)
        for manifest in () if grant.is_cluster_admin else manifests:
            policy_for(cluster, manifest.kind).validate_for_tenant(reviewed, manifest)
        # Whoever can change a task's files or environment can do whatever that task can.
        for key in reviewed.restarted:
            grant.require_powers(cluster.objects[key].manifest)
        for actor in (each for each in manifests if isinstance(each, Actor) and each.spec.env):
            if template := reviewed.new(actor.template_key):
                grant.require_powers(template)
        for manifest, result in zip(manifests, reviewed.results, strict=True):
            if dry_run and (old := cluster.objects.get(manifest.key)):
                result.differences = differences(old.manifest, manifest)
            results.append(result)

    if dry_run:
        await context.control.read(Engine.needs(event), review)
    else:
        await context.control.submit(event, review)
        await context.control.committed()
    return results


async def respecify(context: Context, grant: Grant, key: Key, fields: Callable[[Cluster], dict[str, Any]]) -> Object:
    """Apply an object again with some fields of its spec changed, unless someone else changes it meanwhile.

    It takes what an apply takes: the right to write the object, and every power that its spec uses.
    """
    before, changes = await context.control.read(
        [key], lambda cluster: (cluster.require(Stored, key).manifest, fields(cluster))
    )
    after: Any = replace(before, spec=replace(before.spec, **changes))

    def unchanged_meanwhile(cluster: Cluster) -> None:
        if cluster.require(Stored, key).manifest != before:
            raise Conflict(f"{key} was changed at the same moment. Look at it, and try again.")

    await _apply(context, grant, read_documents([write_document(after)]), unchanged_meanwhile, dry_run=False)
    return await get_object(context, key)


@writes()
async def delete(context: Context, grant: Grant, key: Key, *, force: bool = False, volumes: bool = False) -> Losses:
    """Begin deleting an object. Wait for `deleted` to know that it is gone. `volumes` takes a service's with it."""
    if key.kind is Kind.NODE and key.name == context.own_node:
        raise Conflict(f"{key} is part of this `berth up`. Cordon it, or run `berth server` in its place.")
    # Even if the client goes away, a deleted node must lose its credential.
    return await shielded(_delete(context, DeleteAsked(key, force, volumes, by=grant.who)))


async def _delete(context: Context, event: DeleteAsked) -> Losses:
    lost: list[str] = []
    await context.control.submit(event, lambda cluster: lost.extend(losses(cluster, event)))
    await context.control.committed()
    if event.key.kind is Kind.NODE:
        await context.tokens.mark_node_deleted(event.key.name)
        if node := context.control.cluster.nodes.get(event.key.name):
            # It was quick enough to connect again before its credential had gone.
            await context.control.submit(DeleteAsked(node.key, force=True, by=event.by))
    return Losses(items=lost)
