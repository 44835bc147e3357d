"""Moves a stream through its rollouts and its schedule, and counts what its workers do."""

from msgspec.structs import replace

from berth.core.events import KindRequest
from berth.core.lifecycle import Cause, Fault, fault_of
from berth.core.policy.handlers import WorkloadHandlers, count_failure, ran_steadily
from berth.core.policy.plan import Placement, SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import ResolvedTask
from berth.core.state.cluster import Cluster
from berth.core.workloads import attempts
from berth.core.workloads.references import resolve
from berth.kinds import schedules
from berth.kinds.rollouts import MAX_REVISIONS, stall
from berth.kinds.stream import autoscaling
from berth.kinds.stream.readings import Readings, deadlines
from berth.kinds.stream.record import Run, StreamRecord, StreamRevision, is_whole, running
from berth.kinds.stream.spec import runs_alike, stage_named
from berth.model.api.status import Reason
from berth.model.api.streams import Counters, Sample
from berth.model.attempts import Ending, Phase
from berth.model.errors import Conflict, NotFound
from berth.model.spec.manifests import Manifest


class StreamHandlers(WorkloadHandlers[StreamRecord]):
    def on_applied(self, cluster: Cluster, stream: StreamRecord, before: Manifest | None, /) -> None:
        spec, resolved = stream.manifest.spec, _resolve(cluster, stream)
        stream.failure = stream.stalled = stream.ended = stream.last = None
        stream.next_at = schedules.next_tick(cluster, stream)
        Readings.kept_for(cluster, stream).trends.clear()
        alike = (run for run in reversed(stream.runs) if run.resolved == resolved and runs_alike(run.spec, spec))
        if run := next(alike, None):
            # Going back to the revision that serves merely calls the other off.
            run.spec, run.sizes = spec, autoscaling.sizes_for(spec, run)
            stream.version, stream.incoming = run.generation, None if run is stream.serving else run
        elif stream.runs or not spec.schedule:
            _begin(cluster, stream)
        else:
            stream.version = stream.generation
        stream.reset_absent_slots()
        _note_revision(cluster, stream)

    def before_plan(self, cluster: Cluster, stream: StreamRecord, /) -> None:
        if schedules.take_tick(cluster, stream):
            _tick(cluster, stream)
        if stream.incoming and stream.incoming.admitted and is_whole(cluster, stream, stream.incoming):
            _take_over(cluster, stream, stream.incoming)
        if (serving := stream.serving) is None:
            return
        if ending := _natural_end(cluster, stream, serving):
            _serve(cluster, stream, None)
            if stream.incoming is None:
                stream.ended, stream.last, stream.stalled = ending, serving, None
                cluster.record_event(stream.key, "Succeeded", ending.message)
        else:
            autoscaling.evaluate(cluster, stream, serving)

    def on_placed(self, cluster: Cluster, stream: StreamRecord, placements: dict[SlotKey, Placement], /) -> None:
        if stream.incoming and min(placements).generation == stream.incoming.generation:
            stream.incoming.admitted = True

    def on_transition(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, cause: Cause, /) -> None:
        drained = attempt.started_at is not None and attempt.ending and attempt.ending.reason is Reason.DRAINED
        if cause is Cause.BECAME_READY and (slot := stream.slots.get(attempt.slot)) and slot.avoid:
            slot.avoid = None
            cluster.save(stream)
        elif cause is Cause.STOP_ASKED and drained:
            moved = stream.moved if cluster.now < stream.round_ends_at else 0
            stream.moved_at, stream.moved = stream.moved_at if moved else cluster.now, moved + 1
            cluster.save(stream)
        elif attempt.phase is Phase.ENDED and (last := Readings.kept_for(cluster, stream).latest.pop(attempt.id, None)):
            for run in stream.kept_runs:
                if run.generation == attempt.generation and (stage := attempt.stage):
                    run.counters[stage] = run.counters.get(stage, Counters()) + last.sample.figures.counters
                    cluster.save(stream)

    def on_sample(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, sample: Sample, /) -> None:
        Readings.kept_for(cluster, stream).take(attempt, sample, cluster.now)

    def on_settled(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, ending: Ending, /) -> None:
        if (run := next((run for run in stream.runs if SlotKey.of(attempt) in run.slots), None)) is None:
            return
        slot = stream.slot(attempt.slot)
        if ending.reason is Reason.COMPLETED:
            slot.done = True
            return
        if ran_steadily(cluster, attempt):
            slot.failures = 0
        if count_failure(cluster, stream, attempt, ending, attempt.recovery.max_failures):
            whose = f'Worker {attempt.index} of stage "{attempt.stage}"'
            _abandon(cluster, stream, run, replace(ending, message=f"{whose}: {ending.message}"))
        elif fault_of(ending.reason) is not Fault.NONE:
            stream.resubmits += 1

    def on_failure(self, cluster: Cluster, stream: StreamRecord, failure: Ending, /) -> None:
        stream.last, stream.serving, stream.incoming = next(iter(stream.kept_runs), None), None, None
        super().on_failure(cluster, stream, failure)

    def on_removed(self, cluster: Cluster, stream: StreamRecord, /) -> None:
        cluster.table(Readings).pop(stream.uid, None)


