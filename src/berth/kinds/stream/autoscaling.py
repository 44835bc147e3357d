"""Sizing a stream's stages by thresholds.

A stage is read once each period, and only while every worker that it has runs and has been heard from: one that is
still starting will soon take its share. Each change clears the readings, which were of another size.
"""

from collections import deque
from statistics import fmean

from berth.core.state.cluster import Cluster
from berth.kinds.stream.readings import Readings, Trend
from berth.kinds.stream.record import Run, StreamRecord
from berth.kinds.stream.spec import Autoscale, ScalingRule, Stage, StreamSpec
from berth.model.api.streams import Sample
from berth.model.quantities import CPU, CPU_POOL, MEMORY, amounts, seconds


def evaluate(cluster: Cluster, stream: StreamRecord, run: Run) -> None:
    trends = Readings.kept_for(cluster, stream).trends
    for stage in run.spec.stages:
        if (policy := stage.autoscale) is None:
            continue
        next_at = cluster.now + seconds(policy.every)
        if (trend := trends.setdefault(stage.name, Trend(next_at))).next_at > cluster.now:
            continue
        trend.next_at = next_at
        _read(trend, stage, policy, _samples(cluster, stream, run, stage))
        size, (wanted, why) = run.sizes[stage.name], verdict(policy, trend, run.sizes[stage.name])
        if wanted != size and cluster.now >= run.scaled_at.get(stage.name, 0) + seconds(policy.cool_down):
            run.sizes[stage.name], run.scaled_at[stage.name], trend.values = wanted, cluster.now, {}
            stream.reset_absent_slots()
            cluster.save(stream)
            words = f'Stage "{stage.name}" goes from {size} to {wanted} workers: {why}.'
            cluster.record_event(stream.key, "Scaled", words)


def _samples(cluster: Cluster, stream: StreamRecord, run: Run, stage: Stage) -> list[Sample]:
    """Workers that wait for room are left out, or a stage that has outgrown the cluster could never shrink."""
    live = [each for each in cluster.live(stream) if (each.generation, each.stage) == (run.generation, stage.name)]
    samples = Readings.of(cluster, stream).fresh(live, cluster.now)
    return samples if len(samples) == len(live) else []


def _read(trend: Trend, stage: Stage, policy: Autoscale, samples: list[Sample]) -> None:
    for position, rule in enumerate(policy.rules):
        values = [value for sample in samples if (value := _value(rule, stage, sample)) is not None]
        if values:
            trend.values.setdefault(position, deque(maxlen=rule.of)).append(fmean(values))
        else:
            trend.values.pop(position, None)


def _value(rule: ScalingRule, stage: Stage, sample: Sample) -> float | None:
    asked = amounts(stage.task.resources)
    match rule.metric:
        case "cpu":
            pooled = amounts({CPU_POOL + pool: text for pool, text in stage.task.cpu_pools.items()})
            millis = sum(pooled.values()) or asked.get(CPU) or 1000
            return None if sample.cpu_millis is None else 100 * sample.cpu_millis / millis
        case "memory":
            return 100 * sample.memory_bytes / asked[MEMORY] if asked.get(MEMORY) else None
        case "rate":
            return sample.rate
        case "dropRate":
            if sample.rate is None or sample.drop_rate is None:
                return None
            return 100 * sample.drop_rate / (sample.drop_rate + sample.rate) if sample.drop_rate else 0
        case "custom":
            return sample.figures.metrics.get(rule.name or "")


def verdict(policy: Autoscale, trend: Trend, size: int) -> tuple[int, str]:
    """The size that the readings call for, and why."""
    low = []
    for position, rule in enumerate(policy.rules):
        values, metric = trend.values.get(position, ()), rule.name or rule.metric
        if rule.above is not None and sum(value > float(rule.above) for value in values) >= rule.count:
            return min(size + policy.step_up, policy.max), f"{metric} is above {rule.above}"
        if rule.below is not None:
            fired = sum(value < float(rule.below) for value in values) >= rule.count
            low.append(f"{metric} is below {rule.below}" if fired else "")
    return (max(size - policy.step_down, policy.min), " and ".join(low)) if low and all(low) else (size, "")


def sizes_for(spec: StreamSpec, before: Run | None) -> dict[str, int]:
    """A stage keeps the size that autoscaling has found for it, unless the user has just named another."""
    earlier = {stage.name: stage for stage in before.spec.stages} if before else {}

    def size(stage: Stage) -> int:
        if before and stage.autoscale and stage.name in earlier and earlier[stage.name].workers == stage.workers:
            return min(max(before.sizes[stage.name], stage.autoscale.min), stage.autoscale.max)
        return stage.workers

    return {stage.name: size(stage) for stage in spec.stages}
