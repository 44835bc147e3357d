"""Random runs hold the kinds to what they state: their tables of transitions, and that a policy only reads."""

from collections import defaultdict

import msgspec
import pytest

from berth.core import reconcile
from berth.core.engine import Engine
from berth.core.policy.base import policy_of
from berth.core.records.objects import Workload
from berth.core.state.cluster import Cluster
from berth.core.status.explain import explain
from berth.core.status.views import view_record
from berth.core.workloads import attempts
from berth.kinds import rollouts
from berth.kinds.actor import record as actor
from berth.kinds.job import record as job
from berth.model.names import Kind
from tests.sim import chaos
from tests.sim.harness.cluster import Berth

SEEDS, FURTHER_SEEDS = range(10), range(10, 60)
"""Any change to the simulation changes what a seed does, so further ones are run until each kind has moved enough."""
MIN_MOVES = 3

MACHINES = {
    Kind.ACTOR: (actor.TRANSITIONS, lambda cluster, record: record.state(cluster.live(record))),
    Kind.JOB: (job.TRANSITIONS, lambda cluster, record: record.state(cluster.current(record))),
    Kind.SERVICE: (rollouts.TRANSITIONS, lambda cluster, record: record.rollout),
    Kind.STREAM: (rollouts.TRANSITIONS, lambda cluster, record: record.rollout),
}


@pytest.fixture
def moves(monkeypatch):
    """By kind, each change of state, as seen after every event, every move of an attempt and every plan."""
    seen, last = defaultdict(set), {}

    def look(cluster, keys):
        for record in filter(None, (cluster.workload(key) for key in keys if key.kind in MACHINES)):
            # A job's new spec starts it over. A server that has crashed has lost what it had not committed.
            life = cluster, record.uid, record.key.kind is Kind.JOB and record.version
            state = MACHINES[record.key.kind][1](cluster, record)
            if (before := last.get(life, state)) is not state:
                seen[record.key.kind].add((before, state))
            last[life] = state

    def after(owner, name, then):
        real = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: (real(*arguments), then(*arguments))[0])

    after(Engine, "_handle", lambda engine, _: look(engine.cluster, engine.cluster.outcome.changed))
    after(Cluster, "add", lambda cluster, attempt: look(cluster, [attempt.launch.workload]))
    after(attempts, "_advance", lambda cluster, attempt, *_: look(cluster, [attempt.launch.workload]))
    after(reconcile, "plan_of", lambda cluster, workload: look(cluster, [workload.key]))
    return seen


def test_workloads_move_only_as_their_tables_say(moves):
    chaos.run_seeds(SEEDS)
    for seed in FURTHER_SEEDS:
        if any(len(moves[kind]) < MIN_MOVES for kind in MACHINES):
            chaos.run_seeds([seed])

    for kind, (table, _) in MACHINES.items():
        assert len(moves[kind]) >= MIN_MOVES, f"the runs hardly move a {kind}"
        assert {(before, after) for before, after in moves[kind] if after not in table[before]} == set()


def test_a_policy_changes_nothing():
    berth, asked = Berth(1), set()

    def ask_everything():
        berth.world.later(2, ask_everything)
        cluster = berth.server.engine and berth.server.cluster
        for record in cluster.each(Workload) if cluster else ():
            before, policy = msgspec.json.encode([record, cluster.attempts_of(record)]), policy_of(cluster, record)
            if not (record.deleting or record.failure):
                policy.plan(cluster, record)
            for attempt in cluster.live(record):
                policy.may_drain(cluster, record, attempt)
            explain(cluster, view_record(cluster, record), record)
            assert msgspec.json.encode([record, cluster.attempts_of(record)]) == before
            assert cluster.outcome == type(cluster.outcome)()
            asked.add(record.key.kind)

    ask_everything()
    chaos.run(1, berth)

    assert asked == {*MACHINES, Kind.ACTOR_TEMPLATE}
