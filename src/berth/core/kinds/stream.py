"""Streams: stages of workers that run until they are stopped.

A version's workers are first placed as one gang, and from then on replaced one by one. A new version is *coming*
until all its workers have started, and gets no requests. Then it is *serving*, and the one before it is stopped. So a
version that is broken, or fits nowhere, costs the one that serves nothing.
"""

import math

from msgspec.structs import replace

from berth.core.admission.references import resolve
from berth.core.kinds import autoscaling, runs, schedules, stream_views
from berth.core.kinds.base import Place, Plan, Policy, Seat, ran_steadily, spend
from berth.core.lifecycle import Fault, fault_of
from berth.core.records import Attempt, Edition, Resolved, Run, StreamRecord
from berth.core.state import Cluster
from berth.model.api.status import Reason, StreamStatus
from berth.model.api.streams import Counters, Sample
from berth.model.attempts import Ending, Phase
from berth.model.quantities import seconds
from berth.model.spec.tasks import TaskSpec

MAX_VERSIONS = 10


class StreamPolicy(Policy[StreamRecord]):
    def plan(self, cluster: Cluster, stream: StreamRecord, /) -> Plan:
        run = runs.blueprints(stream, stream.serving) if stream.serving else {}
        gang: frozenset[Place] = frozenset()
        if (coming := stream.coming) and (coming.admitted or _lane_is_clear(cluster, stream, coming)):
            run |= runs.blueprints(stream, coming)
            gang = gang if coming.admitted else frozenset(runs.all_places(coming))
        alarms = [schedules.alarm(cluster, stream), _next_round_at(cluster, stream), *_deadlines(cluster, stream)]
        alarms.append(autoscaling.next_look(cluster, stream))
        ending = stream.ended and Ending(Reason.STOPPED, f"Stopped: the stream has ended ({stream.ended.reason}).")
        return Plan(run=run, gang=gang, ending=ending, revisit_at=min(filter(None, alarms), default=None))

    def status(self, cluster: Cluster, stream: StreamRecord, /) -> StreamStatus:
        return stream_views.status(cluster, stream)

    def tasks(self, stream: StreamRecord, /) -> list[TaskSpec]:
        return [stage.task for stage in stream.manifest.spec.stages]

    def slot_count(self, stream: StreamRecord, /) -> int:
        return sum(sum(run.sizes.values()) for run in filter(None, (*stream.runs, stream.last)))

    def slots_with_logs(self, stream: StreamRecord, /) -> list[int]:
        return [place.slot for run in filter(None, (*stream.runs, stream.last)) for place in runs.all_places(run)]

    def applied(self, cluster: Cluster, stream: StreamRecord, /) -> None:
        spec, resolved = stream.manifest.spec, _resolve(cluster, stream)
        stream.failure = stream.stalled = stream.ended = stream.last = None
        stream.next_at = schedules.next_tick(cluster, stream)
        cluster.readings.trends.pop(stream.uid, None)
        alike = (run for run in stream.runs if run.resolved == resolved and runs.runs_alike(run.spec, spec))
        if run := next(alike, None):
            # Going back to the version that serves merely calls the other off.
            run.spec, run.sizes = spec, runs.sizes_for(spec, run)
            stream.version, stream.coming = run.generation, None if run is stream.serving else run
        elif stream.runs or not spec.schedule:
            _begin(cluster, stream)
        else:
            stream.version = stream.generation
        runs.forgive_absent(stream)
        _note_version(cluster, stream)

    def catch_up(self, cluster: Cluster, stream: StreamRecord, /) -> None:
        if schedules.take_tick(cluster, stream):
            _tick(cluster, stream)
        if stream.coming and stream.coming.admitted and runs.is_whole(cluster, stream, stream.coming):
            _take_over(cluster, stream, stream.coming)
        if (serving := stream.serving) is None:
            return
        if ending := _natural_end(cluster, stream, serving):
            _drop_serving(cluster, stream)
            if stream.coming is None:
                stream.ended, stream.last, stream.stalled = ending, serving, None
                cluster.announce(stream.key, "Succeeded", ending.message)
        else:
            autoscaling.look(cluster, stream, serving)

    def admitted(self, cluster: Cluster, stream: StreamRecord, seats: dict[Place, Seat], /) -> None:
        if stream.coming and min(seats).generation == stream.coming.generation:
            stream.coming.admitted = True

    def started(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, /) -> None:
        if (slot := stream.slots.get(attempt.slot)) and slot.avoid:
            slot.avoid = None
            cluster.save(stream)

    def lets_go(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, /) -> bool:
        """A round moves so many, less those that are still on their way. Those that wait for room hold up nothing."""
        pace, live = stream.manifest.spec.drain, cluster.live(stream)
        if attempt.phase is not Phase.RUNNING:
            return True
        total = sum(sum(run.sizes.values()) for run in stream.runs)
        batch = math.ceil(total * int(pace.workers[:-1]) / 100) if pace.workers.endswith("%") else int(pace.workers)
        moved = 0 if cluster.now >= stream.moved_at + seconds(pace.every) else stream.moved
        if max(moved, sum(each.phase is not Phase.RUNNING for each in live)) >= max(1, batch):
            return False
        stream.moved_at, stream.moved = stream.moved_at if moved else cluster.now, moved + 1
        cluster.save(stream)
        return True

    def settled(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, ending: Ending, /) -> None:
        run = next((run for run in stream.runs if Place.of(attempt) in runs.all_places(run)), None)
        if run is None:
            return
        slot = stream.slot(attempt.slot)
        if ending.reason is Reason.COMPLETED:
            slot.done = True
            return
        if ran_steadily(cluster, attempt):
            slot.failures = 0
        if spend(cluster, stream, attempt, ending, attempt.recovery.max_failures):
            whose = f'Worker {attempt.index} of stage "{attempt.stage}"'
            self._give_up(cluster, stream, run, replace(ending, message=f"{whose}: {ending.message}"))
        elif fault_of(ending.reason) is not Fault.NONE:
            stream.resubmits += 1

    def _give_up(self, cluster: Cluster, stream: StreamRecord, run: Run, failure: Ending) -> None:
        """Only that run is over. Another that serves or is coming goes on, and so does a schedule."""
        if run is stream.serving:
            _drop_serving(cluster, stream)
        else:
            stream.coming = None
            runs.forgive_absent(stream)
        stream.last, stream.stalled = None if stream.coming else run, None
        if stream.serving:
            words = f"Generation {stream.generation} has failed, and the version before it keeps serving."
            failure = stream.stalled = replace(failure, message=f"{words} {failure.message}")
        elif stream.coming is None and stream.next_at is None:
            stream.failure = failure
        elif stream.coming is None:
            stream.ended = failure
        self.failed(cluster, stream, failure)

    def fail(self, cluster: Cluster, stream: StreamRecord, failure: Ending) -> None:
        stream.last, stream.serving, stream.coming = next(iter(stream.runs), stream.last), None, None
        super().fail(cluster, stream, failure)

    def tally(self, cluster: Cluster, stream: StreamRecord, attempt: Attempt, last: Sample, /) -> None:
        for run in filter(None, (*stream.runs, stream.last)):
            if run.generation == attempt.generation and attempt.stage:
                run.counters[attempt.stage] = run.counters.get(attempt.stage, Counters()) + last.figures.counters
                cluster.save(stream)

    def removed(self, cluster: Cluster, stream: StreamRecord, /) -> None:
        cluster.readings.forget(stream.uid)


