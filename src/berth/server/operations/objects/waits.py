"""Waiting for an object to reach a state. A wait is woken by the commits that name it."""

from typing import Any

from berth.core.policy.base import Policy, policy_for
from berth.core.status import views
from berth.model.api.status import Object, Reason, State
from berth.model.errors import BerthError, Invalid, NotFound, TimedOut
from berth.model.names import Key, Kind, suggestion
from berth.model.quantities import show_seconds
from berth.server.auth.grants import Grant
from berth.server.control.feed import POLL_INTERVAL_S, wait_and_clear
from berth.server.operations.base import Context, Seconds, reads
from berth.system.clock import uptime

SETTLED = "settled"
DELETED = "deleted"

_UNRECOVERABLE = (Reason.TEMPLATE_FAILED, Reason.DEPENDENCY_FAILED, Reason.ROLLOUT_FAILED, Reason.EXCEEDS_QUOTA)
_FINAL = (State.FAILED, State.CRASHED, State.SUCCEEDED)


@reads()
async def wait(context: Context, grant: Grant, key: Key, *, goal: str, timeout_s: Seconds = 60) -> Object | None:
    """Reply when an object is in a state, is `settled` after an apply, or is `deleted`."""
    goal, control, deadline = _parse_goal(goal), context.control, uptime() + timeout_s
    policy = policy_for(control.cluster, key.kind)
    with control.feed.subscribe(None if goal == SETTLED and policy.settles_with_others else key) as changed:
        while True:
            shown = await control.read([key], lambda cluster: views.view(cluster, key))
            shown = shown and grant.redact(shown)
            if shown is None and goal == DELETED:
                return None
            if shown is None and key.kind is not Kind.NODE:
                raise NotFound(f"{key} does not exist.")
            pause_s = deadline - uptime()
            if shown and _has_reached(policy, key, shown, goal):
                unsteady_s = _unsteady_for_s(policy, shown, control.cluster.time_of_day) if goal == SETTLED else 0
                if unsteady_s <= 0 or pause_s <= 0:
                    return shown
                pause_s = min(pause_s, unsteady_s)
            elif pause_s <= 0:
                state = describe_state(shown) if shown else "not in the cluster."
                raise TimedOut(f"After {show_seconds(timeout_s)}, {key} is still {state}")
            await wait_and_clear(changed, min(pause_s, POLL_INTERVAL_S))


def _unsteady_for_s(policy: Policy[Any], shown: Object, time_of_day: float) -> float:
    if not (policy.steady_s and shown.status.instances):
        return 0
    return max(each.since.timestamp() for each in shown.status.instances) + policy.steady_s - time_of_day


def describe_state(shown: Object) -> str:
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
    if status.state in _FINAL or (goal == SETTLED and status.reason in _UNRECOVERABLE):
        missed = "" if goal == SETTLED else f"will not become {goal}: it "
        raise BerthError(f"{key} {missed}is {describe_state(shown)}")
    return False
