"""When a node restarts a replica by itself.

Restarting is the server's business, and makes a new attempt. But a node that is cut off must keep its services
going, so if an end goes unacknowledged it runs the same attempt again, and tells the server when it can. A
fixed-node replica stays on standby even after the server has heard of its end, until its successor arrives.
"""

from berth.agent.machine.entries import Entry
from berth.core.lifecycle import Fault, fault_of
from berth.core.timers import STEADY_AFTER_S, back_off_s
from berth.model.attempts import Phase
from berth.model.status import Reason

SERVER_FIRST_S = 2.0


def is_due(entry: Entry) -> bool:
    service = entry.launch.service if entry.launch else None
    if not (service and entry.phase is Phase.ENDED and entry.ending):
        return False
    if _ended_itself(entry):
        failed = entry.ending.reason is not Reason.COMPLETED
        return (entry.started or service.pinned) and service.restart.applies(failed=failed)
    # Its machine went down. Any other replica has been placed elsewhere meanwhile.
    return service.pinned and entry.ending.reason is not Reason.STOPPED


def pause_s(entry: Entry, ran_s: float) -> float:
    return SERVER_FIRST_S + back_off_s(_setbacks(entry, ran_s))


def next_run(entry: Entry, ran_s: float) -> Entry:
    return Entry(
        attempt=entry.attempt,
        launch=entry.launch,
        started=entry.started,
        unready=entry.started,
        restarts=entry.restarts + 1,
        setbacks=_setbacks(entry, ran_s),
        last_run=entry.ending,
    )


def _ended_itself(entry: Entry) -> bool:
    assert entry.ending
    return entry.ending.reason is Reason.COMPLETED or fault_of(entry.ending.reason) is Fault.WORKLOAD


def _setbacks(entry: Entry, ran_s: float) -> int:
    return 1 if ran_s > STEADY_AFTER_S else entry.setbacks + 1
