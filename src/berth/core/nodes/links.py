"""Nodes and their links: who may join, what their messages mean, leases, and the orders that go back."""

from typing import assert_never

from msgspec.structs import replace

from berth.core.nodes import cpu_pools, restoring, vitals
from berth.core.placement.room import Room
from berth.core.policy.base import policy_for
from berth.core.records.attempts import Attempt
from berth.core.records.cluster import NodeRecord
from berth.core.snapshots import replication
from berth.core.state.cluster import Cluster, LeaseOf
from berth.core.state.nodes import Link, Node
from berth.core.state.outcome import HangUp, Send
from berth.core.tenants import quotas
from berth.core.volumes import copies, eviction
from berth.core.workloads import attempts, failed_calls, members, outbound, routing
from berth.model.api.status import Reason, show_moment
from berth.model.attempts import Ending, Phase, save_id
from berth.model.link import messages

ANOTHER_CLUSTER = (
    "This node belongs to another cluster, or the server's database was replaced. Its tasks are left as "
    "they are. Point it at its own server, or give it an empty data folder."
)


def receive(cluster: Cluster, connection: int, frame: messages.NodeFrame) -> None:
    """Only the next frame of a node's current connection counts for anything."""
    node = cluster.nodes.connections.get(connection)
    if node is None or node.link is None:
        if isinstance(frame.message, messages.Hello):
            _greet(cluster, connection, frame.message)
        else:
            cluster.emit(HangUp(connection))
        return
    match node.link.sequencer.admit(frame.seq):
        case messages.Arrival.NEXT:
            node.record.heard_at = cluster.now
            _handle(cluster, node, frame.message)
        case messages.Arrival.GAP:
            disconnect(cluster, node)


def _handle(cluster: Cluster, node: Node, message: messages.FromNode) -> None:
    match message:
        case messages.Heartbeat():
            _record_lease(cluster, node, cluster.lease_s)  # It has been welcomed, so it knows today's.
            renew(cluster, node)
            if message.vitals:
                cluster.tenants.note_logs(node, message.vitals.log_bytes)
            awaited_bytes, log_limits = eviction.awaited_bytes(cluster, node), quotas.log_limits(cluster, node)
            cluster.send(node, messages.Renewed(message.stamp, cluster.now, awaited_bytes, log_limits))
            _take_troubles(cluster, node, message.troubles)
            outbound.take_revision(cluster, node, message.revision)
            if message.vitals:
                vitals.take(cluster, node, message.vitals)
            if node.link and node.link.hosts_sent is not _hosts(cluster):
                cluster.nodes.news_for(node)  # Not at each join, or a thousand nodes would cost a million frames.
        case messages.Reports():
            _take_reports(cluster, node, message.reports)
        case messages.Usage():
            _take_usage(cluster, node, message)
        case messages.Wake():
            routing.take_request(cluster, node, message.host, vouched=message.vouched, stranger=message.stranger)
        case messages.Discarded():
            for artifact in message.artifacts:
                if tombstone := node.tombstones.pop(artifact, None):
                    cluster.erase(tombstone)
        case messages.LayoutApplied():
            assert node.link
            node.link.layout_in_force = message.layout
            cluster.mark_node_changed(node)
        case messages.SitesApplied():
            _take_sites_applied(cluster, node, message.version)
        case messages.ReleasesChanged():
            node.record.info = replace(node.record.info, releases=message.releases)
            _save(cluster, node)
        case messages.CpusDrifted():
            if attempt := node.attempts.get(message.attempt):
                cluster.record_event(attempt.launch.workload, "CpuDrift", message.message, attempt.id)
        case messages.CallFailed():
            failed_calls.take(cluster, message.call)
        case messages.Samples():
            for sample in message.samples:
                if attempt := node.attempts.get(sample.attempt):
                    attempts.take_sample(cluster, attempt, sample)
        case messages.Leaving():
            _set_absence(cluster, node, Ending(Reason.NODE_LEFT, f'Node "{node.name}" was shut down.'))
            copies.ask_on(cluster, node)
            cluster.nodes.news_for(node)
        case messages.VolumesCopied():
            for report in message.reports:
                copies.take_report(cluster, node, report)
        case messages.Hello():
            disconnect(cluster, node)
        case _:
            assert_never(message)


