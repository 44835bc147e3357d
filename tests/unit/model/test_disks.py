from itertools import pairwise

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from berth.model import disks
from berth.model.disks import PressureGauge, Space, room_for_saves

MIB = 2**20
MARGIN = 50


def look(gauge, now, *, free, saves=0, files=None):
    """At a disk of 1,000 MiB."""
    space = Space(path="/data", device=1, size_bytes=1000 * MIB, free_bytes=free * MIB, free_files=files)
    return gauge.judge(space, saves * MIB, now)


def test_the_same_free_space_is_plenty_or_too_little_by_what_must_be_saved():
    assert not look(PressureGauge(), 0, free=400, saves=300).pressure

    disk = look(PressureGauge(), 0, free=400, saves=390)

    assert disk.pressure
    assert disk.describe() == (
        "The disk at /data is nearly full: 400 MiB of 1,000 MiB is free, and it needs 550 MiB, "
        "390 MiB of it for snapshots."
    )


def test_the_largest_save_counts_twice():
    assert (room_for_saves([]), room_for_saves([1, 10, 3])) == (0, 24)


def test_a_disk_with_bytes_to_spare_can_run_out_of_files():
    disk = look(PressureGauge(), 0, free=900, files=3)

    assert (disk.pressure, disk.describe()) == (True, "The disk at /data has room for only 3 more files.")


def test_an_actor_that_wakes_and_sleeps_does_not_switch_it_on_and_off():
    gauge = PressureGauge()

    assert all(look(gauge, now, free=200, saves=0 if now // 20 % 2 else 160).pressure for now in range(200))
    assert not [look(gauge, now, free=200).pressure for now in range(200, 270)][-1]


@seed(0)
@settings(max_examples=100, deadline=None, database=None)
@given(st.lists(st.tuples(st.integers(0, 1000), st.integers(0, 500)), max_size=80))
def test_pressure_is_never_missed_never_brief_and_ends_with_room(seconds):
    gauge, roomy = PressureGauge(), [(1000, 0)] * (int(disks.CLEAR_AFTER_S) + 1)
    seen = [look(gauge, now, free=free, saves=saves) for now, (free, saves) in enumerate([*seconds, *roomy])]

    for now, (free, saves) in enumerate(seconds):
        if free < saves + MARGIN:
            assert all(disk.pressure for disk in seen[now : now + int(disks.CLEAR_AFTER_S)])
    for before, after in pairwise(seen):
        if after.pressure and not before.pressure:
            assert after.free_bytes < after.saves_bytes + MARGIN * MIB
    assert not seen[-1].pressure


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.lists(st.integers(MARGIN - 10, MARGIN + 10), max_size=60))
def test_free_space_that_wavers_about_the_threshold_raises_it_once(frees):
    gauge = PressureGauge()

    seen = [look(gauge, now, free=free).pressure for now, free in enumerate(frees)]

    assert seen == sorted(seen)
