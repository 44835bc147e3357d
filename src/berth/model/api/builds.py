"""A build: the recipe that a client sends, and how it has gone. Dockerfiles and other formats are turned into this.

Words are as in a Dockerfile: quotes and backslashes are removed, and `$NAME` is replaced, once the variables are known.
"""

from datetime import datetime
from typing import Annotated, Any

from msgspec import Meta, Struct

from berth.model.api.status import State

MAX_STEPS = 256
"""In all the stages of one build."""
MAX_STAGES = 16

Word = Annotated[str, Meta(max_length=100_000, pattern=r"^[^\x00]*$")]


class _Part(Struct, frozen=True, kw_only=True, omit_defaults=True, rename="camel", forbid_unknown_fields=True):
    pass


class _Step(_Part, frozen=True, kw_only=True, tag_field="type", tag=str.lower):
    title: Word = ""
    """What progress and errors call it."""
    fresh: bool = False
    """It and all after it are run, whatever the cache has."""


class Run(_Step, frozen=True, kw_only=True):
    command: Word | tuple[Word, ...]
    """Text is for the shell."""
    user: Word | None = None


class Copy(_Step, frozen=True, kw_only=True):
    sources: Annotated[tuple[Word, ...], Meta(min_length=1, max_length=256)]
    destination: Word
    upload: Word = ""
    stage: int | None = None
    """The sources are in that upload, or else in this earlier stage."""
    owner: Word | None = None
    mode: Annotated[int, Meta(ge=0, le=0o7777)] | None = None
    unpack: bool = False
    """A source that is a tar archive stands for its contents."""


class Env(_Step, frozen=True, kw_only=True):
    values: dict[Word, Word]


class Arg(_Step, frozen=True, kw_only=True):
    """Variables for the rest of the stage, which the image does not keep."""

    values: dict[Word, Word]


class Workdir(_Step, frozen=True, kw_only=True):
    path: Word


class User(_Step, frozen=True, kw_only=True):
    user: Word


class Shell(_Step, frozen=True, kw_only=True):
    command: Annotated[tuple[Word, ...], Meta(min_length=1)]


class Entrypoint(_Step, frozen=True, kw_only=True):
    command: Word | tuple[Word, ...]


class Cmd(_Step, frozen=True, kw_only=True):
    command: Word | tuple[Word, ...]


Step = Run | Copy | Env | Arg | Workdir | User | Shell | Entrypoint | Cmd


class Stage(_Part, frozen=True, kw_only=True):
    base: Word | int
    """An image, as a task names one, or an earlier stage."""
    title: Word = ""
    steps: tuple[Step, ...] = ()


class Recipe(_Part, frozen=True, kw_only=True):
    stages: Annotated[tuple[Stage, ...], Meta(min_length=1, max_length=MAX_STAGES)]
    """The last is the image. Another is built only if one that is built refers to it."""
    no_cache: bool = False
    timeout_s: Annotated[float, Meta(gt=0, le=6 * 3600)] = 3600
    outbound: Any = None
    """As in a task. The default is `allow`."""
    memory: Word = "4Gi"
    registry_secret: Word | None = None
    command_user: Word | None = None
    """As in a template. With `user`, steps on `host` have that account's Python environment."""


class LogLine(Struct, frozen=True, rename="camel", omit_defaults=True):
    time: datetime
    text: str
    is_output: bool = False
    """A step's command wrote it."""


class BuildView(Struct, kw_only=True, rename="camel"):
    id: str
    image: str
    state: State
    """`Pending` until it has its recipe, then `Running`, and last `Succeeded` or `Failed`."""
    message: str | None = None
    step: str | None = None
    """The title of the one that is running, or has failed."""
    version: str | None = None
    lines: list[LogLine] = []
    """A page of its log."""
    offset: int = 0
    """Where the next page begins."""
