"""Questions that the server puts to a node over its link. They change no record, so no core sees them."""

from msgspec import Raw, Struct, field

from berth.model.link.files import FileQuestion
from berth.model.link.messages import NodeProblem

MAX_FOLLOWED_SLOTS = 100
MAX_LOG_CHUNK_BYTES = 256 * 1024
MAX_TUNNELS = 4096
"""In use, through the server and through one node."""
MAX_TUNNELS_PER_ACTOR = 256
TUNNEL_BEAT_S = 2.0
TUNNEL_IDLE_S = 30.0
"""How long the server keeps a tunnel that carries no call."""
ALARM_TIMEOUT_S = 300.0
"""How long a program may take over an alarm's request."""


class ReadLog(Struct, frozen=True, tag=True):
    attempt: str
    offset: int = 0
    wait_s: float = 0


class LogChunk(Struct, frozen=True):
    data: bytes
    offset: int
    """Where the next read goes on."""
    after_gap: bool = False
    """Some of what was asked for has been dropped."""


class FindTail(Struct, frozen=True, tag=True):
    """Where a log's last lines begin: at most so many, written at most so long ago."""

    attempt: str
    lines: int | None
    within_s: float | None = None


class Tail(Struct, frozen=True):
    offset: int
    lines: int
    """How many lines follow `offset`: fewer than were asked for if the log is short, and 0 if not asked."""


class ListInventory(Struct, frozen=True, tag="TakeCensus"):
    pass


class Inventory(Struct, frozen=True):
    """What is really on a host, read from the host and not from the agent's memory."""

    attempts: dict[str, list[str]]
    unowned: list[str]
    snapshots: list[str]
    logs: list[str]
    troubles: list[NodeProblem] = []
    disks: list[str] = []
    owners: dict[str, str] = {}
    """In words, whose each attempt and each disk is, as far as the agent remembers."""


class MeasureTask(Struct, frozen=True, tag=True):
    """From outside, so that it neither thaws the task nor counts as a use of it."""

    attempt: str


class TaskUsage(Struct, frozen=True):
    cpu_s: float
    memory_bytes: int
    cache_bytes: int = 0
    disk_bytes: int = 0


class OpenTunnel(Struct, frozen=True, tag=True):
    """Dial the server back, and join that WebSocket to an actor's guest.

    Its binary messages are the bytes of one request and its response. The node's text messages are each a
    `TunnelMessage`. The server sends no bytes before `Granted`, and ends the call by hanging up.

    If the tunnel is `reusable`, the server may end the call with `Release` instead. After `Released`, it may begin
    another with `Enter`.
    """

    ticket: str
    host: str
    keep_awake: bytes = field(default=b"", name="vigil")
    """A request that the node is to keep open by itself, if the guest answers the tunnel's with 200."""


class TunnelOpened(Struct, frozen=True):
    refusal: str | None = None


class FireAlarm(Struct, frozen=True, tag=True):
    """Make a POST to this very attempt's program or, with no path, let it run for a moment."""

    host: str
    attempt: str
    id: str
    name: str
    path: str | None = None


class AlarmFired(Struct, frozen=True):
    error: str | None = None
    missed: bool = False
    """The attempt was not reached, which is no fault of its program."""


class DescribeImage(Struct, frozen=True, tag=True):
    attempt: str


class ImageDescription(Struct, frozen=True, kw_only=True):
    """An attempt's image, as a task that changed nothing would have it."""

    digest: str
    env: dict[str, str]
    working_folder: str
    user: str
    entrypoint: tuple[str, ...]
    command: tuple[str, ...]


class ListBase(Struct, frozen=True, tag=True):
    """The names in a folder of an attempt's image, or of its base if it is a built one."""

    attempt: str
    folder: bytes


class BaseNames(Struct, frozen=True):
    names: list[bytes]


class Enter(Struct, frozen=True, tag=True):
    """As `OpenTunnel`, on a tunnel that is open and idle."""

    host: str
    keep_awake: bytes = b""


class Release(Struct, frozen=True, tag=True):
    keep_guest: bool
    """The request and the response were whole, and the guest will take another on the same connection."""


class Released(Struct, frozen=True, tag=True):
    """The node has read all of the call, and sends no more of it."""


class Granted(Struct, frozen=True, tag=True):
    attempt: str
    reusable: bool = False
    """An agent of release 0.1.0 knows neither `Release` nor `Enter`."""


class Refused(Struct, frozen=True, tag=True):
    """By the router, before `Granted` or after it."""

    status: int
    reason: str
    message: str


class Ended(Struct, frozen=True, tag=True):
    """The guest has hung up."""


class KeepAlive(Struct, frozen=True, tag="Beat"):
    """An end that is not reading, since its reader is slow, finds that the other has gone only by sending."""


TunnelMessage = Granted | Refused | Ended | KeepAlive | Released
Question = (
    FileQuestion | ReadLog | FindTail | ListInventory | MeasureTask | OpenTunnel | FireAlarm | DescribeImage | ListBase
)


class Call(Struct, frozen=True, tag=True):
    id: int
    question: Question


class Reply(Struct, frozen=True, tag=True):
    id: int
    answer: Raw = Raw(b"\xc0")
    error: str | None = None
    code: str | None = None
    """That of a `BerthError`, if the error is worded for the user."""
