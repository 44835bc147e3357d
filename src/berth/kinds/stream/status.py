"""What users and workers are shown of a stream: its status, and where its started workers are."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import datetime
from math import ceil
from statistics import fmean

from msgspec.structs import asdict

from berth.core.records.attempts import Attempt
from berth.core.records.objects import SLOTS_PER_STAGE
from berth.core.state.cluster import Cluster
from berth.core.workloads.status import fill_in, possibly_running, why_not_running
from berth.kinds.rollouts import Rollout, updating
from berth.kinds.stream.readings import Readings
from berth.kinds.stream.record import Run, StreamRecord, is_whole, running
from berth.kinds.stream.spec import Stage
from berth.model.api.status import Reason, State, Status, View, moment
from berth.model.api.streams import Counters, Discovery, StageWorkers, VersionWorkers, WorkerAddress
from berth.model.attempts import Ending


class StageStatus(View, kw_only=True):
    """Rates and use are sums over its workers, and null unless a node has told of them in the last few seconds."""

    name: str
    workers: int
    """How many it should have, which autoscaling may have changed."""
    running: int
    rate: float | None = None
    drop_rate: float | None = None
    """Both in events a second."""
    cpu: float | None = None
    memory_bytes: int | None = None
    counters: dict[str, int] = {}
    """Those of `berth.model.api.streams.Counters`, over all the workers that this version has had."""
    metrics: dict[str, float] = {}
    """The user's own, as means."""
    last_error: str | None = None


class StreamStatus(Status, kw_only=True):
    serving_generation: int | None = None
    stages: list[StageStatus] = []
    """Of the version that serves, or else of the one that is starting."""
    subscribers: int = 0
    resubmits: int = 0
    next_at: datetime | None = None


def stream_status(cluster: Cluster, stream: StreamRecord) -> StreamStatus:
    run, (state, cause) = next(iter(stream.kept_runs), None), _state(cluster, stream)
    samples = Readings.of(cluster, stream).fresh(cluster.live(stream), cluster.now)
    shown = StreamStatus(
        state=state,
        serving_generation=stream.serving.generation if stream.serving else None,
        stages=[_stage(cluster, stream, run, stage) for stage in run.spec.stages] if run else [],
        subscribers=sum(sample.figures.subscribers for sample in samples),
        resubmits=stream.resubmits,
        next_at=None if stream.next_at is None else moment(stream.next_at),
    )
    return fill_in(shown, cluster, stream, cause or _losses(shown.stages))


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
    if stream.rollout is Rollout.STALLED:
        return State.FAILED, stream.stalled
    if stream.rollout is Rollout.OVER:
        state, cause = _at_rest(stream)
        return State.STOPPING if live else state, cause
    cause = why_not_running(cluster, stream)
    if possibly_running(cluster, stream):
        return State.UNKNOWN, cause
    if stream.serving is None:
        return State.STARTING if live else State.PENDING, cause
    if stream.rollout is Rollout.ROLLING or any(attempt.generation != stream.serving.generation for attempt in live):
        return State.STARTING, updating(stream, cause, "A new version starts beside the one that serves.")
    if is_whole(cluster, stream, stream.serving) and all(attempt.ready for attempt in live):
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


def _stage(cluster: Cluster, stream: StreamRecord, run: Run, stage: Stage) -> StageStatus:
    own = [its for its in cluster.attempts_of(stream) if (its.generation, its.stage) == (run.generation, stage.name)]
    readings = Readings.of(cluster, stream)
    fresh, last = readings.fresh(own, cluster.now), filter(None, map(readings.last, own))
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
        node, sample = cluster.nodes[attempt.node], Readings.of(cluster, stream).last(attempt)
        return WorkerAddress(
            index=attempt.index,
            attempt=attempt.id,
            node=node.record.info.name,
            host=node.host,
            port=(sample.port or None) if sample else None,
            data_port=(sample.figures.data_port or None) if sample else None,
        )

    def version(run: Run) -> VersionWorkers:
        started = running(cluster, stream, run)
        stages = [
            StageWorkers(
                name=stage.name,
                size=len(slots := run.slots_of(stage)),
                done=[key.slot % SLOTS_PER_STAGE for key in slots if stream.is_done(key)],
                workers=[address(started[key]) for key in slots if key in started],
            )
            for stage in run.spec.stages
        ]
        return VersionWorkers(generation=run.generation, serving=run is stream.serving, stages=stages)

    return Discovery(versions=[] if stream.deleting else list(map(version, stream.runs)))
