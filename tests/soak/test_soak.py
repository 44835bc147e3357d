"""A short soak, and proof that its checks can fail."""

from datetime import UTC, datetime

import pytest

from tests.e2e.harness.cpus import needs_two_cpus
from tests.soak.actors import Memory
from tests.soak.databases import Ledger, digest
from tests.soak.footprints import Footprint, Sample, last_thirds
from tests.soak.run import soak
from tests.soak.storm import FAULT_EVERY_S, FAULTS
from tests.soak.watchman import breaches

PACE = 2


@pytest.mark.gvisor
@pytest.mark.podman
@needs_two_cpus
@pytest.mark.timeout(600)
@pytest.mark.parametrize("database", ["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def test_the_promise_holds_through_one_of_each_fault(tmp_path, database):
    on_postgres, duration_s = database == "postgres", len(FAULTS) * FAULT_EVERY_S / PACE
    struck, done = soak(tmp_path, 1, duration_s, on_postgres=on_postgres, in_folder=on_postgres, pace=PACE)

    assert set(struck) == set(map(str, FAULTS))
    assert all(done[what] for what in ("drains begun", "writes refused for space", "writes found in a copy")), done


def ledger_of(*numbers):
    ledger = Ledger()
    ledger.asked = 9
    for total, number in enumerate(numbers, 1):
        ledger.acknowledge(number, total)
    return ledger


def entries(*numbers):
    return {number: digest(number) for number in numbers}


@pytest.mark.parametrize(
    ("total", "found", "complaint"),
    [
        (1, entries(1), "acknowledged writes are missing"),
        (3, entries(1, 2), "half of a transaction"),
        (2, entries(1) | {2: "torn"}, "never written so"),
        (3, entries(1, 2, 10), "never written so"),
    ],
)
def test_a_database_that_cannot_be_right_is_noticed(total, found, complaint):
    with pytest.raises(AssertionError, match=complaint):
        ledger_of(1, 2).observe(total, found)


def test_a_write_that_had_no_answer_may_be_there_and_must_then_stay():
    ledger = ledger_of(1)
    ledger.observe(2, entries(1, 2))
    with pytest.raises(AssertionError, match="3 writes were acknowledged, and it has 2"):
        ledger.acknowledge(3, total=2)


def remembering(*, counted, saved, unanswered=0):
    memory = Memory()
    memory.counted, memory.saved, memory.unanswered = counted, saved, unanswered
    return memory


@pytest.mark.parametrize(
    ("count", "reported", "complaint"),
    [(7, False, "no rollback reported"), (5, True, "acknowledged as saved"), (10, True, "came twice")],
)
def test_a_count_that_cannot_be_right_is_noticed(count, reported, complaint):
    with pytest.raises(AssertionError, match=complaint):
        remembering(counted=7, saved=5, unanswered=1).observe(count, lambda: reported)


@pytest.mark.parametrize(("count", "went_back"), [(6, True), (8, False), (9, False)])
def test_a_reported_rollback_and_an_unanswered_request_are_allowed_for(count, went_back):
    assert remembering(counted=7, saved=5, unanswered=1).observe(count, lambda: True) is went_back


def test_a_save_vouches_for_what_was_answered_before_it_unless_a_rollback_came_between():
    memory = Memory()
    memory.answers += [(10, 1), (20, 2), (30, 3)]
    memory.note_save(25, rollbacks=0)
    assert memory.saved == 2
    memory.note_save(35, rollbacks=1)
    assert memory.saved == 2


LONG_AGO = datetime.fromtimestamp(0, UTC).isoformat()
STOPPING = {"attempt": "x", "state": "Stopping", "since": LONG_AGO}


@pytest.mark.parametrize(
    ("status", "complaint"),
    [({"state": "Running"}, "silent"), ({"state": "Stopping", "instances": [STOPPING]}, "past its deadline")],
)
def test_what_is_stale_or_stuck_is_noticed_unless_the_server_has_only_just_returned(status, complaint):
    status = {"reason": None, "observedAt": LONG_AGO, "instances": []} | status

    (found,) = breaches(status, now=100, undisturbed_s=100)

    assert complaint in found
    assert not list(breaches(status, now=100, undisturbed_s=1))


def grows(memory_at, descriptors_at=lambda at: 20):
    middle, last = last_thirds([Sample(at, Footprint(memory_at(at), descriptors_at(at))) for at in range(900)])
    return last.outgrows(middle)


def test_memory_that_climbs_is_told_from_memory_that_levels_off():
    assert grows(lambda at: 60 + at / 60)
    assert not grows(lambda at: 60 + min(at, 200) / 10)


def test_a_busy_spell_neither_passes_for_a_leak_nor_hides_one():
    def in_transit(at, spell):
        return 15 * (at in spell and at % 5 > 1)

    assert not grows(lambda at: 60 + in_transit(at, range(600, 900)))
    assert grows(lambda at: 60 + at / 60 + in_transit(at, range(300, 600)))


def test_connections_that_are_open_account_for_their_buffers_and_no_more():
    def descriptors_at(at):
        return 20 + 20 * (at >= 600)

    assert not grows(lambda at: 60 + 10 * (at >= 600), descriptors_at)
    assert grows(lambda at: 60 + 10 * (at >= 600) + at / 60, descriptors_at)
