"""When a node restarts a replica by itself.

Restarting is the server's business, and makes a new attempt. But a node that is cut off must keep its services
going, so if an end goes unacknowledged it runs the same attempt again, and tells the server when it can. A
fixed-node replica stays on standby even after the server has heard of its end, until its successor arrives. The
server may have given its room to others meanwhile, and then it waits until they have left.
"""

from collections import Counter

from msgspec.structs import replace

from berth.agent.machine.context import Context
from berth.agent.machine.entries import Entry
from berth.core.lifecycle import Fault, fault_of
from berth.core.timers import STEADY_AFTER_S
from berth.model.api.status import Reason
from berth.model.attempts import Launch, Phase
from berth.model.backoff import back_off_s
from berth.model.quantities import CPU, TASKS, Amounts, amounts

SERVER_FIRST_S = 2.0
LOOK_FOR_ROOM_S = 5.0


class LocalRestart:
    def __init__(self, context: Context) -> None:
        self._context = context
        self.on_standby = False
        """The server knows of the attempt's end, and will send a successor."""
        self.ran_s = 0.0
        self._not_before = 0.0

    def due_at(self, entry: Entry, ended_at: float) -> float | None:
        """When the node restarts the replica, unless it first hears that the server knows of its end."""
        since = self._context.disconnected_at if self.on_standby else ended_at
        if since is None or self._context.leaving or not _is_restartable(entry):
            return None
        return max(since + (SERVER_FIRST_S + back_off_s(self._failures(entry))), self._not_before)

    def wait_for_room(self) -> None:
        self._not_before = self._context.now + LOOK_FOR_ROOM_S

    def next_run(self, entry: Entry) -> Entry:
        launch = entry.launch
        if launch and entry.started:  # What it has written may be in no copy.
            volumes = tuple(replace(each, required=not each.read_only) for each in launch.volumes)
            launch = replace(launch, volumes=volumes)
        return Entry(
            attempt=entry.attempt,
            launch=launch,
            started=entry.started,
            unready=entry.started,
            restarts=entry.restarts + 1,
            consecutive_failures=self._failures(entry),
            last_run=entry.ending,
            outbound=entry.outbound,
        )

    def _failures(self, entry: Entry) -> int:
        return 1 if self.ran_s > STEADY_AFTER_S else entry.consecutive_failures + 1


def _is_restartable(entry: Entry) -> bool:
    service = entry.launch.service if entry.launch else None
    if not (service and entry.phase is Phase.ENDED and entry.ending):
        return False
    failed = entry.ending.reason is not Reason.COMPLETED
    if not failed or fault_of(entry.ending.reason) is Fault.WORKLOAD:
        return (entry.started or service.pinned) and service.restart.applies(failed=failed)
    # Its machine went down. Any other replica has been placed elsewhere meanwhile.
    return service.pinned and entry.ending.reason is not Reason.STOPPED


def has_room(launch: Launch, others: list[Launch], capacity: Amounts) -> bool:
    """Cores and ports need no check here: a start that finds its own taken fails."""
    used = sum(map(_claims, (launch, *others)), Counter[str]())
    fits = all(used[resource] <= capacity.get(resource, 0) for resource in _claims(launch))
    return fits and not any(_gpus(launch) & _gpus(other) for other in others)


def _claims(launch: Launch) -> Counter[str]:
    claims = Counter(amounts(launch.task.resources) | {TASKS: 1})
    if launch.pinning:
        del claims[CPU]
    return claims


def _gpus(launch: Launch) -> set[str]:
    return set(launch.task.env.get("CUDA_VISIBLE_DEVICES", "").split(",")) - {""}