class ResubmitAsked(KindRequest, frozen=True):
    stage: str | None
    index: int

    def execute(self, cluster: Cluster) -> None:
        stream, key, index = cluster.require(StreamRecord, self.key), self.key, self.index
        if stream.deleting or not stream.runs:
            raise Conflict(f"{key} has no workers. `berth why` says why.")
        stage = stage_named(key, stream.runs[0].spec, self.stage)
        if index >= len(slots := stream.runs[0].slots_of(stage)):
            raise NotFound(f'Stage "{stage.name}" has no index {index}: it has {len(slots)}, counted from 0.')
        stream.slot(slots[index].slot).start_over()
        stream.resubmits += 1
        cluster.save(stream)
        words = f'Worker {index} of stage "{stage.name}" is to be replaced.'
        cluster.record_event(key, "ResubmitAsked", words, by=self.by)
        for attempt in cluster.live(stream):
            if attempt.slot == slots[index].slot:
                attempts.stop(cluster, attempt, Ending(Reason.RESUBMITTED, "Stopped: it was resubmitted."))


class StreamRestartAsked(KindRequest, frozen=True):
    def execute(self, cluster: Cluster) -> None:
        stream = cluster.require(StreamRecord, self.key)
        if stream.manifest.spec.schedule and not stream.runs:
            raise Conflict(f"{self.key} has no workers: it waits for its schedule.")
        stream.generation, stream.failure = stream.generation + 1, None
        _begin(cluster, stream)
        _note_revision(cluster, stream)
        cluster.save(stream)
        cluster.record_event(self.key, "RestartAsked", f"Generation {stream.generation}.", by=self.by)


def _resolve(cluster: Cluster, stream: StreamRecord) -> list[ResolvedTask]:
    return [resolve(cluster, stream.key.namespace, stage.task) for stage in stream.manifest.spec.stages]


def _begin(cluster: Cluster, stream: StreamRecord) -> None:
    spec, serving = stream.manifest.spec, stream.serving
    stream.incoming = stream.last = stream.ended = stream.stalled = None
    stream.reset_absent_slots()
    stream.version = stream.generation
    stream.incoming = Run(
        generation=stream.generation,
        lane=1 - serving.lane if serving else 0,
        spec=spec,
        resolved=_resolve(cluster, stream),
        sizes=autoscaling.sizes_for(spec, serving),
    )


def _note_revision(cluster: Cluster, stream: StreamRecord) -> None:
    """The last that worked is kept however many broken ones follow it."""
    spec = stream.manifest.spec
    same = [each for each in stream.revisions if runs_alike(each.spec, spec)]
    others = [each for each in stream.revisions if each not in same]
    created_at = same[0].created_at if same and same[0].generation == stream.version else cluster.now
    proven = any(each.proven for each in same)
    kept = [*[each for each in others if each.proven][-1:], *others[2 - MAX_REVISIONS :]]
    newest = StreamRevision(generation=stream.version, created_at=created_at, spec=spec, proven=proven)
    stream.revisions = [*(each for each in others if each in kept), newest]


def _take_over(cluster: Cluster, stream: StreamRecord, run: Run) -> None:
    stream.incoming, stream.revisions[-1].proven, run.serving_since = None, True, cluster.now
    _serve(cluster, stream, run)
    for attempt in cluster.attempts_of(stream):
        if attempt.generation == run.generation:
            attempt.withheld = False
            cluster.save(attempt)
            cluster.order(attempt)
    words = f"All workers of generation {stream.generation} run, and it takes over."
    cluster.record_event(stream.key, "Serving", words)


def _serve(cluster: Cluster, stream: StreamRecord, run: Run | None) -> None:
    readings = Readings.kept_for(cluster, stream)
    stream.serving, readings.watched_at, readings.trends = run, 0, {}
    stream.reset_absent_slots()
    cluster.save(stream)


def _abandon(cluster: Cluster, stream: StreamRecord, run: Run, failure: Ending) -> None:
    """Only that run is over. Another that serves or is incoming goes on, and so does a schedule."""
    if run is stream.serving:
        _serve(cluster, stream, None)
    else:
        stream.incoming = None
        stream.reset_absent_slots()
    stream.last, stream.stalled = None if stream.incoming else run, None
    if stream.serving:
        failure = stream.stalled = stall(stream, failure)
    elif stream.incoming is None and stream.next_at is None:
        stream.failure = failure
    elif stream.incoming is None:
        stream.ended = failure
    cluster.record_event(stream.key, "Failed", failure.message)


def _tick(cluster: Cluster, stream: StreamRecord) -> None:
    """Each run is a generation, so that it can start beside the last."""
    spec = stream.manifest.spec
    if stream.runs and spec.overlap == "skip":
        cluster.record_event(stream.key, "Skipped", "The last run has not ended.")
    else:
        stream.generation += 1
        _begin(cluster, stream)
        _note_revision(cluster, stream)
        cluster.record_event(stream.key, "Scheduled", f"It runs as generation {stream.generation}.")
    cluster.save(stream)


def _natural_end(cluster: Cluster, stream: StreamRecord, serving: Run) -> Ending | None:
    if not stream.to_run(serving):
        return Ending(Reason.COMPLETED, "Every worker has completed.", 0)
    (time_up_at, unwatched_at), spec = deadlines(cluster, stream), serving.spec
    if time_up_at and time_up_at <= cluster.now:
        return Ending(Reason.TIME_LIMIT, f"It has run for its limit of {spec.time_limit}.")
    if unwatched_at and unwatched_at <= cluster.now:
        # Silence from a node is no proof that its subscribers have left.
        last_stage = [each for each in running(cluster, stream, serving).values() if each.launch.routed]
        samples = (readings := Readings.kept_for(cluster, stream)).fresh(last_stage, cluster.now)
        if len(samples) == len(last_stage) and not any(sample.figures.subscribers for sample in samples):
            return Ending(Reason.UNWATCHED, f"It has had no subscriber for {spec.end_when_unwatched}.")
        readings.watched_at = cluster.now
    return None