def _greet(cluster: Cluster, connection: int, hello: messages.Hello) -> None:
    node = cluster.nodes.get(hello.node.name.lower())
    if objection := _objection(cluster, node, hello):
        cluster.emit(Send(connection, messages.ServerFrame(1, messages.Rejected(objection))))
        cluster.emit(HangUp(connection))
        return
    if cluster.on_hold:
        cluster.nodes.waiting[connection] = hello
        restoring.note_heard(cluster, hello)
        return
    is_new = node is None
    if node is None:
        node = _register(cluster, hello)
    disconnect(cluster, node)
    node.record.heard_at = cluster.now
    # A node that merely reconnects costs no write, so it keeps its lease even while the store's disk is full.
    if is_new or node.record.absence or node.record.info != hello.node:
        node.record.info, cluster.nodes.hosts = hello.node, None
        cpu_pools.redivide(cluster, [node])
        _set_absence(cluster, node, None)
        cluster.record_event(node.key, "Connected", "The node takes work.")
    _record_lease(cluster, node, max(cluster.lease_s, node.record.lease_s))
    renew(cluster, node)
    ended = {report.attempt for report in hello.reports if report.ending}
    for attempt in list(node.attempts.values()):
        attempt.reconnected = True
        attempts.recover(cluster, attempt, ended=attempt.id in ended)
        cluster.mark_dirty(attempt.launch.workload)
    _take_reports(cluster, node, restoring.catch_up(cluster, node, hello))

    node.link = Link(connection, messages.Sequencer(received=1), hello_stamp=hello.stamp)
    node.link.overruled = restoring.overrules(cluster, hello)
    node.link.orphans = restoring.orphans(cluster, node, hello)
    cluster.nodes.connections[connection] = node
    cluster.review_node(node)
    cluster.nodes.to_tell[node.name] = node
    routing.greet(cluster, node, hello.following)
    members.greet(cluster, node)


def _register(cluster: Cluster, hello: messages.Hello) -> Node:
    """It may have been deleted before, and must bring nothing along."""
    record = NodeRecord(info=hello.node, uid=cluster.new_id(), created_at=cluster.now, heard_at=cluster.now)
    node = cluster.nodes[hello.node.name.lower()] = Node(record)
    for artifact in [each for each, its in cluster.files.outstanding.items() if its.node == node.name]:
        node.tombstones[artifact] = cluster.files.outstanding.pop(artifact)
    for older, sort in messages.OLDER.items():
        unknown_to_it = sort == messages.DISK and hello.node.no_volumes == messages.PREDATES_VOLUMES
        if not (unknown_to_it or (sort == messages.SNAPSHOT and cluster.shares_store(node))):
            cluster.discard(node.name, messages.Artifact(older, record.uid))
    return node


def _objection(cluster: Cluster, node: Node | None, hello: messages.Hello) -> str | None:
    if hello.cluster not in (None, cluster.identity.cluster):
        return ANOTHER_CLUSTER
    excused = cluster.on_hold or restoring.overrules(cluster, hello)
    if not (excused or cluster.identity.has_seen(hello.era, hello.revision)):
        return (
            "The server's database is older than this node's last orders, or is a copy of one that was. Its tasks are "
            "left as they are. Put the newer database back."
        )
    if node and node.record.info.installation != hello.node.installation:
        return f'Another agent has joined as node "{node.name}". Choose another --name, or delete that node first.'
    return None


def _take_reports(cluster: Cluster, node: Node, reports: list[messages.Report]) -> None:
    for report in reports:
        if attempt := node.attempts.get(report.attempt):
            attempts.take_report(cluster, attempt, report)
        elif report.phase is Phase.ENDED and node.link:
            cluster.nodes.tell_of(node, report.attempt)
            if report.attempt in node.link.orphans:
                node.link.orphans.remove(report.attempt)
                cluster.review_node(node)


def _take_troubles(cluster: Cluster, node: Node, troubles: list[messages.NodeProblem]) -> None:
    if node.link and troubles != node.link.troubles:
        for trouble in troubles:
            if trouble not in node.link.troubles:
                cluster.record_event(node.key, "Trouble", trouble.message)
        node.link.troubles = troubles
        cluster.review_data_on(node)
        cluster.mark_changed(node.key)


def _take_sites_applied(cluster: Cluster, node: Node, version: int) -> None:
    assert node.link
    node.link.sites_version = version
    for key in cluster.sites.confirmed(version, cluster.nodes.connections.values()):
        cluster.mark_changed(key)


