"""The promise, checked against the fake hosts' truth: at every step, once healed, and once emptied."""

import math
from collections import Counter

from berth.core.invariants import violations
from berth.core.placement.fitting import fits_now
from berth.core.records.cluster import SERVER, Identity, NodeRecord
from berth.core.records.objects import PoolRecord, Stored
from berth.core.snapshots.gc import files_of, files_of_live_work
from berth.core.tenants.usage import Recount
from berth.core.volumes.copies import may_be_written
from berth.kinds.actor.record import ActorRecord, Source, TemplateRecord
from berth.kinds.actor.revisions import revisions
from berth.model.api.status import Reason, State
from berth.model.attempts import Phase, attempt_of
from berth.model.link.messages import SNAPSHOT
from berth.model.names import Key, Kind
from berth.model.quantities import TASKS, amounts
from tests.sim.harness.disks import Auditor


class Referee:
    """Watches a run as it goes."""

    def __init__(self, berth):
        self._berth, self.auditor = berth, Auditor(berth)
        self._last_served = {}
        """By actor: the attempt and the count of its latest request."""
        self._excused = set()
        """Attempts whose work the user has been told is lost."""
        self._promised = {}
        """By actor: the count that it had reached by the `savedAt` that it last showed."""
        self._released_at = {}
        self._counts = {}
        """By attempt: when it reached each count."""
        self._revisions = {}
        """By actor: that of its latest request."""
        self._wipes = set()
        """Pairs of revisions, from and to."""
        self._checked = {}
        self.expects_bugs = False
        self.disowned_nodes = set()
        """Deleted nodes. One that joins again may be given work before it has swept away what it had."""

    def served(self, process):
        key, attempt = process.launch.workload, process.launch.attempt
        if process.launch.service or process.launch.worker:
            assert process.launch.task.command[0] != "hang", "a replica that was never ready took traffic"
            return
        earlier, count = self._last_served.get(key, (None, 0))
        if earlier is not None and attempt < earlier:
            assert attempt in self._excused, f"{key} is served by {attempt} after its successor {earlier}"
            return
        if self._was_rolled_out(process.launch, earlier):
            self.forgive(key)
        elif process.memory != count + 1:
            assert earlier is None or earlier in self._excused, (
                f"{key} went from {count} to {process.memory} unreported"
            )
        if attempt != earlier:
            promised = self._promised.get(key, 0)
            assert process.memory > promised, f"{key} went back to {process.memory - 1}, past its save at {promised}"
        self._last_served[key] = (attempt, process.memory)
        self._counts.setdefault(attempt, []).append((self._berth.world.now, process.memory))

    def _was_rolled_out(self, launch, earlier):
        """It begins afresh on a revision to which a user has asked for actors to be wiped."""
        now = launch.actor.revision, launch.actor.overrides
        before, self._revisions[launch.workload] = self._revisions.get(launch.workload, (None, "")), now
        return launch.attempt != earlier and before != now and (before[0], now[0]) in self._wipes

    def forgive(self, key):
        """The user has chosen to go back."""
        self._last_served.pop(key, None)
        self._release(key)

    def _release(self, key):
        """The user has given up what was saved until now."""
        self._promised.pop(key, None)
        self._released_at[key] = self._berth.world.now

    def committed(self, outcome):
        self.auditor.committed(outcome)
        for event in outcome.events:
            key = Key.of(event.kind, event.name, event.namespace or "")
            assert "Berth could not plan it" not in event.message or self.expects_bugs, event.message
            if event.reason == Reason.VOLUME_CHANGED and event.kind is Kind.ACTOR and ". So it" in event.message:
                self.forgive(key)
            elif event.reason == Reason.ROLLED_BACK:
                self._excused.add(event.attempt)
            elif event.reason == "Recovered":
                self._excused.discard(event.attempt)
            elif event.reason in ("Created", "Deleted", "WentBack", Reason.RESTARTED):
                self.forgive(key)
            elif event.reason == "StartedAfresh":
                self._release(key)
        for row_id, row in outcome.rows.items():
            if isinstance(row, TemplateRecord) and (rollout := row.rollout):
                self._wipes |= {(source, rollout.target) for source, allowed in rollout.sources.items() if allowed}
            if isinstance(row, ActorRecord) and (stored := self._berth.server.stored(row_id)):
                self._note_saved(stored)
                for kept in (each for each in files_of(stored) if each.artifact.sort == SNAPSHOT):
                    holder = self._berth.server if kept.node == SERVER else self._berth.nodes[kept.node].host
                    assert not kept.needed or kept.artifact.id in holder.snapshots, f"{kept} does not exist"

    def _note_saved(self, actor):
        """It goes by the time that is shown, as a user would, and not by what the snapshot holds."""
        if actor.source is not Source.LATEST:
            self._release(actor.key)
        elif (saved := actor.last_stored) and saved.taken_at > self._released_at.get(actor.key, 0):
            counts = self._counts.get(attempt_of(saved.snapshot.id), ())
            reached = max((count for at, count in counts if at <= saved.taken_at), default=0)
            self._promised[actor.key] = max(reached, self._promised.get(actor.key, 0))

    def after_step(self):
        berth = self._berth
        # Nothing but a step changes the server's memory, and nothing but time makes a deadline late.
        if berth.server.engine and self._is_news(berth.server, (berth.server.steps, int(berth.world.now))):
            assert not (problems := list(violations(berth.server.cluster))), problems
        served = Counter(
            host
            for node in berth.nodes.values()
            for attempt, host in (node.router.serving() if node.router else {}).items()
            if node.host.processes[attempt].launch.actor
        )
        assert max(served.values(), default=0) <= 1, f"an actor has two writers: {served}"
        for node in berth.nodes.values():
            if node.name not in self.disowned_nodes and self._is_news(node, (node.host.launches, node.host.layout)):
                _check_host(node)

    def _is_news(self, subject, state):
        before, self._checked[subject] = self._checked.get(subject), state
        return state != before


