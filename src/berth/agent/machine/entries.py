"""What the agent keeps on disk. These types are the journal's format: a field may be added only with a default."""

from msgspec import Struct, field

from berth.model.attempts import Ending, Launch, OutboundChange, Phase, Silence, Snapshot


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    attempt: str
    launch: Launch | None = None
    """None for an attempt that is known by its id alone, and so can only be removed."""
    phase: Phase = Phase.STARTING
    started: bool = False
    snapshot: Snapshot | None = None
    ending: Ending | None = None
    unready: bool = False
    silence: Silence = Silence.NONE
    work: str = ""
    withheld: bool = False
    restarts: int = 0
    consecutive_failures: int = field(default=0, name="setbacks")
    """Runs that ended early, which set the back-off before the node next restarts it."""
    last_run: Ending | None = None
    outbound: OutboundChange | None = None

    def amend(self, launch: Launch) -> Launch:
        """Its launch, as it would be ordered now."""
        return launch.with_outbound(self.outbound.rule) if self.outbound else launch


class Membership(Struct, frozen=True):
    """The cluster whose orders this node follows, and the newest of them that it has seen."""

    cluster: str | None = None
    era: str = ""
    revision: int = 0
