"""A database that has come from a backup. It knows less than its nodes do, so it acts on nothing until it is told to.

Until then the core stands still: it welcomes no node, runs no timer, plans nothing and refuses every change. To a
node that is a server outage, which it knows how to outlast. Confirming ends it, and from then on the nodes that
obeyed the earlier database are taken in as they are, and brought to what this one says.
"""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from berth.core.records.cluster import SERVER, Restoration
from berth.core.snapshots.gc import FileRef
from berth.core.state.cluster import Cluster
from berth.core.state.nodes import Node
from berth.core.state.outcome import HangUp
from berth.model.api.status import show_moment
from berth.model.attempts import Phase, attempt_of, save_number
from berth.model.errors import Conflict, Unavailable
from berth.model.link.messages import LOG, SNAPSHOT, Artifact, Hello, Report
from berth.model.names import Key, Kind


class Found(NamedTuple):
    """What a node, or the server's snapshot store, has."""

    attempts: set[str]
    files: set[Artifact]


def notice(cluster: Cluster) -> str | None:
    """Why nothing happens, if that is so."""
    if not (cluster.on_hold and (restored := cluster.identity.restored)):
        return None
    return (
        f"The database was restored from a backup of {show_moment(restored.backup_at)}. Nodes keep their tasks, and "
        "nothing is started, changed or deleted until an admin runs `berth restore --confirm`."
    )


def opens_at(cluster: Cluster) -> float:
    """By then every lease that the earlier server gave has run out, so no actor unknown here is still serving."""
    return cluster.resumed_at + max([cluster.lease_s, *(node.record.lease_s for node in cluster.nodes.values())])


def note_heard(cluster: Cluster, hello: Hello) -> None:
    """A node that waits sends no heartbeats. It counts as heard from for as long as its connection lasts."""
    if node := cluster.nodes.get(hello.node.name.lower()):
        node.record.heard_at = cluster.now


def unknown(cluster: Cluster, found: Mapping[str, Found], kept: Iterable[FileRef]) -> dict[str, Found]:
    """Of what each holder has, that which dates from before the confirmation and is in no record."""
    restored, known = require_restored(cluster), {(each.node, each.artifact) for each in kept}

    def may_go_on(name: str) -> bool:
        """One that its node has forgotten will commit no snapshot, though it may have left one."""
        if (attempt := cluster.attempts.get(name)) is None:
            return False
        return not cluster.on_hold or attempt.node not in found or name in found[attempt.node].attempts

    reports = {report.attempt: report for hello in cluster.nodes.waiting.values() for report in hello.reports}

    def is_superseded(name: str) -> bool:
        """Of the saves that an attempt has made since the backup, only the one that its node reports is of use."""
        if not (save_number(name) and (report := reports.get(attempt_of(name)))):
            return False
        return name not in (report.save and report.save.snapshot.id, report.snapshot and report.snapshot.id)

    def is_stray(name: str) -> bool:
        predates = restored.confirmed is None or name < restored.confirmed
        unwanted = is_superseded(name) or not may_go_on(attempt_of(name))
        return predates and unwanted and name not in cluster.files.shared

    strays = {}
    for holder, has in found.items():
        node = cluster.nodes.get(holder)
        keeper = SERVER if node and cluster.shares_store(node) else holder
        attempts = set(filter(is_stray, has.attempts))
        files = has.files | {Artifact(LOG, attempt) for attempt in attempts}
        unrecorded = (each for each in files if (keeper if each.sort == SNAPSHOT else holder, each) not in known)
        strays[holder] = Found(attempts, {each for each in unrecorded if is_stray(each.id)})
    return strays


def require_restored(cluster: Cluster) -> Restoration:
    if cluster.identity.restored is None:
        raise Conflict("This database has not come from `berth restore`, so there is nothing to confirm.")
    return cluster.identity.restored


def confirm(cluster: Cluster, strays: Mapping[str, Iterable[Artifact]], by: str | None) -> None:
    """It may be repeated, to remove the files of a node that was away the first time."""
    restored = require_restored(cluster)
    if cluster.on_hold:
        if cluster.now < opens_at(cluster):
            raise Unavailable("A node may still be serving on a lease from the earlier server. Try again shortly.")
        restored.confirmed = cluster.new_id()
        restored.eras = sorted({hello.era for hello in cluster.nodes.waiting.values()})
        cluster.save(cluster.identity)
        for connection, hello in cluster.nodes.waiting.items():
            note_heard(cluster, hello)
            cluster.emit(HangUp(connection))  # Its hello may be old by now.
            words = f"The backup of {show_moment(restored.backup_at)} is in force. What it does not know is removed."
            cluster.record_event(Key.of(Kind.NODE, hello.node.name), "RestoreConfirmed", words, by=by)
        cluster.nodes.waiting = {}
    for holder, artifacts in strays.items():
        for artifact in artifacts:
            cluster.discard(holder, artifact)


def overrules(cluster: Cluster, hello: Hello) -> bool:
    """Whether the node's last orders came from the database that this one has replaced. Ids sort by age."""
    restored = cluster.identity.restored
    return restored is not None and (hello.era < restored.incarnation or hello.era in restored.eras)


def catch_up(cluster: Cluster, node: Node, hello: Hello) -> list[Report]:
    """The node's reports, and what they imply for attempts that went on after the backup."""
    if not overrules(cluster, hello):
        return hello.reports
    reports = {report.attempt: report for report in hello.reports}
    for attempt in node.attempts.values():
        if report := reports.get(attempt.id):
            if report.ticket > attempt.ticket:
                attempt.ticket = report.ticket
                cluster.save(attempt)
        elif attempt.phase is Phase.ASSIGNED:
            # It may have run and been forgotten. Taken as accepted, it is not launched again, and the node ends it.
            reports[attempt.id] = Report(attempt.id, Phase.STARTING)
    return list(reports.values())


def orphans(cluster: Cluster, node: Node, hello: Hello) -> set[str]:
    """The node's tasks from after the backup. They hold room that no record counts, until they have been removed."""
    before = (cluster.identity.restored and cluster.identity.restored.confirmed) or ""
    alive = (report.attempt for report in hello.reports if report.phase is not Phase.ENDED)
    return {attempt for attempt in alive if attempt < before and attempt not in node.attempts}
