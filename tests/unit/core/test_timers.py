from hypothesis import given, settings
from hypothesis import strategies as st

from berth.core.timers import Timers


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 5), st.none() | st.integers(0, 20)), max_size=300), st.integers(0, 20))
def test_timers_behave_as_a_dictionary_of_deadlines(changes, now):
    timers = Timers()
    for key, at in changes:
        timers.set(key, at)
    model = {key: at for key, at in dict(changes).items() if at is not None}

    due = list(timers.expire(now))

    assert sorted(due) == sorted(key for key, at in model.items() if at <= now)
    assert [model[key] for key in due] == sorted(model[key] for key in due)
    assert timers.earliest() == min((at for at in model.values() if at > now), default=None)
