"""`berth check`: compares the records with what the nodes find on their hosts."""

import asyncio
from collections import defaultdict
from collections.abc import Callable, Container, Iterator

from msgspec import Struct

from berth.core.invariants import violations
from berth.core.records.cluster import SERVER
from berth.core.records.objects import Stored
from berth.core.snapshots.gc import FileRef, files_of, files_of_live_work
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.tenants.usage import Recount
from berth.core.workloads import saves
from berth.model.api.access import Role
from berth.model.api.status import Problem
from berth.model.attempts import Phase, attempt_of
from berth.model.errors import Unavailable
from berth.model.link.calls import Inventory, ListInventory
from berth.model.link.messages import DISK, LOG, SNAPSHOT, Artifact
from berth.model.names import Key
from berth.server.auth.grants import Grant
from berth.server.control.loop import ControlLoop
from berth.server.control.tallies import pages
from berth.server.operations.base import Context, requires
from berth.snapshots.archive import Archive

STABLE_PASSES = 3
STABLE_PASSES_WHILE_DELETING = 12
MAX_PASSES = 80
PASS_INTERVAL_S = 0.5
MAX_PROBLEMS = 1000


class Findings(Struct):
    problems: list[Problem]
    unchecked: list[str]
    """Nodes that are out of reach. Their status says so, which is no breach of the promise."""


@requires(Role.VIEWER, cluster_wide=True)
async def check(context: Context, grant: Grant) -> Findings:
    """Compare the records with the hosts."""
    # They cannot be read at one instant, so a problem counts only if every pass finds it.
    control = context.control
    problems, stable = await _find_problems(control, context.snapshots.archive), 0
    for _ in range(MAX_PASSES):
        # Deleting much takes a while. It is a leak only once it has stopped making progress.
        deleting = control.cluster.files.tombstones or any(node.tombstones for node in control.cluster.nodes.values())
        if not problems or stable >= (STABLE_PASSES_WHILE_DELETING if deleting else STABLE_PASSES):
            break
        await asyncio.sleep(PASS_INTERVAL_S)
        again = await _find_problems(control, context.snapshots.archive)
        lasting = {each: problem for each, problem in problems.items() if each in again}
        problems, stable = lasting, 0 if len(lasting) < len(problems) else stable + 1
    if any(problem.promise == "stale" for problem in problems.values()):
        context.snapshots.doubted.set()
    unchecked = [node.name for node in control.cluster.nodes.values() if node.link is None]
    return Findings(list(problems.values())[:MAX_PROBLEMS], unchecked)


async def _find_problems(control: ControlLoop, archive: Archive) -> dict[tuple[str, str], Problem]:
    names = [node.name for node in control.cluster.nodes.values() if node.link]
    inventories = await asyncio.gather(*(control.ask(name, ListInventory(), Inventory) for name in names))
    try:
        stored, audit = {Artifact(SNAPSHOT, each) for each in await archive.ids()}, await archive.audit()
    except OSError as error:
        raise Unavailable(f"{archive.title} cannot be checked: {error}.") from None
    recount = Recount()
    kept, cluster = await kept_files(control, recount.add), control.cluster
    problems = [*violations(cluster), *recount.problems(cluster)]
    for name, inventory in zip(names, inventories, strict=True):
        if node := cluster.nodes.get(name):
            problems += _compare_attempts(node, inventory)
            present = {Artifact(LOG, each) for each in inventory.logs} | {
                Artifact(DISK, each) for each in inventory.disks
            }
            snapshots = {Artifact(SNAPSHOT, each) for each in inventory.snapshots}
            (stored if cluster.shares_store(node) else present).update(snapshots)
            problems += _compare_files(cluster, str(node.key), present, kept[name], node.tombstones)
    # A node that shares the server's folder keeps its own snapshots there too.
    sharing = [node for node in cluster.nodes.values() if cluster.shares_store(node)]
    garbage = {*cluster.files.tombstones, *(artifact for node in sharing for artifact in node.tombstones)}
    problems += _compare_files(cluster, archive.title, stored, kept[SERVER], garbage)
    for pack in audit.unused_packs:
        problems.append(Problem(promise="leaked", subject=archive.title, message=f"{pack} belongs to no snapshot."))
    for snapshot in audit.incomplete:
        owner = str(kept[SERVER].get(Artifact(SNAPSHOT, snapshot)) or archive.title)
        message = f"Some chunks of snapshot {snapshot} are missing. {archive.title} should have them."
        problems.append(Problem(promise="stale", subject=owner, message=message))
    return {(problem.subject, problem.message): problem for problem in problems}


async def kept_files(
    control: ControlLoop, visit: Callable[[list[Stored]], None] = lambda _: None
) -> defaultdict[str, dict[Artifact, Key | None]]:
    """For each holder, the files that it may have, and for those that it must have, whose they are."""
    by_holder: defaultdict[str, dict[Artifact, Key | None]] = defaultdict(dict)

    def add(files: Iterator[FileRef]) -> None:
        for file in files:
            known = by_holder[file.node]
            known[file.artifact] = file.owner if file.needed else known.get(file.artifact)

    async for records in pages(control):
        visit(records)
        for record in records:
            add(files_of(record))
    add(files_of_live_work(control.cluster))
    return by_holder


def _compare_attempts(node: Node, inventory: Inventory) -> Iterator[Problem]:
    subject = str(node.key)
    for trouble in inventory.troubles:
        if trouble.hopeless:
            yield Problem(promise="stuck", subject=subject, message=trouble.message)
    for thing in inventory.unowned:
        yield Problem(promise="leaked", subject=subject, message=f"{thing} belongs to no attempt.")
    for attempt_id in inventory.attempts.keys() - node.attempts.keys():
        holds = ", ".join(inventory.attempts[attempt_id])
        yield Problem(promise="leaked", subject=subject, message=f"Attempt {attempt_id} is over, but has {holds}.")
    for attempt in node.attempts.values():
        subject = str(attempt.launch.workload)
        if attempt.phase is Phase.RUNNING and attempt.id not in inventory.attempts:
            message = f'Attempt {attempt.id} is shown as running, but is not on node "{node.name}".'
            yield Problem(promise="stale", subject=subject, message=message)
        if attempt.phase is Phase.RUNNING and attempt.unresponsive:
            message = f"Attempt {attempt.id} answers no request, and fails its readiness check. See `berth why`."
            yield Problem(promise="stuck", subject=subject, message=message)
        if attempt.phase is Phase.LOST:
            message = f'Node "{node.name}" has not managed to clean up attempt {attempt.id}.'
            yield Problem(promise="stuck", subject=subject, message=message)


def _compare_files(
    cluster: Cluster,
    holder: str,
    present: set[Artifact],
    kept: dict[Artifact, Key | None],
    garbage: Container[Artifact],
) -> Iterator[Problem]:
    for artifact in sorted(each for each in present - kept.keys() if each.id not in cluster.files.withheld):
        attempt = cluster.attempts.get(attempt_of(artifact.id))
        if not (attempt and artifact.id in (attempt.id, saves.unreported(attempt).id)):
            fate = "could not be deleted yet" if artifact in garbage else "belongs to nothing"
            yield Problem(promise="leaked", subject=holder, message=f"The {artifact.sort} {artifact.id} {fate}.")
    for artifact in sorted(kept.keys() - present):
        if owner := kept[artifact]:
            message = f"Its {artifact.sort} {artifact.id} is on record, but is missing. {holder} should have it."
            yield Problem(promise="stale", subject=str(owner), message=message)
