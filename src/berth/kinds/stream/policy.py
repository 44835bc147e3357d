"""A stream's plan, and how fast its workers leave a node."""

import math

import msgspec
from msgspec.structs import replace

from berth.core.policy.base import Notes, WorkloadPolicy
from berth.core.policy.plan import AttemptTemplate, Plan, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import ResolvedTask
from berth.core.state.cluster import Cluster
from berth.core.volumes.uses import has_one_writer
from berth.kinds import rollouts, schedules
from berth.kinds.stream.handlers import StreamHandlers
from berth.kinds.stream.readings import Readings, deadlines
from berth.kinds.stream.record import Run, StreamRecord
from berth.kinds.stream.spec import Stage
from berth.kinds.stream.status import StreamStatus, stream_status
from berth.model.api.status import Action, Reason, Status
from berth.model.api.streams import parameter_variable
from berth.model.attempts import Ending, Phase, Profile, WorkerLaunch
from berth.model.names import Kind
from berth.model.spec.tasks import Probe


class StreamPolicy(WorkloadPolicy[StreamRecord]):
    record, status_type, handlers = StreamRecord, StreamStatus, StreamHandlers()
    actions = (Action.SCALE, Action.DELETE)
    volumes_outlive = True

    def plan(self, cluster: Cluster, stream: StreamRecord, /) -> Plan:
        # Two runs that would write to the same data cannot be side by side. The older returns if the newer fails.
        gives_way = stream.incoming and all(
            any(has_one_writer(each.task) for each in its.resolved) for its in stream.runs
        )
        run = _templates(stream, stream.serving) if stream.serving and not gives_way else {}
        gang: frozenset[SlotKey] = frozenset()
        if (new := stream.incoming) and (new.admitted or not any(map(new.has_in_lane, cluster.live(stream)))):
            run |= _templates(stream, new)
            gang = gang if new.admitted else frozenset(new.slots)
        alarms = [schedules.alarm(cluster, stream), *deadlines(cluster, stream)]
        alarms += [trend.next_at for trend in Readings.of(cluster, stream).trends.values()]
        alarms.append(stream.round_ends_at if stream.round_ends_at > cluster.now else None)
        ending = stream.ended and Ending(Reason.STOPPED, f"Stopped: the stream has ended ({stream.ended.reason}).")
        return Plan(run=run, gang=gang, spread=True, ending=ending, revisit_at=min(filter(None, alarms), default=None))

    def may_drain(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, /) -> bool:
        """A round moves so many, less those that are still on their way. Those that wait for room hold up nothing."""
        pace, total = stream.manifest.spec.drain, sum(sum(run.sizes.values()) for run in stream.runs)
        batch = math.ceil(total * int(pace.workers[:-1]) / 100) if pace.workers.endswith("%") else int(pace.workers)
        moved = stream.moved if cluster.now < stream.round_ends_at else 0
        moving = sum(each.phase is not Phase.RUNNING for each in cluster.live(stream))
        moving += bool((hold := cluster.pending.on_volumes.get(stream.key)) and hold.brief)
        return attempt.phase is not Phase.RUNNING or max(moved, moving) < max(1, batch)

    def status(self, cluster: Cluster, stream: StreamRecord, /) -> StreamStatus:
        return stream_status(cluster, stream)

    def explain(self, cluster: Cluster, stream: StreamRecord, status: Status, target: str, /) -> Notes:
        return rollouts.explain(stream.rollout, f"stream/{target}")


def _templates(stream: StreamRecord, run: Run) -> dict[SlotKey, AttemptTemplate]:
    found: dict[SlotKey, AttemptTemplate] = {}
    for stage, resolved in zip(run.spec.stages, run.resolved, strict=True):
        wanted = (key for key in run.slots_of(stage) if not stream.is_done(key))
        found |= dict.fromkeys(wanted, _template(stream, run, stage, resolved))
    return found


def _template(stream: StreamRecord, run: Run, stage: Stage, resolved: ResolvedTask) -> AttemptTemplate:
    spec, task, heartbeat = run.spec, resolved.task, stage.heartbeat
    told = {
        "BERTH_STREAM": stream.key.name,
        "BERTH_NAMESPACE": stream.key.namespace,
        "BERTH_GENERATION": str(run.generation),
        "BERTH_STAGE": stage.name,
        "BERTH_PARAMETERS": msgspec.json.encode(spec.parameters).decode(),
        **{parameter_variable(name): value for name, value in spec.parameters.items()},
    }
    ready = task.ready or (Probe(http=heartbeat.http, timeout=heartbeat.timeout) if heartbeat else None)
    return AttemptTemplate(
        program=replace(resolved, task=replace(task, env=told | task.env, ready=ready)),
        recovery=spec.recovery,
        selector=spec.node_selector | stage.node_selector,
        tolerations=spec.tolerations + stage.tolerations,
        spread_by=stage.spread_by,
        alone_as=f"{stream.uid}/{run.generation}/{stage.name}" if stage.one_per_node else None,
        profile=Profile(routed=stage is spec.stages[-1], worker=WorkerLaunch(stage=stage.name, heartbeat=heartbeat)),
        variables=lambda _, node: {"BERTH_HOST": node.host},
        withheld=run is not stream.serving,
        queueing=spec,
        group=stage.name,
    )


POLICIES = {Kind.STREAM: StreamPolicy()}