def _check_host(node):
    # A replica that its node restarted unasked may already have been settled, and be about to be swept.
    counted = [each for name, each in node.host.processes.items() if each.alive and node.host.starts.count(name) == 1]
    used = sum((Counter(_unpooled(each.launch.task) | {TASKS: 1}) for each in counted), Counter())
    assert all(node.info.capacity[resource] >= amount for resource, amount in used.items()), (
        f"{node.name} runs more than it has: {used}"
    )
    gpus = [each.launch.task.env.get("CUDA_VISIBLE_DEVICES") for each in counted]
    assert len(set(filter(None, gpus))) == len(list(filter(None, gpus))), f"{node.name} has given out a GPU twice"
    _check_cpus(node, counted)


def _unpooled(task):
    return {name: each for name, each in amounts(task.resources).items() if name != "cpu" or not task.cpu_pools}


def _check_cpus(node, processes):
    pinnings = [each.launch.pinning for each in processes]
    held = [cpu for pinning in pinnings if pinning for cpu in pinning.held]
    assert len(held) == len(set(held)), f"{node.name} has given out a core twice"
    if any(pinning is None or pinning.whole.shared_millis for pinning in pinnings) and held:
        floating = {*node.host.layout.shared, *node.host.layout.default}
        assert floating, f"{node.name} confines nothing, although {held} are held"
        assert floating.isdisjoint(held), f"{node.name} runs other tasks on {floating}, although {held} are held"


def unsettled(berth):
    """What keeps the cluster from being at rest and true to its hosts. Empty once it has converged."""
    server = berth.server
    if server.engine is None or not server.is_durable():
        return ["the server is down or writing"]
    cluster, found = server.cluster, []
    records = [row for row in map(server.stored, server.rows) if isinstance(row, Stored)]
    kept = [*files_of_live_work(cluster), *(each for record in records for each in files_of(record))]
    for name, node in berth.nodes.items():
        if name not in cluster.nodes or not cluster.nodes[name].takes_work:
            return [f"{name} is not ready"]
        if node.machine is None or node.machine.leaving:
            return [f"{name} is down or leaving, which the server has yet to hear"]
        attempts = cluster.nodes[name].attempts
        found += [f"{each.id} is {each.phase}" for each in attempts.values() if each.phase is not Phase.RUNNING]
        alive = {attempt for attempt, process in node.host.processes.items() if process.alive}
        if (
            not set(attempts)
            == alive
            == set(node.host.processes)
            == set(node.journal) - set(cluster.nodes[name].standby)
        ):
            found.append(f"{name}: records {set(attempts)}, host {node.host.processes}, journal {set(node.journal)}")
        found += [f"{each} is still to be deleted" for each in cluster.nodes[name].tombstones]
        holders = (name, SERVER) if node.host.snapshots is server.snapshots else (name,)
        if stray := node.host.files() - {each.artifact for each in kept if each.node in holders}:
            found.append(f"{name} has files that nothing refers to: {stray}")
        if node.host.layout != cluster.nodes[name].cpus.now.layout:
            found.append(f"{name} has the layout {node.host.layout}, which is not what is shown")
        if node.sites != cluster.sites:
            found.append(f"{name} has the sites {node.sites}, and not {cluster.sites}")
        frozen = {attempt for attempt, process in node.host.processes.items() if process.frozen}
        if frozen != cluster.attempts.frozen & set(attempts):
            found.append(f"{name} has {frozen} frozen, which is not what is shown")
    if stray := set(server.snapshots) - {each.artifact.id for each in kept if each.node == SERVER}:
        found.append(f"the server has snapshots that nothing refers to: {stray}")
    found += [f"snapshot {each} is not copied" for each in cluster.files.unreplicated]
    found += [f"{group.head} waits though it fits" for group in cluster.pending.all() if _could_start(cluster, group)]
    return found + _unexplained(server, records) + _uncopied(berth, records)


