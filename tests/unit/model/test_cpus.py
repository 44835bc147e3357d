import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.cpus import MAX_CPUS, read_cpus, show_cpus
from berth.model.errors import Invalid
from berth.model.quantities import amount, is_gpu, show_amount

seeded = settings(derandomize=True, max_examples=200, deadline=None)
cpus = st.integers(0, 40) | st.integers(0, MAX_CPUS - 1)


@pytest.mark.parametrize(("text", "shown"), [("", ""), ("3", "3"), ("8, 4 - 5\n", "4-5,8"), ("0-2,1-3,4", "0-4")])
def test_a_list_is_shown_as_the_kernel_would(text, shown):
    assert show_cpus(read_cpus(text)) == shown


@pytest.mark.parametrize(
    ("text", "words"),
    [("1,,2", "not a list"), ("-1", "not a list"), ("5-2", "Write 2-5"), ("8192", "beyond"), ("0-999999999", "beyond")],
)
def test_a_wrong_list_is_told_its_mend(text, words):
    with pytest.raises(Invalid, match=words):
        read_cpus(text)


@seeded
@given(st.lists(cpus))
def test_a_shown_list_reads_back_and_has_no_two_runs_that_touch(chosen):
    shown = show_cpus(chosen)
    assert read_cpus(shown) == tuple(sorted(set(chosen)))
    assert len(shown.replace(",", " ").split()) == sum(cpu - 1 not in chosen for cpu in set(chosen))


@seeded
@given(st.lists(st.tuples(st.integers(0, 99), st.integers(0, 9))))
def test_ranges_in_any_order_read_as_their_union(ranges):
    text = ",".join(f"{first}-{first + more}" for first, more in ranges)
    assert set(read_cpus(text)) == {first + step for first, more in ranges for step in range(more + 1)}


@seeded
@given(st.text("0123456789,- x²", max_size=12))
def test_any_text_is_read_stably_or_refused(text):
    try:
        read = read_cpus(text)
    except Invalid:
        return
    assert read_cpus(show_cpus(read)) == read


def test_a_pool_is_counted_in_thousandths_whatever_its_name():
    assert (amount("cpupool/gpu", "0.5"), show_amount("cpupool/gpu", 2000)) == (500, "2")
    assert not is_gpu("cpupool/gpu")
