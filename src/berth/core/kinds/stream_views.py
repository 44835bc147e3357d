"""What users and workers are shown of a stream: its status, and where its started workers are."""

from collections import defaultdict
from collections.abc import Iterable
from math import ceil
from statistics import fmean

from msgspec.structs import asdict

from berth.core.kinds import runs
from berth.core.kinds.progress import complete, hindrance, unknown
from berth.core.records import SLOTS_PER_STAGE, Attempt, Run, StreamRecord
from berth.core.state import Cluster
from berth.model.api.status import Reason, StageStatus, State, StreamStatus, moment
from berth.model.api.streams import Counters, Discovery, Sample, StageWorkers, VersionWorkers, WorkerAddress
from berth.model.attempts import Ending
from berth.model.spec.specs import Stage


def status(cluster: Cluster, stream: StreamRecord) -> StreamStatus:
    run, (state, cause) = stream.serving or stream.coming or stream.last, _state(cluster, stream)
    shown = StreamStatus(
        state=state,
        serving_generation=stream.serving.generation if stream.serving else None,
        stages=[_stage(cluster, stream, run, stage) for stage in run.spec.stages] if run else [],
        subscribers=sum(sample.figures.subscribers for sample in _fresh(cluster, cluster.live(stream))),
        resubmits=stream.resubmits,
        next_at=None if stream.next_at is None else moment(stream.next_at),
    )
    return complete(shown, cluster, stream, cause or _losses(shown.stages))


def _losses(stages: list[StageStatus]) -> Ending | None:
    """A stream that loses events is Running all the same, but says so."""
    if ailing := next((stage for stage in stages if stage.last_error), None):
        words = f'Stage "{ailing.name}" has skipped events at which its code raised. The last time:'
        return Ending(Reason.USER_CODE_FAILED, f"{words}\n{ailing.last_error}")
    rates = {stage.name: ceil(stage.drop_rate) for stage in stages if stage.drop_rate}
    drops = [f'Stage "{name}" is dropping events, about {rate:,} a second.' for name, rate in rates.items()]
    return Ending(Reason.DROPPING, " ".join(drops)) if drops else None


def _state(cluster: Cluster, stream: StreamRecord) -> tuple[State, Ending | None]:
    """Running means that all is as the spec says: every worker has started, and no other attempt is left."""
    live = cluster.live(stream)
    if stream.stalled:
        return State.FAILED, stream.stalled
    if not stream.runs:
        state, cause = _at_rest(stream)
        return State.STOPPING if live else state, cause
    cause = hindrance(cluster, stream)
    if unknown(cluster, stream):
        return State.UNKNOWN, cause
    if stream.serving is None:
        return State.STARTING if live else State.PENDING, cause
    if stream.coming or any(attempt.generation != stream.serving.generation for attempt in live):
        if cause and cause.reason in (Reason.NO_CAPACITY, Reason.WAITING_FOR_QUOTA):
            cause = Ending(cause.reason, f"{cause.message} A new version starts beside the one that serves.")
        return State.STARTING, cause or Ending(Reason.UPDATING, f"It is moving to generation {stream.generation}.")
    if runs.is_whole(cluster, stream, stream.serving) and all(attempt.ready for attempt in live):
        return State.RUNNING, None
    if cause is None and any(attempt.unready for attempt in live):
        cause = Ending(Reason.NOT_READY, "A worker is running, but is not ready.")
    return State.STARTING if live else State.PENDING, cause


def _at_rest(stream: StreamRecord) -> tuple[State, Ending | None]:
    if stream.failure:
        return State.FAILED, stream.failure
    if stream.next_at is None:
        return State.SUCCEEDED, stream.ended
    last = f" Its last run ended so: {stream.ended.message}" if stream.ended else ""
    words = f"It runs next at {moment(stream.next_at):%Y-%m-%d %H:%M} UTC.{last}"
    return State.SUSPENDED, Ending(Reason.WAITING_FOR_SCHEDULE, words)


def _fresh(cluster: Cluster, attempts: Iterable[Attempt]) -> list[Sample]:
    return [sample for each in attempts if each.ready and (sample := cluster.readings.fresh(each.id, cluster.now))]


def _stage(cluster: Cluster, stream: StreamRecord, run: Run, stage: Stage) -> StageStatus:
    own = [
        each for each in cluster.attempts_of(stream) if (each.generation, each.stage) == (run.generation, stage.name)
    ]
    fresh, last = _fresh(cluster, own), [sample for each in own if (sample := cluster.readings.last(each.id))]
    counters = sum((sample.figures.counters for sample in last), run.counters.get(stage.name, Counters()))
    metrics = defaultdict(list)
    for sample in fresh:
        for name, value in sample.figures.metrics.items():
            metrics[name].append(value)
    return StageStatus(
        name=stage.name,
        workers=run.sizes[stage.name],
        running=sum(attempt.ready for attempt in own),
        rate=_total(sample.rate for sample in fresh),
        drop_rate=_total(sample.drop_rate for sample in fresh),
        cpu=_total(sample.cpu_millis and sample.cpu_millis / 1000 for sample in fresh),
        memory_bytes=sum(sample.memory_bytes for sample in fresh) if fresh else None,
        counters=asdict(counters) if stage.heartbeat else {},
        metrics={name: fmean(values) for name, values in metrics.items()},
        last_error=next(filter(None, (sample.figures.last_error for sample in fresh)), None),
    )


def _total(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return round(sum(known), 3) if known else None


def discovery(cluster: Cluster, stream: StreamRecord) -> Discovery:
    def address(attempt: Attempt) -> WorkerAddress:
        node, sample = cluster.nodes[attempt.node], cluster.readings.last(attempt.id)
        return WorkerAddress(
            index=attempt.index,
            attempt=attempt.id,
            node=node.record.info.name,
            host=node.host,
            port=(sample.port or None) if sample else None,
            data_port=(sample.figures.data_port or None) if sample else None,
        )

    def version(run: Run) -> VersionWorkers:
        started = runs.running(cluster, stream, run)
        stages = [
            StageWorkers(
                name=stage.name,
                size=len(places := runs.places(run, stage)),
                done=[place.slot % SLOTS_PER_STAGE for place in places if runs.is_done(stream, place)],
                workers=[address(started[place]) for place in places if place in started],
            )
            for stage in run.spec.stages
        ]
        return VersionWorkers(generation=run.generation, serving=run is stream.serving, stages=stages)

    return Discovery(versions=[] if stream.deleting else list(map(version, stream.runs)))
