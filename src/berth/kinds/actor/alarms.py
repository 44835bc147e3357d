"""Alarms: wakes at a set time, with a POST to the program if they have a path.

An alarm is part of its actor's record, so the store finds it when it is due, and a sleeping actor stays out of memory.
It is removed only when a node has said that it fired. Which ones are on their way is not stored, so after a restart
they are fired again.
"""

from datetime import datetime

from msgspec import Struct

from berth.core.events import KindRequest
from berth.core.records.attempts import Attempt
from berth.core.state.cluster import Cluster
from berth.core.state.outcome import Fire
from berth.kinds.actor import wakes
from berth.kinds.actor.record import ActorRecord, WakeRequest
from berth.kinds.actor.revisions import revision_to_run
from berth.model.api.status import View
from berth.model.attempts import MAX_MESSAGE_CHARS, Phase
from berth.model.backoff import back_off_s
from berth.model.link.calls import AlarmFired, FireAlarm
from berth.model.quantities import show_seconds

MAX_ALARMS = 32
MAX_TRIES = 10
FIRST_RETRY_S, MAX_RETRY_S = 1.0, 300.0
MISSED_PAUSE_S = 1.0
MAX_WAITING_ACTORS = wakes.MAX_WAITING_ACTORS // 2
"""Beyond so many for one pool, alarms stay in the store. Requests then still find a place in line."""
CROWDED_PAUSE_S = 10.0


class AlarmView(View, kw_only=True):
    name: str
    at: datetime
    path: str | None
    failures: int
    """Its tries so far."""
    problem: str | None
    failed: bool
    """Berth has given up on it. It stays until it is cancelled, set again, or must make room."""


class Firing(Struct):
    """The ids of the alarms that are on their way to one attempt."""

    alarms: set[str] = set()


class AlarmAnswered(KindRequest, frozen=True):
    fired: FireAlarm
    result: AlarmFired

    def execute(self, cluster: Cluster) -> None:
        fired, result = self.fired, self.result
        if firing := cluster.table(Firing).get(fired.attempt):
            firing.alarms.discard(fired.id)
        actor = cluster.get(ActorRecord, self.key)
        if not (actor and (alarm := actor.alarms.get(fired.name)) and alarm.id == fired.id):
            return
        if result.error:
            _failed(cluster, actor, fired.name, result.error)
        elif result.missed:
            alarm.due_at = alarm.due_at and cluster.now + MISSED_PAUSE_S
        else:
            del actor.alarms[fired.name]
        cluster.save(actor)


def follow(cluster: Cluster, actor: ActorRecord) -> None:
    """Wake the actor for the alarms that are due, and fire them once it runs."""
    if actor.pause:
        return
    if not (due := [name for name, alarm in actor.alarms.items() if alarm.due_at and alarm.due_at <= cluster.now]):
        return
    if live := cluster.live(actor):
        for name in due if live[0].phase is Phase.RUNNING else ():
            _fire(cluster, actor, live[0], name)
    elif obstacle := wakes.template_failure(cluster, actor):
        for name in due:
            _failed(cluster, actor, name, obstacle.message)
    elif actor.wake is None:
        if cluster.pending.waiting_for(revision_to_run(cluster, actor).spec.pool.lower()) < MAX_WAITING_ACTORS:
            actor.wake = WakeRequest()
        else:
            for name in due:
                actor.alarms[name].due_at = cluster.now + CROWDED_PAUSE_S
        cluster.save(actor)


def next_at(cluster: Cluster, actor: ActorRecord) -> float | None:
    """One that is due already waits for its actor or for an answer, and not for a time."""
    return min((at for each in actor.alarms.values() if (at := each.due_at) and at > cluster.now), default=None)


def attempt_settled(cluster: Cluster, attempt: Attempt) -> None:
    cluster.table(Firing).pop(attempt.id, None)


def views(cluster: Cluster, actor: ActorRecord) -> list[AlarmView]:
    halted = "has crashed" if actor.failure else "is paused" if actor.pause else None
    waits = halted and f"The actor {halted}. It fires once that is resumed."
    return [
        AlarmView(
            name=name,
            at=cluster.moment(alarm.at),
            path=alarm.path,
            failures=alarm.failures,
            problem=waits if waits and alarm.due_at else alarm.problem,
            failed=alarm.due_at is None,
        )
        for name, alarm in sorted(actor.alarms.items(), key=lambda pair: pair[1].at)
    ]


def explain(cluster: Cluster, actor: ActorRecord) -> list[str]:
    lines = []
    for name, alarm in actor.alarms.items():
        if alarm.due_at is None:
            lines.append(f'Its alarm "{name}" has failed {alarm.failures} times, and is given up: {alarm.problem}')
        elif alarm.failures:
            lines.append(f'Its alarm "{name}" has failed {alarm.failures} of {MAX_TRIES} tries: {alarm.problem}')
    if not (actor.failure or actor.pause) and (at := next_at(cluster, actor)):
        lines.append(f"Its next alarm is in {show_seconds(at - cluster.now)}.")
    return lines


def _fire(cluster: Cluster, actor: ActorRecord, attempt: Attempt, name: str) -> None:
    alarm, firing = actor.alarms[name], cluster.table(Firing).setdefault(attempt.id, Firing())
    if not cluster.nodes[attempt.node].record.info.fires_alarms:
        _failed(cluster, actor, name, f'The agent of node "{attempt.node}" is too old to fire alarms. Upgrade it.')
    elif alarm.id not in firing.alarms:
        firing.alarms.add(alarm.id)
        cluster.emit(Fire(actor.key, attempt.node, FireAlarm(actor.key.host, attempt.id, alarm.id, name, alarm.path)))


def _failed(cluster: Cluster, actor: ActorRecord, name: str, problem: str) -> None:
    alarm = actor.alarms[name]
    alarm.failures, alarm.problem = alarm.failures + 1, problem[:MAX_MESSAGE_CHARS]
    if alarm.failures < MAX_TRIES:
        alarm.due_at = cluster.now + back_off_s(alarm.failures + 1, MAX_RETRY_S, first_s=FIRST_RETRY_S)
    else:
        alarm.due_at = None
        cluster.record_event(actor.key, "AlarmFailed", f'The alarm "{name}" failed {MAX_TRIES} times: {problem}')
    cluster.save(actor)
