"""What passes between a stream's workers and Berth: their environment, their figures, and discovery."""

from typing import Annotated

from msgspec import Meta, Struct

from berth.model.api.status import View

MAX_STAGES = 16
MAX_FIGURES_BYTES = 64 * 1024
MAX_METRICS = 32
MAX_METRIC_CHARS = 63

KEY_VARIABLE = "BERTH_STREAM_KEY"
"""64 hex digits, the same for all workers of a namespace that have a heartbeat. With it they know one another."""

Count = Annotated[int, Meta(ge=0, le=2**53)]
MetricName = Annotated[str, Meta(max_length=MAX_METRIC_CHARS)]


def parameter_variable(name: str) -> str:
    return f"BERTH_PARAM_{name.upper().replace('-', '_').replace('.', '_')}"


class Counters(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of events, since a worker started."""

    received: Count = 0
    emitted: Count = 0
    dropped: Count = 0
    """For want of room, on their way to this worker or from it to the next stage."""
    unsent: Count = 0
    """To subscribers that were too slow, or whose queries were too costly. Nobody else has lost them."""
    malformed: Count = 0
    late: Count = 0
    """Their window had closed."""
    errors: Count = 0
    """The user's code raised."""

    def __add__(self, other: "Counters") -> "Counters":
        sums = {name: min(getattr(self, name) + getattr(other, name), 2**53) for name in self.__struct_fields__}
        return Counters(**sums)


class Figures(Struct, frozen=True, kw_only=True, rename="camel", omit_defaults=True):
    """The JSON with which a worker may answer a heartbeat."""

    counters: Counters = Counters()
    metrics: Annotated[dict[MetricName, float], Meta(max_length=MAX_METRICS)] = {}
    subscribers: Count = 0
    data_port: Annotated[int, Meta(ge=0, le=65535)] = 0
    """Where other workers reach it, on its node's address."""
    last_error: str | None = None


class Sample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A worker, as its node has just found it. Rates are since the sample before, and None in the first."""

    attempt: str
    port: int
    figures: Figures = Figures()
    memory_bytes: int = 0
    cpu_millis: float | None = None
    rate: float | None = None
    drop_rate: float | None = None
    """Both in events a second."""


class WorkerAddress(View, kw_only=True):
    index: int
    attempt: str
    node: str
    host: str
    port: int | None
    data_port: int | None
    """Either is null until its node has told, as for a moment after the server has started; in gVisor, for good."""


class StageWorkers(View, kw_only=True):
    name: str
    size: int
    done: list[int]
    """The indexes whose workers have completed."""
    workers: list[WorkerAddress]
    """Those that have started, and are not being stopped."""


class VersionWorkers(View, kw_only=True):
    generation: int
    serving: bool
    """A version serves from when all its workers have started, until the next does."""
    stages: list[StageWorkers]


class Discovery(View, kw_only=True):
    versions: list[VersionWorkers]
    """The one that serves, if any, and then the one that is starting, if any."""
