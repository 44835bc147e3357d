"""Backing the cluster up, and putting a restored database in force."""

import asyncio
from contextlib import aclosing, suppress

from berth.core.events import ConfirmAsked
from berth.core.nodes import restoring
from berth.core.records.cluster import SERVER
from berth.core.snapshots.gc import FileRef
from berth.core.volumes import copies
from berth.core.volumes.backups import ANY
from berth.kinds.volume.requests import AllCopiesAsked, KeepCopiesAsked
from berth.model.api.access import Role
from berth.model.api.backups import COPY_WAIT_S, MAX_NAMED, Strays, Survey
from berth.model.attempts import attempt_of
from berth.model.errors import Unavailable
from berth.model.link.calls import Inventory, ListInventory
from berth.model.link.messages import DISK, LOG, SNAPSHOT, Artifact
from berth.server.auth.grants import Grant
from berth.server.backup import create
from berth.server.backup.file_format import Keys
from berth.server.control.loop import ControlLoop
from berth.server.operations.base import Chunks, Context, Seconds, requires
from berth.server.operations.cluster.consistency import kept_files
from berth.system.clock import epoch_now, new_id, uptime

_TIMER_SLACK_S, _POLL_S = 0.01, 0.1


@requires(Role.ADMIN, cluster_wide=True)
async def get_backup(
    context: Context,
    grant: Grant,
    *,
    without_keys: bool = False,
    without_snapshots: bool = False,
    wait_s: Seconds = COPY_WAIT_S,
) -> Chunks:
    """A backup of the whole cluster, for `berth restore`. Whoever has one with its keys has the cluster.

    It first waits up to `wait` seconds for fresh copies of the volumes.
    """
    control, backup = context.control, new_id()

    def keep_copies(before: str | None) -> None:
        if not (without_snapshots or control.cluster.on_hold):
            control.step(KeepCopiesAsked(backup=backup, before=before))

    asked_at = await _copy_volumes(control, wait_s)
    chunks = create.stream(
        control.store.engine,
        context.snapshots.archive,
        Keys(context.keyring.export(), context.authority.export()),
        with_keys=not without_keys,
        with_snapshots=not without_snapshots,
        asked_at=asked_at,
    )
    keep_copies(ANY)
    try:
        await control.committed()
        async with aclosing(chunks):
            first = await anext(chunks)
            keep_copies(new_id())  # No later one is in its tables.
            yield first
            async for chunk in chunks:
                yield chunk
    finally:
        with suppress(Unavailable):
            keep_copies(None)


async def _copy_volumes(control: ControlLoop, wait_s: float) -> float:
    """Have all that are not current copied, and wait a while for that. Returns when it asked."""
    if control.cluster.on_hold or not wait_s:
        return epoch_now()
    await control.submit(AllCopiesAsked())
    asked_at, deadline = control.cluster.now, uptime() + wait_s
    while copies.awaited(control.cluster) and uptime() < deadline:  # noqa: ASYNC110 (each commit would wake it)
        await asyncio.sleep(_POLL_S)
    return asked_at


@requires(Role.ADMIN, cluster_wide=True)
async def survey_restore(context: Context, grant: Grant) -> Survey:
    """What confirming a restore would remove. It first waits out the leases that the earlier server gave."""
    return (await _survey(context, grant))[0]


@requires(Role.ADMIN, cluster_wide=True)
async def confirm_restore(context: Context, grant: Grant) -> Survey:
    """Put a restored database in force, and remove from nodes what it does not know."""
    survey, files = await _survey(context, grant)
    taken_back, revoked, _ = _sort_suspended(context, grant)
    for credential in revoked:
        await context.tokens.revoke(credential.id, grant)
    await context.tokens.reinstate([each.id for each in taken_back if each.node in survey.taken_back], grant)
    await context.control.submit(ConfirmAsked(files, by=grant.who))
    await context.control.committed()
    return survey


