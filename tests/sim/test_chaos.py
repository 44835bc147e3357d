"""Random runs, and proof that their checks can fail."""

import math

import pytest

from berth.agent.machine import link, machine
from berth.agent.machine.task.current_action import CurrentAction
from berth.agent.machine.task.saves import Saves
from berth.core.records.objects import VolumeState
from berth.core.state.cluster import Cluster
from berth.core.volumes import attaching, copies, folders, holders
from berth.core.workloads import attempts
from berth.kinds.actor import saves, snapshots
from berth.model.link.messages import DISK, Arrival, Sequencer
from tests.sim import chaos
from tests.sim.harness.cluster import Berth
from tests.sim.harness.disks import Disks

SEEDS_PER_TEST = 25
LATER_SEEDS = range(SEEDS_PER_TEST, 200, SEEDS_PER_TEST)


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=pytest.mark.slow) for first in LATER_SEEDS)])
def test_the_promise_holds_under_random_faults(first):
    chaos.run_seeds(range(first, first + SEEDS_PER_TEST))


def test_a_seed_replays_exactly():
    def trace(seed):
        berth = Berth(seed)
        chaos.run(seed, berth)
        return [(at, who, type(what)) for at, who, what in berth.world.trace]

    assert trace(7) == trace(7)
    assert trace(7) != trace(8)


def do_nothing(*_):
    pass


GUARDS = {
    "frame numbers": (Sequencer, "admit", lambda self, seq: Arrival.NEXT),
    "the server's deadlines": (attempts, "_period_s", lambda attempt: None),
    "the node's deadlines": (CurrentAction, "_deadline_for", lambda self, action: math.inf),
    "the sweep": (machine.Machine, "_sweep", do_nothing),
    "collection of files": (Cluster, "discard", do_nothing),
    "the fence around a replaced attempt": (Cluster, "disown", do_nothing),
    "the node's lease": (link, "LEASE_SHARE", 100),
    "reporting rollbacks": (snapshots, "roll_back", do_nothing),
    "going back to the last save": (saves, "promote", lambda cluster, actor, **_: saves.forget(cluster, actor)),
    "a thaw making an actor dirty": (Saves, "note_running", do_nothing),
}
SELDOM_NEEDED = {"frame numbers", "the node's deadlines", "the node's lease", "going back to the last save"}


@pytest.mark.parametrize(
    "guard", [pytest.param(guard, marks=[pytest.mark.slow] if guard in SELDOM_NEEDED else []) for guard in GUARDS]
)
def test_the_simulation_fails_without(guard, monkeypatch):
    monkeypatch.setattr(*GUARDS[guard])

    with pytest.raises((AssertionError, KeyError), match="Replay it with"):
        chaos.run_seeds(range(200))


def let_in_unnoticed(cluster, holder, volume, node, let_in=attaching.let_in):
    let_in(cluster, holder, volume, node)
    holders.abandon_copy(cluster, volume)
    holders.mark_current(volume)


def discard_all_but_disks(cluster, holder, artifact, discard=Cluster.discard):
    if artifact.sort != DISK:
        discard(cluster, holder, artifact)


VOLUME_GUARDS = {
    "seals": (Disks, "attach", lambda disks, launch: [disks.make(each) for each in launch.volumes]),
    "knowing who may still write": (copies, "may_be_written", lambda cluster, volume: False),
    "a writer making the copy out of date": (attaching, "let_in", let_in_unnoticed),
    "a true report of what is lost": (
        VolumeState,
        "unsaved_since",
        property(lambda it: it.written_since and it.written_since + 600),
    ),
    "keeping a replica with its host folder": (folders, "binds", lambda profile, task: False),
    "collection of disks": (Cluster, "discard", discard_all_but_disks),
}


@pytest.mark.parametrize("guard", VOLUME_GUARDS)
def test_the_simulation_of_volumes_fails_without(guard, monkeypatch):
    monkeypatch.setattr(*VOLUME_GUARDS[guard])

    with pytest.raises(
        AssertionError, match=r"two writers|lost writes|gone back|left its host|nothing refers|memory that"
    ):
        chaos.run_seeds(chaos.VOLUME_SEEDS[:40])
