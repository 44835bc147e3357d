"""The parts of a spec that several kinds of workload have, or that reach the scheduler or a node."""

from enum import StrEnum
from typing import Annotated, Protocol

from msgspec import Meta

from berth.model.names import HEARTBEAT_PATH
from berth.model.spec.fields import Duration, Members, Spec


class Recovery(Spec, frozen=True, kw_only=True):
    accept_timeout: Duration = "30s"
    start_timeout: Duration = "2m"
    max_failures: Annotated[int, Meta(ge=1, le=1000)] = 5
    resubmit: bool = True


class Access(StrEnum):
    """Whether the router demands an actor's token."""

    AUTO = "auto"
    """If it listens off loopback."""
    TOKEN = "token"
    PUBLIC = "public"


class Condition(StrEnum):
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
    """Each run of `size` members sits in one domain of the level `label`."""

    size: Members
    label: str


class Closeness(Spec, frozen=True, kw_only=True):
    """How close together members must be. At most one of the first three is set."""

    required: str | None = None
    preferred: str | None = None
    unconstrained: bool = False
    slices: Slices | None = None


class Heartbeat(Spec, frozen=True, kw_only=True):
    """A worker's node asks it for one. The first makes it started, and the answer may carry its `Figures`."""

    http: str = HEARTBEAT_PATH
    every: Duration = "1s"
    timeout: Duration = "15s"
    """A worker that gives none for this long is hung."""


class Queued(Protocol):
    """The fields by which a spec names its queue and its priority."""

    @property
    def queue(self) -> str | None: ...
    @property
    def priority(self) -> int: ...
    @property
    def priority_class(self) -> str | None: ...
