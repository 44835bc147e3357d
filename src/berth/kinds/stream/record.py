"""What is stored of a stream: its runs and the slots that they fill, its revisions, and how far its rollout has got."""

from msgspec import Struct, field

from berth.core.policy.plan import SlotKey
from berth.core.records.attempts import Attempt
from berth.core.records.objects import SLOTS_PER_STAGE, ResolvedTask, position
from berth.core.state.cluster import Cluster
from berth.kinds.rollouts import Revision, Rollout
from berth.kinds.schedules import Scheduled
from berth.kinds.stream.spec import Stage, Stream, StreamSpec, runs_alike, stage_named
from berth.model.api.streams import MAX_STAGES, Counters
from berth.model.attempts import Ending
from berth.model.quantities import seconds
from berth.model.spec.manifests import Manifest


class Run(Struct, kw_only=True, omit_defaults=True):
    """One revision of a stream, with its workers."""

    generation: int
    lane: int
    """0 or 1. Two runs side by side have different slots, so that neither's failures count against the other."""
    spec: StreamSpec
    resolved: list[ResolvedTask]
    sizes: dict[str, int]
    admitted: bool = False
    """Its workers have been placed together. From then on each is replaced alone."""
    serving_since: float = 0
    scaled_at: dict[str, float] = {}
    counters: dict[str, Counters] = {}
    """For each stage, those of the workers that have ended."""

    def slots_of(self, stage: Stage) -> list[SlotKey]:
        position = next(at for at, each in enumerate(self.spec.stages) if each.name == stage.name)
        first = (self.lane * MAX_STAGES + position) * SLOTS_PER_STAGE
        return [SlotKey(first + index, self.generation) for index in range(self.sizes[stage.name])]

    @property
    def slots(self) -> list[SlotKey]:
        return [key for stage in self.spec.stages for key in self.slots_of(stage)]

    def has_in_lane(self, attempt: Attempt) -> bool:
        return attempt.slot // (MAX_STAGES * SLOTS_PER_STAGE) == self.lane


class StreamRevision(Revision, kw_only=True):
    spec: StreamSpec


class StreamRecord(Scheduled, kw_only=True, tag="StreamRecord"):
    manifest: Stream
    serving: Run | None = None
    incoming: Run | None = field(default=None, name="coming")
    """It takes over when all its workers have started. A newer one takes its place, so there is never a backlog."""
    last: Run | None = None
    """The newest, if that has failed or ended: kept for its logs and its counters."""
    revisions: list[StreamRevision] = field(default_factory=list, name="versions")
    stalled: Ending | None = None
    """Why the newest was given up on, while an older one serves."""
    ended: Ending | None = None
    resubmits: int = 0
    moved_at: float = 0
    moved: int = 0
    """When the latest round of a drain began, and how many workers it has moved."""

    @property
    def runs(self) -> list[Run]:
        return [run for run in (self.serving, self.incoming) if run]

    @property
    def kept_runs(self) -> list[Run]:
        return [run for run in (self.serving, self.incoming, self.last) if run]

    @property
    def rollout(self) -> Rollout:
        return Rollout.STALLED if self.stalled else (Rollout.OVER, Rollout.STEADY, Rollout.ROLLING)[len(self.runs)]

    @property
    def round_ends_at(self) -> float:
        """That of the latest round of a drain."""
        return self.moved_at + seconds(self.manifest.spec.drain.every)

    @property
    def slot_count(self) -> int:
        return sum(sum(run.sizes.values()) for run in self.kept_runs)

    @property
    def slots_with_logs(self) -> list[int]:
        return [key.slot for run in self.kept_runs for key in run.slots]

    @property
    def positions(self) -> list[str]:
        sizes = [each for run in self.runs for each in run.sizes.items()]
        sizes = sizes or [(stage.name, stage.workers) for stage in self.manifest.spec.stages]
        return list(dict.fromkeys(position(index, stage) for stage, size in sizes for index in range(size)))

    @property
    def images(self) -> set[str]:
        return {version for run in self.kept_runs for each in run.resolved for version in each.task.built}

    def has_had(self, manifest: Manifest) -> bool:
        return isinstance(manifest, Stream) and any(runs_alike(each.spec, manifest.spec) for each in self.revisions)

    def stage_size(self, stage: str) -> int:
        sizes = (run.sizes[stage.lower()] for run in self.runs if stage.lower() in run.sizes)
        return next(sizes, 0) or stage_named(self.key, self.manifest.spec, stage).workers

    def is_done(self, key: SlotKey) -> bool:
        return key.slot in self.slots and self.slots[key.slot].done

    def to_run(self, run: Run) -> set[SlotKey]:
        return {key for key in run.slots if not self.is_done(key)}

    def reset_absent_slots(self) -> None:
        """A slot that no run has any more starts with no failures if one has it again."""
        present = {key.slot for run in self.runs for key in run.slots}
        for index, slot in self.slots.items():
            if index not in present:
                slot.start_over()


def running(cluster: Cluster, stream: StreamRecord, run: Run) -> dict[SlotKey, Attempt]:
    """Its workers that have started, and are not being stopped."""
    return {SlotKey.of(its): its for its in cluster.live(stream) if its.ready and its.generation == run.generation}


def is_whole(cluster: Cluster, stream: StreamRecord, run: Run) -> bool:
    return stream.to_run(run) <= running(cluster, stream, run).keys()