def _resolve(cluster: Cluster, stream: StreamRecord) -> list[Resolved]:
    return [resolve(cluster, stream.key.namespace, stage.task) for stage in stream.manifest.spec.stages]


def _begin(cluster: Cluster, stream: StreamRecord) -> None:
    spec, serving = stream.manifest.spec, stream.serving
    stream.coming = stream.last = stream.ended = stream.stalled = None
    runs.forgive_absent(stream)
    stream.version = stream.generation
    stream.coming = Run(
        generation=stream.generation,
        lane=1 - serving.lane if serving else 0,
        spec=spec,
        resolved=_resolve(cluster, stream),
        sizes=runs.sizes_for(spec, serving),
    )


def _note_version(cluster: Cluster, stream: StreamRecord) -> None:
    """The last that worked is kept however many broken ones follow it."""
    spec = stream.manifest.spec
    same = [each for each in stream.versions if runs.runs_alike(each.spec, spec)]
    others = [each for each in stream.versions if each not in same]
    created_at = same[0].created_at if same and same[0].generation == stream.version else cluster.now
    proven = any(each.proven for each in same)
    kept = [*[each for each in others if each.proven][-1:], *others[2 - MAX_VERSIONS :]]
    newest = Edition(generation=stream.version, created_at=created_at, spec=spec, proven=proven)
    stream.versions = [*(each for each in others if each in kept), newest]


