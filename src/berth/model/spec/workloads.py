"""The parts of a spec that several kinds of workload have, or that reach the scheduler or a node."""

from enum import StrEnum
from typing import Annotated, Protocol, runtime_checkable

from msgspec import Meta

from berth.model.names import HEARTBEAT_PATH
from berth.model.spec.fields import Duration, Members, Spec


class Recovery(Spec, frozen=True, kw_only=True):
    """How long starts may take, and how failures are retried."""

    accept_timeout: Duration = "30s"
    """How long a node may take to accept an attempt."""
    start_timeout: Duration = "2m"
    """How long an attempt may take to become ready, from the last progress of a pull or a fetch. It is also how long an
    actor may be unresponsive."""
    max_failures: Annotated[int, Meta(ge=1, le=1000)] = 5
    """After this many consecutive failures of its own, a workload is `Failed` and an actor is `Crashed`."""
    resubmit: bool = True
    """Whether to try again after a platform fault."""


class Condition(StrEnum):
    """The states that services and jobs in the same namespace must reach first. `running` means ready. No two
    dependencies may set the same variables."""

    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"


Dependencies = Annotated[dict[str, Condition], Meta(title="dependencies")]


class Restart(StrEnum):
    ALWAYS = "always"
    ON_FAILURE = "onFailure"
    NEVER = "never"

    def applies(self, *, failed: bool) -> bool:
        return self is Restart.ALWAYS or (self is Restart.ON_FAILURE and failed)


class Slices(Spec, frozen=True, kw_only=True):
    """Keeps each run of `size` members in one domain of the topology level `label`."""

    size: Members
    """It must divide `count`."""
    label: str


class Closeness(Spec, frozen=True, kw_only=True):
    """How close together members are placed. Set at most one of `required`, `preferred` and `unconstrained`."""

    required: str | None = None
    """A node label. All members are placed in one domain of that level."""
    preferred: str | None = None
    """A node label. Members are placed in one domain of that level if possible."""
    unconstrained: bool = False
    """Any nodes will do."""
    slices: Slices | None = None
    """Not with `minCount` or `completions`. In a job with groups, only a group can have slices."""


class Heartbeat(Spec, frozen=True, kw_only=True):
    """The node polls each worker. The first answer marks the worker as started, and answers may carry metrics."""

    http: str = HEARTBEAT_PATH
    """A path at the worker's port."""
    every: Duration = "1s"
    """At least 100 ms."""
    timeout: Duration = "15s"
    """A worker that does not answer for this long is replaced. It must be longer than `every`."""


@runtime_checkable
class Queued(Protocol):
    """The fields by which a spec names its queue and its priority."""

    @property
    def queue(self) -> str | None: ...
    @property
    def priority(self) -> int: ...
    @property
    def priority_class(self) -> str | None: ...