def _take_usage(cluster: Cluster, node: Node, usage: messages.Usage) -> None:
    idle = set(usage.idle)
    for attempt_id in (*usage.busy, *usage.idle):
        attempt = node.attempts.get(attempt_id)
        if attempt and attempt.pool and attempt.phase is Phase.RUNNING:
            cluster.pools.idle.get(attempt.pool, {}).pop(attempt_id, None)
            if attempt_id in idle:
                cluster.pools.idle[attempt.pool][attempt_id], attempt.idle_since = attempt, cluster.now
                cluster.ledger.mark_dirty(attempt.queue)
                cluster.dirty.schedule = True


def _record_lease(cluster: Cluster, node: Node, lease_s: float) -> None:
    if node.record.lease_s != lease_s:
        node.record.lease_s = lease_s
        cluster.save(node.record)


def renew(cluster: Cluster, node: Node) -> None:
    node.lease_until = cluster.now + node.record.lease_s
    cluster.timers.set(LeaseOf(node.name), node.lease_until)


def expire(cluster: Cluster, node: Node) -> None:
    """Hanging up makes the node say hello again, which is the one way back."""
    disconnect(cluster, node)
    silence = f'Node "{node.name}" has not been heard from since {_last_word(cluster, node)}.'
    if node.record.absence is None:
        _set_absence(cluster, node, Ending(Reason.NODE_LOST, silence))
    for attempt in list(node.attempts.values()):
        attempts.lose(cluster, attempt, Ending(Reason.NODE_LOST, silence))
    for unreplicated in replication.only_on(cluster, node):
        cluster.mark_dirty(unreplicated.owner.key)


def _last_word(cluster: Cluster, node: Node) -> str:
    """A moment, as the sentence is kept. One that came from a backup says nothing of when the node fell silent."""
    if (restored := cluster.identity.restored) and node.record.heard_at <= restored.backup_at:
        return "the database was restored"
    return show_moment(node.record.heard_at + cluster.clock_offset_s)


def expire_absent(cluster: Cluster) -> None:
    """A restore has been confirmed. It has waited out a lease, so a node that was silent throughout gets no other."""
    for node in list(cluster.nodes.values()):
        if node.lease_until > cluster.now >= node.record.heard_at + max(cluster.lease_s, node.record.lease_s):
            node.lease_until = cluster.now
            cluster.timers.set(LeaseOf(node.name), None)
            expire(cluster, node)


def disconnect(cluster: Cluster, node: Node) -> None:
    if node.link is None:
        return
    cluster.emit(HangUp(node.link.connection))
    del cluster.nodes.connections[node.link.connection]
    routing.forget(cluster, node)
    node.link = None
    cluster.nodes.under_pressure.pop(node.name, None)
    cluster.review_node(node)
    for attempt in node.attempts.values():
        if attempt.pool:
            cluster.pools.idle.get(attempt.pool, {}).pop(attempt.id, None)


def _set_absence(cluster: Cluster, node: Node, absence: Ending | None) -> None:
    node.record.absence = absence
    _save(cluster, node)
    if absence:
        cluster.record_event(node.key, absence.reason, absence.message)


def _save(cluster: Cluster, node: Node) -> None:
    cluster.save(node.record)
    cluster.review_node(node)
    for kind in cluster.policies:
        policy_for(cluster, kind).handlers.on_nodes_changed(cluster)


def send_orders(cluster: Cluster) -> None:
    """At the end of a step, tell each node what has changed for it; a new connection is told everything."""
    everyone = cluster.files.retention_changed or cluster.routes.tcp_ports_changed or cluster.sites.news
    for node in (cluster.nodes if everyone else cluster.nodes.to_tell).values():
        if (link := node.link) is None:
            continue
        hello_stamp, link.hello_stamp = link.hello_stamp, None
        news = _changes(cluster, node, link) if hello_stamp is None else _everything(cluster, node, link)
        if (layout := node.cpus.now.layout) != link.layout_sent:
            news, link.layout_sent = replace(news, layout=layout), layout
        if link.hosts_sent is not (hosts := _hosts(cluster)):
            news, link.hosts_sent = replace(news, cluster_hosts=None if hosts == link.hosts_sent else hosts), hosts
        if news.retain is not None:
            link.marks_sent_at, link.knows_marks = news.revision, False
        first, *rest = _in_parts(news)
        if hello_stamp is None:
            cluster.send(node, first)
        else:
            name, now = cluster.identity.cluster, cluster.now
            cluster.send(node, messages.Welcome(name, cluster.lease_s, hello_stamp, first, link.overruled, now))
        for part in rest:
            cluster.send(node, part)
        link.ordered, link.news = {}, messages.Orders(0)
    cluster.nodes.to_tell, cluster.files.retention_changed, cluster.routes.tcp_ports_changed = {}, False, False
    cluster.sites.news = {}


