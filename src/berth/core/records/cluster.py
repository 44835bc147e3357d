"""The rows that belong to no workload: nodes, files that are shared or to be deleted, and the database's identity."""

from msgspec import Struct, field

from berth.core.records.objects import Row
from berth.model.attempts import Ending
from berth.model.link.messages import Artifact, NodeInfo

MAX_ERAS = 32
SERVER = ""
"""In place of a node's name: the server's own snapshot folder."""


class NodeRecord(Row, kw_only=True, tag="NodeRecord"):
    info: NodeInfo
    uid: str
    created_at: float
    heard_at: float
    """Stored only when something else changes: a heartbeat costs no write."""
    absence: Ending | None = None
    """Why the node cannot take work: it is past its lease, or has left."""
    cordoned: bool = False
    lease_s: float = 0
    """The longest lease that it may be acting on. A server restarted with a shorter one must still wait that out."""

    @property
    def row_id(self) -> str:
        return f"Node/{self.info.name.lower()}"


class Tombstone(Row, kw_only=True, tag="Garbage"):
    """A file whose deletion its node has yet to confirm."""

    node: str
    artifact: Artifact = field(name="leftover")
    since: float

    @property
    def row_id(self) -> str:
        return f"Garbage/{self.node}/{self.artifact.sort}/{self.artifact.id}"


class SharedSnapshot(Row, kw_only=True, tag="Share"):
    """A snapshot that has had more than one holder. They are counted, as most are not in memory."""

    id: str
    holders: int
    nodes: list[str] = []
    """Those to which holders that have let go had brought a copy."""

    @property
    def row_id(self) -> str:
        return f"Share/{self.id}"


class Tally(Row, kw_only=True, tag="Tally"):
    """The sum of `counted` over a namespace's rows, most of which are not in memory."""

    namespace: str
    stored_bytes: dict[str, int] = {}

    @property
    def row_id(self) -> str:
        return f"Tally/{self.namespace}"


class Restoration(Struct, kw_only=True, omit_defaults=True):
    """This database came out of a backup. Its ids sort by age, with those of eras and attempts."""

    incarnation: str
    backup_at: float
    confirmed: str | None = None
    """An id made when an admin confirmed it."""
    eras: list[str] = []
    """Those of the nodes that were waiting then, whatever the clocks said."""


class Identity(Row, kw_only=True, tag="Identity"):
    """Lets a node tell this database from another, and from an older copy of this one that has since moved on."""

    cluster: str
    revision: int = 0
    """Rises with every commit."""
    eras: dict[str, int] = {}
    """Each of the latest runs of a server that wrote anything, oldest first, and the last revision that it wrote."""
    restored: Restoration | None = None
    tallied: bool = False
    """Every row is in its namespace's tally as it stands. Release 0.1.0 kept none, and a restore amends rows."""

    def advance(self, era: str) -> None:
        self.revision = self.eras[era] = self.revision + 1
        if len(self.eras) > MAX_ERAS:
            del self.eras[next(iter(self.eras))]

    def has_seen(self, era: str, revision: int) -> bool:
        forgotten_up_to = next(iter(self.eras.values())) if len(self.eras) == MAX_ERAS else 0
        return revision <= self.eras.get(era, forgotten_up_to)

    def mark_restored(self, backup_at: float, incarnation: str) -> bool:
        self.restored, self.tallied = Restoration(incarnation=incarnation, backup_at=backup_at), False
        return True
