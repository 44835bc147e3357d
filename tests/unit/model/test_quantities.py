import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.errors import Invalid
from berth.model.quantities import MAX_AMOUNT, amount, seconds, show_amount, show_seconds

seeded = settings(derandomize=True, max_examples=200, deadline=None)
resources = st.sampled_from(["cpu", "memory", "example.com/gpu"])


@pytest.mark.parametrize(
    ("resource", "text", "value"),
    [
        ("cpu", "500m", 500),
        ("cpu", "0.5", 500),
        ("cpu", "0.0001", 1),
        ("memory", "64Mi", 64 * 2**20),
        ("memory", "1.5G", 1_500_000_000),
        ("memory", "1e3", 1000),
        ("memory", "1E", 10**18),
        ("example.com/gpu", "1k", 1000),
    ],
)
def test_quantities_read_as_in_kubernetes(resource, text, value):
    assert amount(resource, text) == value


@pytest.mark.parametrize(
    ("resource", "text", "mend"),
    [
        ("memory", "4GB!", "Write 4G or 4Gi"),
        ("memory", "512m", "Write 512M or 512Mi"),
        ("cpu", "-1", "Write 2, 0.5 or 500m"),
        ("example.com/gpu", "0.5", "whole"),
        ("memory", "9Ei", "too large"),
    ],
)
def test_a_wrong_quantity_is_told_its_mend(resource, text, mend):
    with pytest.raises(Invalid, match=mend):
        amount(resource, text)


@seeded
@given(resources, st.integers(0, MAX_AMOUNT))
def test_a_shown_amount_reads_back_exactly(resource, value):
    assert amount(resource, show_amount(resource, value)) == value


@seeded
@given(resources, st.text("0123456789.eE+-mKMGihsd ", max_size=12))
def test_any_text_is_read_or_refused(resource, text):
    for read in (lambda: amount(resource, text), lambda: seconds(text)):
        try:
            value = read()
        except Invalid:
            continue
        assert value >= 0


@pytest.mark.parametrize(("text", "value"), [("500ms", 0.5), ("10s", 10), ("1m30s", 90), ("2h", 7200), ("1d1h", 90000)])
def test_durations_read_and_show(text, value):
    assert (seconds(text), show_seconds(value)) == (value, text)
