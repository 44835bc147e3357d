"""Waiting for an object to reach a state. A wait is woken by the commits that name it."""

from typing import Any

from msgspec import field

from berth.core.policy.base import Policy, policy_for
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

_HOPELESS = (Reason.TEMPLATE_FAILED, Reason.DEPENDENCY_FAILED)
_FINAL = (State.FAILED, State.CRASHED, State.SUCCEEDED)


class WaitQuery(Query, frozen=True, kw_only=True):
    goal: str = field(name="for")
    timeout: Seconds = 60


@route("GET", "/v1/{kind}/{name}/wait")
async def wait(request: Request, query: WaitQuery) -> Object | dict[str, None]:
    """Reply when an object is in a state, is `settled` after an apply, or is `deleted`."""
    key, goal, control = request.key(query), _parse_goal(query.goal), request.control
    deadline, policy = uptime() + query.timeout, policy_for(control.cluster, key.kind)
    with control.feed.bell(None if goal == SETTLED and policy.settles_with_others else key) as bell:
        while True:
            shown = await control.preview([key], lambda cluster: views.view(cluster, key))
            if shown is None and goal == DELETED:
                return {}
            if shown is None and key.kind is not Kind.NODE:
                raise NotFound(f"{key} does not exist.")
            look_again_s = deadline - uptime()
            if shown and _has_reached(policy, key, shown, goal):
                unsteady_s = _unsteady_for_s(policy, shown, control.cluster.time_of_day) if goal == SETTLED else 0
                if unsteady_s <= 0 or look_again_s <= 0:
                    return request.grant.screen(shown)
                look_again_s = min(look_again_s, unsteady_s)
            elif look_again_s <= 0:
                state = present_state(shown) if shown else "not in the cluster."
                raise TimedOut(f"After {show_seconds(query.timeout)}, {key} is still {state}")
            await rung(bell, min(look_again_s, REVIEW_EVERY_S))


def _unsteady_for_s(policy: Policy[Any], shown: Object, time_of_day: float) -> float:
    if not (policy.steady_s and shown.status.instances):
        return 0
    return max(each.since.timestamp() for each in shown.status.instances) + policy.steady_s - time_of_day


def present_state(shown: Object) -> str:
    status = shown.status
    return f"{status.state} ({status.reason}): {status.message}" if status.reason else f"{status.state}."


def _parse_goal(word: str) -> str:
    goals = [*State, SETTLED, DELETED]
    if goal := {goal.lower(): goal for goal in goals}.get(word.lower()):
        return goal
    raise Invalid(f'"{word[:80]}" is not a state. {suggestion(word, goals)}')


def _has_reached(policy: Policy[Any], key: Key, shown: Object, goal: str) -> bool:
    """Raises if it never will without help."""
    status = shown.status
    if goal == DELETED:
        return False
    awake = goal == State.RUNNING and status.state is State.FROZEN
    if awake or status.state == goal or (goal == SETTLED and policy.is_settled(shown)):
        return True
    if status.state in _FINAL or (goal == SETTLED and status.reason in _HOPELESS):
        missed = "" if goal == SETTLED else f"will not become {goal}: it "
        raise BerthError(f"{key} {missed}is {present_state(shown)}")
    return False
