"""Values of `--database` that could be misread so as to show a password."""

import pytest

from berth.model.errors import Invalid
from berth.store.database import describe


@pytest.mark.parametrize(
    "given",
    [
        "postgresql://me:a@hunter2?b@localhost/db",
        "postgresql://localhost:5432/db?password=a@hunter2",
        "host=localhost password=hunter2",
    ],
)
def test_what_would_be_taken_for_a_host_or_a_file_is_refused(given):
    with pytest.raises(Invalid, match="percent-encoded") as refusal:
        describe(given)
    assert "hunter2" not in str(refusal.value)


def test_an_at_sign_in_the_query_is_taken_where_it_cannot_be_misread():
    assert describe("postgresql://me@localhost/db?password=a@hunter2") == "postgresql://me@localhost/db"
