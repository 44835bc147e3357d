"""An actor that is at work goes on with it unasked, after whatever has stopped it but its user or its own fault.

Its node judges what is work, and never offers it for eviction meanwhile. A snapshot remembers that it was taken at
work, so a fork goes on too.
"""

from berth.core.lifecycle import Fault, fault_of
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.kinds.actor.record import ActorRecord, WakeRequest
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Silence


def attempt_settled(actor: ActorRecord, attempt: Attempt, ending: Ending) -> None:
    """Work that has crashed its sandbox would do so again and again, with nobody there to see it."""
    by_user = actor.suspend_asked or actor.deleting or ending.reason in (Reason.STOPPED, Reason.RESTARTED)
    own_fault = fault_of(ending.reason) is Fault.WORKLOAD or attempt.silence is Silence.HUNG
    if attempt.work and not (by_user or own_fault):
        go_on(actor)


def go_on(actor: ActorRecord) -> None:
    """Wake it if its state is that of work under way."""
    if _has_work(actor) and not actor.pause:
        actor.wake = WakeRequest(actor.source)


def explain(cluster: Cluster, actor: ActorRecord) -> list[str]:
    if live := cluster.live(actor):
        return [f"It stays awake while it is at work: {each.work}." for each in live if each.work and not each.ending]
    return ["It was at work, which stands still until it wakes."] if _has_work(actor) else []


def _has_work(actor: ActorRecord) -> bool:
    return bool(actor.latest and actor.latest.at_work and not (actor.latest.outgrown or actor.ending_commands))