def _lane_is_clear(cluster: Cluster, stream: StreamRecord, run: Run) -> bool:
    return all(runs.lane_of(attempt.slot) != run.lane for attempt in cluster.live(stream))


def _take_over(cluster: Cluster, stream: StreamRecord, run: Run) -> None:
    stream.serving, stream.coming, run.serving_since = run, None, cluster.now
    stream.versions[-1].proven = True
    runs.forgive_absent(stream)
    cluster.readings.forget(stream.uid)
    for attempt in cluster.attempts_of(stream):
        if attempt.generation == run.generation:
            attempt.withheld = False
            cluster.save(attempt)
            cluster.order(attempt)
    cluster.save(stream)
    cluster.announce(stream.key, "Serving", f"All workers of generation {stream.generation} run, and it takes over.")


def _drop_serving(cluster: Cluster, stream: StreamRecord) -> None:
    stream.serving = None
    runs.forgive_absent(stream)
    cluster.readings.forget(stream.uid)
    cluster.save(stream)


def _tick(cluster: Cluster, stream: StreamRecord) -> None:
    """Each run is a generation, so that it can start beside the last."""
    spec = stream.manifest.spec
    if stream.runs and spec.overlap == "skip":
        cluster.announce(stream.key, "Skipped", "The last run has not ended.")
    else:
        stream.generation += 1
        _begin(cluster, stream)
        _note_version(cluster, stream)
        cluster.announce(stream.key, "Scheduled", f"It runs as generation {stream.generation}.")
    cluster.save(stream)


def _natural_end(cluster: Cluster, stream: StreamRecord, serving: Run) -> Ending | None:
    if not runs.unfinished(stream, serving):
        return Ending(Reason.COMPLETED, "Every worker has completed.", 0)
    (time_up_at, unwatched_at), spec = _deadlines(cluster, stream), serving.spec
    if time_up_at and time_up_at <= cluster.now:
        return Ending(Reason.TIME_LIMIT, f"It has run for its limit of {spec.time_limit}.")
    if unwatched_at and unwatched_at <= cluster.now:
        # Silence from a node is no proof that its subscribers have left.
        outlets = (each for each in runs.running(cluster, stream, serving).values() if each.launch.routed)
        samples = (cluster.readings.fresh(each.id, cluster.now) for each in outlets)
        if all(sample and not sample.figures.subscribers for sample in samples):
            return Ending(Reason.UNWATCHED, f"It has had no subscriber for {spec.end_when_unwatched}.")
        cluster.readings.watched_at[stream.uid] = cluster.now
    return None


def _deadlines(cluster: Cluster, stream: StreamRecord) -> tuple[float | None, float | None]:
    """When the serving run's time is up, and when it ends for want of subscribers."""
    if (run := stream.serving) is None:
        return None, None
    limit, patience = run.spec.time_limit, run.spec.end_when_unwatched
    watched_at = max(run.serving_since, cluster.resumed_at, cluster.readings.watched_at.get(stream.uid, 0))
    return run.serving_since + seconds(limit) if limit else None, watched_at + seconds(patience) if patience else None


def _next_round_at(cluster: Cluster, stream: StreamRecord) -> float | None:
    at = stream.moved_at + seconds(stream.manifest.spec.drain.every)
    return at if at > cluster.now else None