def _in_parts(news: messages.Orders) -> list[messages.Orders]:
    if len(news.orders) < 2:
        return [news]
    parts: list[list[messages.Order]] = [[]]
    size_chars = 0
    for order in sorted(news.orders, key=lambda order: order.launch is not None):
        if size_chars > messages.LAUNCH_CHARS_PER_FRAME:
            parts, size_chars = [*parts, []], 0
        parts[-1].append(order)
        size_chars += order.launch.size_chars if order.launch else 0
    first = replace(news, orders=parts[0], coming=[order.attempt for part in parts[1:] for order in part])
    rest = messages.Orders(news.revision, news.era, volumes_copied=news.volumes_copied)
    return [first, *(replace(rest, orders=part) for part in parts[1:])]


def _changes(cluster: Cluster, node: Node, link: Link) -> messages.Orders:
    return replace(
        link.news,
        revision=cluster.identity.revision,
        era=next(reversed(cluster.identity.eras)),
        orders=[_order(cluster, node.attempts[each]) for each in link.ordered if each in node.attempts],
        settled=[each for each in link.ordered if each not in node.attempts and each not in node.standby],
        standby=[each for each in link.ordered if each in node.standby],
        retain=_retention(cluster) if cluster.files.retention_changed else None,
        tcp_ports=dict(cluster.routes.tcp_ports) if cluster.routes.tcp_ports_changed else None,
        sites=cluster.sites.changes(),
        volumes_copied=node.leaving and copies.may_leave(cluster, node),
    )


def _everything(cluster: Cluster, node: Node, link: Link) -> messages.Orders:
    return messages.Orders(
        revision=cluster.identity.revision,
        era=next(reversed(cluster.identity.eras)),
        orders=[_order(cluster, attempt) for attempt in node.attempts.values()],
        standby=list(node.standby),
        discard=cluster.files.sendable(node.tombstones),
        retain=_retention(cluster),
        upload=[each.saved.snapshot.id for each in replication.only_on(cluster, node)],
        copy_volumes=copies.standing_orders(cluster, node),
        endpoints=link.news.endpoints,
        listings=dict(cluster.routes.directory.listings),
        tcp_ports=dict(cluster.routes.tcp_ports),
        sites=cluster.sites.whole(),
    )


def _order(cluster: Cluster, attempt: Attempt) -> messages.Order:
    return messages.Order(
        attempt=attempt.id,
        want=attempt.want,
        ticket=attempt.ticket,
        launch=attempt.launch if attempt.phase is Phase.ASSIGNED else None,
        withheld=attempt.withheld,
        awake_s=max(0, attempt.awake_until - cluster.now),
        saves=attempt.saves,
        copying=save_id(attempt.id, attempt.saves) in cluster.files.unreplicated,
        next_in_line=attempt.id in cluster.pools.next_in_line,
        only_worker_wanted=attempt.want is messages.Want.EVICT and _frees_enough(cluster, attempt),
        gracefully=attempt.ending is not None and attempt.ending.reason is Reason.RESTARTED,
        outbound=attempt.outbound_change,
        at_once=attempt.volume_given_up or attempt.folder_given_up,
    )


def _frees_enough(cluster: Cluster, victim: Attempt) -> bool:
    """Whether its node has room for another like it even before it is removed. Quota also comes back only then."""
    room, node = Room(cluster), cluster.nodes[victim.node]
    return victim.queue is None and all(room.free(node, each) >= claimed for each, claimed in victim.claims.items())


def _hosts(cluster: Cluster) -> frozenset[str]:
    if cluster.nodes.hosts is None:
        cluster.nodes.hosts = frozenset(peer.host for node in cluster.nodes.values() if (peer := node.record.info.peer))
    return cluster.nodes.hosts


def _retention(cluster: Cluster) -> frozenset[str]:
    return frozenset().union(*cluster.files.retained.values())
