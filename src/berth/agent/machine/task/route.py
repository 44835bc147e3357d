"""The state of a task's route in its node's router."""

from enum import Enum, auto

from berth.agent.machine.context import Context
from berth.agent.machine.effects import CloseRoute, HoldRoute, OpenRoute
from berth.agent.machine.entries import Entry
from berth.model.attempts import Address, Launch, Phase


class RouteState(Enum):
    CLOSED = auto()
    HELD = auto()
    """Requests in flight go on, and no new one is delivered."""
    SUSPENDING = auto()
    """It is held, and the checkpoint is ending whatever is still in flight."""
    OPEN = auto()


class Route:
    def __init__(self, context: Context, launch: Launch | None) -> None:
        self._context = context
        self.host = launch.workload.host if launch and launch.routed else None
        self._exclusive = bool(launch and launch.single_writer)
        self._state = RouteState.CLOSED

    def update(self, entry: Entry, address: Address | None, *, gone: bool, paused: bool, suspending: bool) -> None:
        """`gone`: the program has exited, or is being destroyed. `paused`: it is being saved."""
        if not (self.host and entry.launch and address):
            return
        if (state := self._wanted(entry, gone, paused)) is RouteState.HELD and suspending:
            state = RouteState.SUSPENDING
        if state is self._state:
            return
        self._state, launch = state, entry.launch
        match state:
            case RouteState.OPEN:
                booting = self._exclusive and not (launch.restores_memory or launch.task.ready or launch.task.passive)
                self._context.emit(OpenRoute(self.host, entry.attempt, address, self._exclusive, launch.guard, booting))
            case RouteState.HELD | RouteState.SUSPENDING:
                self._context.emit(HoldRoute(self.host, entry.attempt, state is RouteState.SUSPENDING))
            case RouteState.CLOSED:
                self._context.emit(CloseRoute(self.host, entry.attempt))

    def _wanted(self, entry: Entry, gone: bool, paused: bool) -> RouteState:
        if gone or entry.phase is Phase.ENDED:
            return RouteState.HELD if entry.phase is Phase.CHECKPOINTING else RouteState.CLOSED
        blocked = self._context.fenced if self._exclusive else entry.unready or entry.withheld
        if entry.phase is Phase.RUNNING and not (blocked or paused):
            return RouteState.OPEN
        return RouteState.CLOSED if self._state is RouteState.CLOSED else RouteState.HELD
