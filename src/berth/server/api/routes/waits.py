"""Waiting for an object to reach a state. A wait is woken by the commits that name it."""

from msgspec import field

from berth.core.status import views
from berth.model.api.status import Object, Reason, State
from berth.model.errors import BerthError, Invalid, NotFound, TimedOut
from berth.model.names import Key, Kind, suggestion
from berth.model.quantities import show_seconds
from berth.server.api.table import Query, Request, Seconds, route
from berth.server.feed import REVIEW_EVERY_S, rung
from berth.system.clock import uptime

SETTLED = "settled"
DELETED = "deleted"
STEADY_S = 1.0

_HOPELESS = (Reason.TEMPLATE_FAILED, Reason.DEPENDENCY_FAILED)
_QUEUED = (
    Reason.WAITING_FOR_QUOTA,
    Reason.WAITING_FOR_PREEMPTION,
    Reason.EXCEEDS_QUOTA,
    Reason.QUEUE_STOPPED,
    Reason.QUEUE_UNUSABLE,
    Reason.NO_CAPACITY,
)
_FINAL = (State.FAILED, State.CRASHED, State.SUCCEEDED)


class WaitQuery(Query, frozen=True, kw_only=True):
    goal: str = field(name="for")
    timeout: Seconds = 60


@route("GET", "/v1/{kind}/{name}/wait")
async def wait(request: Request, query: WaitQuery) -> Object | dict[str, None]:
    """Reply when an object is in a state, is `settled` after an apply, or is `deleted`."""
    key, goal, control = request.key(query), _parse_goal(query.goal), request.control
    deadline = uptime() + query.timeout
    # An actor's readiness to run changes with its template, so for that any commit is worth a look.
    with control.feed.bell(None if goal == SETTLED and key.kind is Kind.ACTOR else key) as bell:
        while True:
            shown = await control.preview([key], lambda cluster: views.view(cluster, key))
            if shown is None and goal == DELETED:
                return {}
            if shown is None and key.kind is not Kind.NODE:
                raise NotFound(f"{key} does not exist.")
            look_again_s = deadline - uptime()
            if shown and _has_reached(key, shown, goal):
                unsteady_s = _unsteady_for_s(shown, request.control.cluster.time_of_day) if goal == SETTLED else 0
                if unsteady_s <= 0 or look_again_s <= 0:
                    return request.grant.screen(shown)
                look_again_s = min(look_again_s, unsteady_s)
            elif look_again_s <= 0:
                state = present_state(shown) if shown else "not in the cluster."
                raise TimedOut(f"After {show_seconds(query.timeout)}, {key} is still {state}")
            await rung(bell, min(look_again_s, REVIEW_EVERY_S))


def _unsteady_for_s(shown: Object, time_of_day: float) -> float:
    """A job that fails at once is Running for a moment each time, and that must not pass for success."""
    if shown.kind is not Kind.JOB or not shown.status.instances:
        return 0
    return max(each.since.timestamp() for each in shown.status.instances) + STEADY_S - time_of_day


def present_state(shown: Object) -> str:
    status = shown.status
    return f"{status.state} ({status.reason}): {status.message}" if status.reason else f"{status.state}."


def _parse_goal(word: str) -> str:
    goals = [*State, SETTLED, DELETED]
    if goal := {goal.lower(): goal for goal in goals}.get(word.lower()):
        return goal
    raise Invalid(f'"{word[:80]}" is not a state. {suggestion(word, goals)}')


def _has_reached(key: Key, shown: Object, goal: str) -> bool:
    """Raises if it never will without help."""
    status = shown.status
    if goal == DELETED:
        return False
    awake = goal == State.RUNNING and status.state is State.FROZEN
    if awake or status.state == goal or (goal == SETTLED and _is_settled(shown)):
        return True
    if status.state in _FINAL or (goal == SETTLED and status.reason in _HOPELESS):
        missed = "" if goal == SETTLED else f"will not become {goal}: it "
        raise BerthError(f"{key} {missed}is {present_state(shown)}")
    return False


def _is_settled(shown: Object) -> bool:
    status = shown.status
    if shown.kind is Kind.ACTOR:
        template_unready = status.reason in (Reason.WAITING_FOR_TEMPLATE, Reason.TEMPLATE_FAILED)
        return status.state is not State.CRASHED and not template_unready
    if shown.kind is Kind.JOB and shown.spec.queue and status.state is State.PENDING and status.reason in _QUEUED:
        return True
    return status.state in (State.RUNNING, State.SUCCEEDED, State.READY, State.SUSPENDED)
