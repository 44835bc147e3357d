from itertools import islice

from berth.model.backoff import back_off_s, delays


def test_back_off_begins_at_once_and_is_capped():
    assert [back_off_s(n) for n in (1, 2, 3, 4, 10_000)] == [0, 0.25, 0.5, 1, 30]


def test_delays_double_from_the_first_to_the_cap():
    assert list(islice(delays(0.5, 3), 5)) == [0.5, 1, 2, 3, 3]