def _uncopied(berth, records):
    cluster, stale = berth.server.cluster, berth.referee.auditor.stale_readers()
    found = [f"{key} reads old files, and does not say so" for key in stale if not berth.server.view(key).status.reason]
    for record in records:
        for volume in (each for each in record.volumes if not (each.current or each.missing)):
            if not may_be_written(cluster, volume):
                found.append(f"{record.key} has a volume that is not copied")
    return found


def _could_start(cluster, group):
    account = cluster.ledger.accounts.get(group.request.queue)
    behind = account and account.spec.order == "strict" and len(cluster.pending.in_queue(account.name)) > 1
    return not behind and fits_now(cluster, group.request)


def _unexplained(server, records):
    found, cluster = [], server.cluster
    users = Counter(record.revision for record in records if isinstance(record, ActorRecord))
    if users != Counter({each.id: each.actors for each in revisions(cluster).values()}):
        found.append("the revisions' counts of actors are wrong")
    (recount := Recount()).add(records)
    found += [problem.message for problem in recount.problems(cluster)]
    for record in records:
        status = server.view(record.key).status
        # A service that is partly there for a reason is Starting: it waits for room, or for a probe to pass.
        hindered = record.key.kind in (Kind.SERVICE, Kind.STREAM) and status.reason not in (None, Reason.UPDATING)
        moving = (State.STARTING, State.RESUMING, State.SUSPENDING, State.STOPPING, State.UNKNOWN)
        if status.state in moving and not hindered:
            found.append(f"{record.key} is {status.state}")
        if (
            record.key.kind is Kind.ACTOR_TEMPLATE
            and status.reason is Reason.UPDATING
            and "waits" not in status.message
        ):
            found.append(f"{record.key} is rolling out")
        if isinstance(record, ActorRecord) and status.paused_at:
            if status.state not in (State.SUSPENDED, State.CRASHED):
                found.append(f"{record.key} is paused, but {status.state}")
        elif isinstance(record, ActorRecord) and status.state not in (State.PENDING, State.CRASHED):
            overdue = [name for name, its in record.alarms.items() if (its.due_at or math.inf) < cluster.now]
            found += [f"{record.key} has not had its alarm {name}" for name in overdue]
        if status.state is State.PENDING and status.reason is None:
            found.append(f"{record.key} waits and does not say why")
        if (record.key in cluster.objects) == server.engine.dormant(record):
            found.append(f"{record.key} is in memory if and only if it should not be")
    return found


def remains(berth):
    """Whatever is left anywhere. Empty once everything has been deleted."""
    server, lasting = berth.server, (Identity, NodeRecord)
    found = [row for row in map(server.stored, server.rows) if not isinstance(row, lasting)]
    found = [
        row for row in found if not (isinstance(row, PoolRecord) and row.key == Key.of(Kind.WORKER_POOL, "default"))
    ]
    for node in berth.nodes.values():
        found += [*node.host.processes, *node.host.files(), *node.journal, *node.machine.tasks, *node.retained]
    cluster = server.cluster
    found += [
        *server.snapshots,
        *cluster.routes.subscribers,
        *cluster.routes.replicas,
        *cluster.sites,
        *cluster.pending.on_dependencies,
        *cluster.pending.on_volumes,
        *cluster.volumes.ordered,
        *cluster.volumes.claims,
        *(holder for node in cluster.nodes.values() for holder in cluster.volumes.unsaved.referring_to(node.key)),
        *cluster.attempts.by_disk,
        *cluster.nodes.standby,
        *cluster.files.retained,
        *cluster.routes.tcp_ports,
        *cluster.files.shared,
        *cluster.pools.taken,
        *cluster.pending.owed,
        *cluster.tenants.held,
        *cluster.tenants.tallies,
        *cluster.pools.idle,
        *cluster.pools.next_in_line,
        *(each for table in cluster.tables.values() for each in table),
    ]
    return [
        *found,
        *cluster.attempts,
        *cluster.pending.all(),
        *cluster.routes.callers,
        *cluster.attempts.frozen,
        *cluster.attempts.by_owner,
    ]
