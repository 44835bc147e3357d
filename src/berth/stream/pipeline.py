"""The builder of a pipeline. It only describes one: nothing runs, and each call returns a new value."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, Generic, TypedDict, TypeVar, Unpack, overload

from berth.model.api.streams import MAX_STAGES
from berth.model.names import check_name, suggestion
from berth.stream import operators
from berth.stream.sources import Context, Followed, Pulled, Pushed, Source
from berth.stream.windows import MAX_OPEN, ByClock, ByCount, ByEventTime, Reduction, Window

T = TypeVar("T")
U = TypeVar("U")
A = TypeVar("A")
K = TypeVar("K", bound=Hashable)


class StageOptions(TypedDict, total=False):
    """Fields of a Stream's stage and of its task. What lies within them is written as in a manifest."""

    workers: int
    resources: Mapping[str, str]
    env: Mapping[str, Any]
    node_selector: Mapping[str, str]
    tolerations: Sequence[str]
    one_per_node: bool
    spread_by: str
    autoscale: Mapping[str, Any]
    heartbeat: Mapping[str, str]


@dataclass(frozen=True)
class Stage:
    name: str
    options: StageOptions
    schema: Any = Any
    """What the events that come from the stage before are decoded as."""
    key: Callable[[Any], Hashable] | None = None
    """Called in the stage before."""
    reduction: Reduction | None = None
    steps: tuple[operators.Operator, ...] = ()

    def __post_init__(self) -> None:
        check_name(self.name)
        known = list(StageOptions.__annotations__)
        for option in self.options.keys() - known:
            raise TypeError(f'The stage "{self.name}" has no option "{option}". {suggestion(option, known)}')
        if not isinstance(self.workers, int) or self.workers < 1:
            raise ValueError(f'The stage "{self.name}" cannot have {self.workers!r} workers. Give it 1 or more.')

    @property
    def workers(self) -> int:
        return self.options.get("workers", 1)


@dataclass(frozen=True)
class Pipeline:
    source: Source
    stages: tuple[Stage, ...]
    parameters: Mapping[str, str] = field(default_factory=dict)
    """Those that its file declares, with the values that it was loaded with."""


@dataclass(frozen=True)
class Flow(Generic[T]):
    """A pipeline so far, whose events are of type `T`."""

    _source: Source
    _stages: tuple[Stage, ...]

    def map(self, function: Callable[[T], U]) -> "Flow[U]":
        return self._then(partial(operators.mapped, function))

    def filter(self, wanted: Callable[[T], object]) -> "Flow[T]":
        return self._then(partial(operators.filtered, wanted))

    def flat_map(self, function: Callable[[T], Iterable[U]]) -> "Flow[U]":
        return self._then(partial(operators.flattened, function))

    def parse(self, schema: type[U]) -> "Flow[U]":
        """Make JSON text, or plain data, into a dataclass or the like. What does not fit is malformed."""
        return self.map(operators.parser(schema))

    def measure(self, metric: str, value: Callable[[T], float]) -> "Flow[T]":
        """Set a metric of the worker from each event."""
        return self._then(partial(operators.measured, metric, value))

    def stage(self, name: str, *, schema: type[T] | None = None, **options: Unpack[StageOptions]) -> "Flow[T]":
        """Begin a stage whose workers take batches in turn. Without `schema`, events arrive as plain data."""
        return self._begin(Stage(name, options, schema or Any))

    def key_by(
        self,
        key: Callable[[T], K],
        *,
        stage: str | None = None,
        schema: type[T] | None = None,
        **options: Unpack[StageOptions],
    ) -> "Keyed[K, T]":
        """Begin a stage in which one worker gets all the events of a key."""
        return Keyed(self._begin(Stage(stage or f"stage-{len(self._stages) + 1}", options, schema or Any, key)))

    def sink(self, function: Callable[[T], object] | None = None) -> Pipeline:
        """End the pipeline. Each event goes to `function`, if there is one, and then to the subscribers."""
        flow = self._then(partial(operators.observed, function)) if function else self
        return Pipeline(flow._source, flow._stages)

    def _then(self, step: operators.Operator) -> "Flow[Any]":
        return self._amend(steps=(*self._stages[-1].steps, step))

    def _amend(self, **changes: Any) -> "Flow[Any]":
        return Flow(self._source, (*self._stages[:-1], replace(self._stages[-1], **changes)))

    def _begin(self, stage: Stage) -> "Flow[T]":
        if any(stage.name == earlier.name for earlier in self._stages):
            raise ValueError(f'Two stages are named "{stage.name}". Give each a name of its own.')
        if len(self._stages) >= MAX_STAGES:
            raise ValueError(f"A pipeline has at most {MAX_STAGES} stages. Let a second stream follow this one.")
        return Flow(self._source, (*self._stages, stage))


@dataclass(frozen=True)
class Keyed(Generic[K, T]):
    _flow: Flow[T]

    def window(self, window: ByClock | ByCount | ByEventTime[T], *, max_open: int = MAX_OPEN) -> "Windowed[K, T]":
        """A worker holds at most `max_open` values, one for each key in each window, and drops what needs more."""
        return Windowed(self._flow, window, max_open)

    def events(self) -> Flow[T]:
        """The events as they are, for steps that keep state of their own."""
        return self._flow


@dataclass(frozen=True)
class Windowed(Generic[K, T]):
    _flow: Flow[T]
    _window: ByClock | ByCount | ByEventTime[T]
    _max_open: int

    def reduce(self, add: Callable[[A, T], A], initial: Callable[[], A]) -> Flow[Window[K, A]]:
        """Fold each key's events in each window, starting from `initial()`. The events themselves are not kept."""
        return self._flow._amend(reduction=Reduction(self._window, add, initial, self._max_open))


@overload
def source(
    events: Callable[[Context], Iterable[T]], *, stage: str = ..., **options: Unpack[StageOptions]
) -> Flow[T]: ...
@overload
def source(events: Iterable[T], *, stage: str = ..., **options: Unpack[StageOptions]) -> Flow[T]: ...
def source(
    events: Callable[[Context], Iterable[T]] | Iterable[T], *, stage: str = "source", **options: Unpack[StageOptions]
) -> Flow[T]:
    """Events that are pulled, no faster than the pipeline takes them. Of an iterable, each worker keeps every n-th."""
    read = events if callable(events) else partial(_share, events)
    return Flow(Pulled(read), (Stage(stage, options),))


def pushed(*, stage: str = "source", **options: Unpack[StageOptions]) -> Flow[Any]:
    """Events that are sent to the stream as `POST /events`."""
    return Flow(Pushed(), (Stage(stage, options),))


def follow(
    stream: str, *, query: str | None = None, stage: str = "source", **options: Unpack[StageOptions]
) -> Flow[Any]:
    """The events of another stream in the namespace, through its upgrades."""
    return Flow(Followed(check_name(stream), query), (Stage(stage, options),))


def _share(events: Iterable[T], context: Context) -> Iterable[T]:
    return islice(events, context.index, None, context.workers)