def _sort_suspended(context: Context, admin: Grant) -> tuple[list[Grant], list[Grant], list[Grant]]:
    """The credentials of the nodes that wait, those that one of them has heard revoked, and all other tokens."""
    hellos = context.control.cluster.nodes.waiting.values()
    waiting = {(hello.node.name.lower(), hello.node.installation) for hello in hellos}
    heard = {credential for hello in hellos for credential in hello.revoked or ()}
    taken_back, revoked, others = list[Grant](), list[Grant](), list[Grant]()
    for each in (each for each in context.tokens.visible_to(admin) if each.suspended):
        is_waiting = (each.node, each.installation) in waiting
        (revoked if each.node and each.id in heard else taken_back if is_waiting else others).append(each)
    return taken_back, revoked, others


async def _survey(context: Context, grant: Grant) -> tuple[Survey, dict[str, list[Artifact]]]:
    control, archive = context.control, context.snapshots.archive
    restoring.require_restored(control.cluster)
    if control.cluster.on_hold:
        await asyncio.sleep(max(0, restoring.opens_at(control.cluster) - control.cluster.now) + _TIMER_SLACK_S)
    # Records are read a page at a time, and could miss the snapshot of an attempt that ends meanwhile.
    unsettled = set() if control.cluster.on_hold else {*control.cluster.attempts, *control.cluster.files.shared}
    found, owners = await _ask_nodes(context)
    try:
        found[SERVER] = restoring.Found(set(), {Artifact(SNAPSHOT, each) for each in await archive.ids()})
    except OSError as error:
        raise Unavailable(f"{archive.title} cannot be listed: {error}.") from None
    kept, cluster = await kept_files(control), control.cluster
    strays = restoring.unknown(
        cluster, found, (FileRef(holder, each, None) for holder in kept for each in kept[holder])
    )
    files = {holder: sorted(each for each in has.files if each.id not in unsettled) for holder, has in strays.items()}
    shown = []
    for holder, has in strays.items():
        ids = {sort: [each.id for each in files[holder] if each.sort == sort] for sort in (SNAPSHOT, DISK, LOG)}
        if ids := {sort: some for sort, some in ({"task": sorted(has.attempts)} | ids).items() if some}:
            counts, named = {sort: len(ids[sort]) for sort in ids}, {sort: ids[sort][:MAX_NAMED] for sort in ids}
            whose = {each: owner for some in named.values() for each in some if (owner := owners.get(attempt_of(each)))}
            title = f'Node "{holder}"' if holder else archive.title
            shown.append(Strays(holder=title, counts=counts, named=named, owners=whose))
    asked = (each for each in cluster.attempts.values() if cluster.on_hold and each.node in found)
    gone = {str(each.launch.workload) for each in asked if each.id not in found[each.node].attempts}
    away = sorted(cluster.nodes.keys() - found.keys())
    taken_back, revoked, suspended = _sort_suspended(context, grant)
    survey = Survey(
        on_hold=cluster.on_hold,
        strays=shown,
        away=away,
        gone=sorted(gone)[:MAX_NAMED],
        taken_back=sorted(each.node for each in taken_back),
        revoked=sorted(each.node for each in revoked),
        suspended=[each.who for each in suspended],
    )
    return survey, files


async def _ask_nodes(context: Context) -> tuple[dict[str, restoring.Found], dict[str, str]]:
    """What each has, and whose those things are."""
    control, cluster, found, owners = context.control, context.control.cluster, {}, {}

    async def ask(connection: int, name: str, folder: str, reported: list[str]) -> None:
        with suppress(Unavailable):
            inventory = await control.links.ask(name, connection, ListInventory(), Inventory)
            files = {Artifact(LOG, each) for each in inventory.logs} | {
                Artifact(DISK, each) for each in inventory.disks
            }
            if folder != cluster.store_id:
                files |= {Artifact(SNAPSHOT, each) for each in inventory.snapshots}
            found[name] = restoring.Found({*inventory.attempts, *reported}, files)
            owners.update(inventory.owners)

    await asyncio.gather(
        *(ask(at, node.name, node.record.info.snapshot_folder, []) for at, node in cluster.nodes.connections.items()),
        *(
            ask(at, hello.node.name.lower(), hello.node.snapshot_folder, [each.attempt for each in hello.reports])
            for at, hello in cluster.nodes.waiting.items()
        ),
    )
    return found, owners
