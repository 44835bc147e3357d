from itertools import accumulate, cycle, islice

from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from berth.agent.storage import log_index, logs
from berth.system.clock import epoch_now


@settings(derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([b"\n", b"a", b"b" * 40_000]), max_size=12).map(b"".join), st.integers(0, 6))
def test_the_tail_is_the_last_lines(tmp_path, content, count):
    (path := tmp_path / "log").write_bytes(content)
    wanted = content.splitlines(keepends=True)[-count:] if count else []

    tail = logs.find_tail(path, count)

    assert (content[tail.offset :], tail.lines) == (b"".join(wanted), len(wanted))


def test_a_capped_log_keeps_its_end_and_its_writer(tmp_path):
    path, limit = tmp_path / "log", 128 * 1024
    with path.open("ab", buffering=0) as task:
        task.write(b"old\n" * 300_000)
        offset = path.stat().st_size
        logs.cap(path, limit)
        task.write(b"new\n")

    assert path.stat().st_blocks * 512 <= 2 * limit
    assert logs.read(path, offset).data == b"new\n"
    assert set(logs.read(path, 0).data.split()) == {b"old", b"new"}


def test_a_task_that_never_wrote_has_an_empty_log(tmp_path):
    assert (logs.read(tmp_path / "none", 0).data, logs.last_output(tmp_path / "none")) == (b"", "")


def write(path, data, *, ago_s):
    """What a task wrote, and the agent's pass after it."""
    with path.open("ab") as file:
        file.write(data)
    log_index.note(path, path.stat().st_size, epoch_now() - ago_s)


def since(path, seconds, lines=None):
    return logs.read(path, logs.find_tail(path, lines, seconds).offset).data


def test_since_gives_whole_lines_from_a_time_on(tmp_path):
    path = tmp_path / "log"
    write(path, b"old\nhalf a ", ago_s=600)
    write(path, b"line\nrecent\n", ago_s=60)

    assert since(path, 3600) == b"old\nhalf a line\nrecent\n"
    assert since(path, 300) == since(path, 300, lines=9) == b"half a line\nrecent\n"
    assert since(path, 300, lines=1) == b"recent\n"
    assert since(path, 30) == b""

    with path.open("ab") as task:
        task.write(b"not yet marked\n")
    assert since(path, 0) == b"not yet marked\n"


@settings(derandomize=True, deadline=None, max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.sampled_from([1, 1, 1, 2, 60, 3600]), min_size=1, max_size=5), st.floats(0, 1))
def test_thinned_index_entries_lose_no_line_and_add_few(tmp_path, rhythm, share):
    logs.remove(path := tmp_path / "log")
    times = list(accumulate(islice(cycle(rhythm), log_index.MAX_ENTRIES + 500)))
    for size, now in enumerate(times, 1):
        log_index.note(path, size, now)
    window_s = times[-1] * share
    begins_at = times[-1] - window_s

    first = log_index.size_before(path, begins_at)

    assert all(time < begins_at for time in times[:first])
    assert times[first] >= begins_at - window_s * log_index.PRECISION
    assert sum(file.stat().st_size for file in tmp_path.iterdir()) <= 64 * 1024


def test_a_quiet_log_gains_no_index_entries_and_takes_them_along_when_removed(tmp_path):
    (path := tmp_path / "log").write_bytes(b"once\n")
    for _ in range(3):
        logs.cap(path)
    assert (tmp_path / "log.marks").stat().st_size == 16
    assert since(path, 0) == b""

    logs.remove(path)
    logs.cap(path)
    assert list(tmp_path.iterdir()) == []


def test_index_entries_survive_a_torn_write_and_a_truncated_log(tmp_path):
    path = tmp_path / "log"
    write(path, b"a long old line\n", ago_s=600)
    with (tmp_path / "log.marks").open("ab") as torn:
        torn.write(b"\xff" * 5)
    write(path, b"new\n", ago_s=10)
    assert since(path, 60) == b"new\n"

    path.write_bytes(b"")
    write(path, b"a\n", ago_s=5)
    write(path, b"b\n" * 10, ago_s=1)
    assert since(path, 60) == b"a\n" + b"b\n" * 10
