"""Asks the server to wake the hosts that requests are waiting for, and repeats that for as long as they wait."""

from berth.agent.machine.context import Context, RepeatWake
from berth.agent.machine.events import DemandChanged
from berth.agent.machine.link import Link
from berth.model.link.messages import WAKE_REPEAT_S, Wake


class WakeRequests:
    def __init__(self, context: Context, link: Link) -> None:
        self._context, self._link = context, link
        self._wanted: dict[str, bool] = {}
        """For each host, whether a waiting request has passed its guard."""
        self.due: dict[str, None] = {}

    def demand_changed(self, event: DemandChanged) -> None:
        if event.wanted:
            self._wanted[event.host] = event.authorized
            self.due[event.host] = None
        else:
            self._wanted.pop(event.host, None)
            self.due.pop(event.host, None)
            self._context.timers.set(RepeatWake(event.host), None)

    def repeat(self, host: str) -> None:
        if host in self._wanted:
            self.due[host] = None

    def repeat_all(self) -> None:
        self.due |= dict.fromkeys(sorted(self._wanted))

    def send_due(self) -> None:
        for host in self.due:
            self._link.send(Wake(host, self._wanted[host]))
            self._context.set_timer(RepeatWake(host), WAKE_REPEAT_S)
        self.due = {}
