import pytest

from berth.agent.journal import Journal
from berth.agent.machine.entries import Entry
from berth.model.api.status import Reason
from berth.model.attempts import Ending


@pytest.mark.parametrize("sizes", [(10, 500, 0), (10, 9000, 10), (9000, 8000, 10, 20)])
def test_an_entry_reads_as_last_recorded_whether_it_grew_or_shrank(tmp_path, sizes):
    journal = Journal(tmp_path)
    journal.open("edge")
    for size in sizes:
        entry = Entry(attempt="a1", ending=Ending(Reason.HOST_ERROR, "x" * size))
        journal.record(entry)
        assert Journal(tmp_path).entries() == [entry]
