"""What the agent keeps on disk. These types are the journal's format: a field may be added only with a default."""

from msgspec import Struct

from berth.model.attempts import Ending, Launch, Phase, Silence, Snapshot


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    attempt: str
    launch: Launch | None = None
    """None for an attempt that is known by its name alone. All that can be done with one is to remove it."""
    phase: Phase = Phase.STARTING
    started: bool = False
    snapshot: Snapshot | None = None
    ending: Ending | None = None
    unready: bool = False
    silence: Silence = Silence.NONE
    withheld: bool = False
    restarts: int = 0
    setbacks: int = 0
    """Short runs in a row, which set the pause before the node's next restart of it."""
    last_run: Ending | None = None


class Membership(Struct, frozen=True):
    """Whose orders this node follows, and the newest that it has seen."""

    cluster: str | None = None
    era: str = ""
    revision: int = 0
