"""What the calls on an actor return."""

import posixpath
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from ssl import SSLContext
from typing import Literal, Self

from berth.client.api import Json
from berth.model.errors import BerthError

_SHOWN_CHARS = 2000


@dataclass(frozen=True)
class Output:
    """A piece of what a command wrote. A terminal's is all `stdout`."""

    stream: Literal["stdout", "stderr"]
    data: bytes
    text: str
    """As UTF-8, with U+FFFD for what is not. A character that two pieces share comes whole with the second."""


@dataclass(frozen=True, repr=False)
class Result:
    """How a command ended, and the end of what it wrote."""

    exit_code: int
    timed_out: bool
    stdout_bytes: bytes
    stderr_bytes: bytes
    dropped_bytes: int
    """Output that is not here: it was beyond `keep_bytes`, or was written while nobody was attached."""
    out_of_memory: bool = False
    """It was killed for taking its sandbox past the memory limit."""

    @cached_property
    def stdout(self) -> str:
        return self.stdout_bytes.decode(errors="replace")

    @cached_property
    def stderr(self) -> str:
        return self.stderr_bytes.decode(errors="replace")

    @property
    def ok(self) -> bool:
        return self.exit_code == 0 and not self.timed_out

    def check(self) -> Self:
        """Raises `CommandFailed` unless it is `ok`."""
        if not self.ok:
            raise CommandFailed(self)
        return self

    def __repr__(self) -> str:
        ends = f"stdout={self.stdout[-_SHOWN_CHARS:]!r}, stderr={self.stderr[-_SHOWN_CHARS:]!r}"
        killed = "out_of_memory=True, " if self.out_of_memory else ""
        return f"Result(exit_code={self.exit_code}, timed_out={self.timed_out}, {killed}{ends})"


class CommandFailed(BerthError):
    """Raised only where it was asked for, with `check`."""

    def __init__(self, result: Result) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        how = "ran out of time" if self.result.timed_out else f"exited with {self.result.exit_code}"
        how = "was killed for lack of memory" if self.result.out_of_memory else how
        words = (self.result.stderr or self.result.stdout)[-_SHOWN_CHARS:].strip()
        return f"The command {how}." + (f" It ended with:\n{words}" if words else "")


@dataclass(frozen=True)
class CommandInfo:
    id: str
    command: list[str]
    pid: int
    background: bool
    tty: bool
    running: bool
    exit_code: int | None
    timed_out: bool
    out_of_memory: bool = False

    @classmethod
    def read(cls, item: Json) -> Self:
        flags = {name: bool(item.get(name)) for name in ("background", "tty", "running")}
        ending = {"exit_code": item.get("exitCode"), "timed_out": bool(item.get("timedOut"))}
        ending["out_of_memory"] = bool(item.get("outOfMemory"))
        return cls(item["id"], item["command"], item["pid"], **flags, **ending)  # type: ignore[arg-type]


@dataclass(frozen=True)
class Entry:
    """Something in a folder. A name that is not UTF-8 is spelt as `os.fsdecode` would, and can be passed back."""

    name: str
    path: str
    type: Literal["file", "folder", "link", "other"]
    size: int
    mode: int
    modified: float
    """In seconds since 1970."""
    target: str | None = None
    owner: str | None = None
    """With `group`, a name, or else a number as text. A volume's entries have neither."""
    group: str | None = None

    @classmethod
    def read(cls, item: Json, path: str) -> Self:
        size, mode, modified = int(item["size"]), int(item["mode"]), float(item["modified"])
        target, owner, group = map(item.get, ("target", "owner", "group"))
        return cls(item["name"], path, item["type"], size, mode, modified, target, owner, group)


@dataclass(frozen=True)
class FileEvent:
    """A move is `moved` at the name that was left, and `created` at the new one."""

    type: Literal["created", "modified", "attributes", "removed", "moved"]
    name: str
    """Relative to the folder that is watched, which is itself `.`."""
    path: str


def path_below(folder: str, name: str, depth: int | None = None) -> str:
    """A sandbox chose the name, and a caller may well join it to a local path."""
    if {"", ".", ".."}.intersection(parts := name.split("/")) or len(parts) > (depth or len(parts)):
        raise ValueError(f"a file named {name!r}")
    return posixpath.join(folder, name)


@dataclass(frozen=True)
class Endpoint:
    """How any HTTP client reaches a port of an actor: `httpx.get(it.url, headers=it.headers, verify=it.ssl)`."""

    url: str
    headers: dict[str, str] = field(repr=False)
    ssl: SSLContext | None = field(default=None, repr=False, compare=False)
    """Off loopback `url` is `https://`, and this trusts the cluster's routers."""


@dataclass(frozen=True)
class Usage:
    """A limit is None if there is none, or the actor is asleep."""

    awake: bool
    cpu_seconds: float
    """Since it woke."""
    cpus: float | None
    memory_bytes: int
    memory_limit_bytes: int | None
    disk_bytes: int
    disk_limit_bytes: int | None

    @classmethod
    def read(cls, item: Json) -> Self:
        return cls(
            awake=item["awake"],
            cpu_seconds=item.get("cpuSeconds", 0),
            cpus=item.get("cpus"),
            memory_bytes=item.get("memoryBytes", 0),
            memory_limit_bytes=item.get("memoryLimitBytes"),
            disk_bytes=item.get("diskBytes", 0),
            disk_limit_bytes=item.get("diskLimitBytes"),
        )


@dataclass(frozen=True)
class Snapshot:
    id: str
    taken_at: datetime
    size_bytes: int


@dataclass(frozen=True)
class Alarm:
    at: datetime
    path: str | None
    failures: int
    problem: str | None
    failed: bool
    """Berth has given up on it."""

    @classmethod
    def read(cls, item: Json) -> Self:
        return cls(datetime.fromisoformat(item["at"]), item["path"], item["failures"], item["problem"], item["failed"])


@dataclass(frozen=True)
class ActorInfo:
    state: str
    reason: str | None
    message: str | None
    template: str
    revision: int
    """The generation of its template that it runs."""
    labels: dict[str, str]
    snapshots: dict[str, Snapshot]
    """Those that have names."""
    forked_from: str | None
    awake_until: datetime | None
    deadline: datetime | None
    paused_at: datetime | None
    expires_at: datetime | None
    alarms: dict[str, Alarm]
    raw: Json = field(repr=False)
    """The whole object, as `berth get -o json` prints it."""

    @classmethod
    def read(cls, item: Json) -> Self:
        status = item["status"]
        return cls(
            state=status["state"],
            reason=status.get("reason"),
            message=status.get("message"),
            template=item["spec"]["template"],
            revision=status.get("revision", 0),
            labels=item["metadata"].get("labels", {}),
            snapshots={
                name: Snapshot(each["id"], datetime.fromisoformat(each["takenAt"]), each["sizeBytes"])
                for name, each in status.get("snapshots", {}).items()
            },
            forked_from=status.get("forkedFrom"),
            awake_until=_timestamp(status.get("awakeUntil")),
            deadline=_timestamp(status.get("deadline")),
            paused_at=_timestamp(status.get("pausedAt")),
            expires_at=_timestamp(status.get("expiresAt")),
            alarms={each["name"]: Alarm.read(each) for each in status.get("alarms", ())},
            raw=item,
        )


def _timestamp(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)
