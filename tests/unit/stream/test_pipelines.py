import math
import random
import subprocess
import sys
import threading
from collections import Counter, defaultdict
from dataclasses import dataclass
from itertools import count, islice

import pytest

from berth.stream import ByClock, ByCount, ByEventTime, Malformed, Run, pushed, source
from berth.stream.events import codec
from berth.stream.events.codec import BATCH_EVENTS
from berth.stream.events.keys import owner
from berth.stream.events.stats import Stats
from berth.stream.processing.processor import Input, Processor
from berth.stream.processing.watermarks import Progress, SenderState, merged
from berth.stream.windows import Reduction


@dataclass
class Reading:
    sensor: str
    value: int


def collected(flow, key, window, *, workers=1, **options):
    windowed = flow.key_by(key, stage="windows", workers=workers).window(window, **options)
    return Run(windowed.reduce(lambda seen, event: [*seen, event], list).sink())


def test_steps_apply_in_order():
    sunk = []
    words = source(["a bb", "ccc"]).flat_map(str.split).map(len).filter(lambda size: size > 1)
    assert list(Run(words.sink(sunk.append))) == sunk == [2, 3]


def test_a_source_is_told_its_share_and_may_set_metrics():
    def read(context):
        context.set_metric("lag", 3)
        yield [context.index, context.workers]

    run = Run(source(read, workers=2).measure("size", len).sink())
    assert sorted(run) == [[0, 2], [1, 2]]
    assert run.metrics == {"source": {"lag": 3, "size": 2}}


def test_an_endless_source_is_read_only_as_far_as_needed():
    numbers = count()
    assert list(islice(Run(source(numbers).sink()), 3)) == [0, 1, 2]
    assert next(numbers) <= 2 * BATCH_EVENTS + 2


def test_events_may_stand_in_for_a_source():
    assert list(Run(pushed(workers=2).map(abs).sink(), [-1])) == [1]
    with pytest.raises(ValueError, match="come from outside"):
        Run(pushed().sink())


@pytest.mark.parametrize(
    "step",
    [
        lambda flow: flow.map(lambda n: n // n * n).sink(),
        lambda flow: flow.filter(lambda n: 1 / n).sink(),
        lambda flow: flow.flat_map(lambda n: (n // n * n for _ in "x")).sink(),
        lambda flow: flow.key_by(lambda n: 1 / n).events().sink(),
        lambda flow: flow.sink(lambda n: 1 / n),
    ],
)
def test_an_exception_skips_its_event_and_is_printed_once(step, capsys):
    run = Run(step(source([0, 1, 0, 2])))
    assert list(run) == [1, 2]
    assert run.counters["source"].errors == 2
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1


def test_malformed_events_are_counted_without_a_traceback(capsys):
    def check(reading):
        if reading.value < 0:
            raise Malformed
        return reading.value

    lines = ['{"sensor":"a","value":1}', "{", b"\xff", {"sensor": "a"}, {"sensor": "a", "value": -1}, "\ud800"]
    run = Run(source(lines).parse(Reading).map(check).sink())
    assert list(run) == [1]
    assert run.counters["source"].malformed == 5
    assert capsys.readouterr().err == ""


def test_an_event_that_cannot_travel_costs_no_other_its_place():
    run = Run(source([Reading("a", 1), object(), 7]).stage("next", schema=Reading).map(repr).sink())
    assert list(run) == ["Reading(sensor='a', value=1)"]
    assert (run.counters["source"].errors, run.counters["next"].malformed) == (1, 1)


def test_large_batches_are_split_and_an_event_too_large_is_dropped(monkeypatch):
    monkeypatch.setattr(codec, "MAX_BATCH_BYTES", 100)
    run = Run(source(["x" * 60, "y" * 200, "z" * 60]).stage("next").map(len).sink())
    assert list(run) == [60, 60]
    assert run.counters["source"].dropped == 1


def test_keys_keep_their_type_and_what_is_no_key_is_an_error():
    keys = [("a", (1, 2)), frozenset(), [], math.nan]
    run = Run(source(range(4)).key_by(keys.__getitem__).window(ByCount(1)).reduce(max, int).map(repr).sink())
    assert list(run) == ["Window(key=('a', (1, 2)), start=0, end=1, value=0)"]
    assert run.counters["source"].errors == 3


def test_a_new_worker_takes_an_even_share_of_keys_and_no_other_moves():
    keys = [f"key-{number}" for number in range(10_000)]
    for size in (1, 2, 7, 19):
        moved = [key for key in keys if owner(key, size) != owner(key, size + 1)]
        assert {owner(key, size + 1) for key in moved} == {size}
        assert len(moved) == pytest.approx(len(keys) / (size + 1), rel=0.15)


def test_every_process_finds_the_same_owner():
    program = "from berth.stream.events.keys import owner; print(owner(('a', 1.0, None), 1000))"
    assert int(subprocess.check_output([sys.executable, "-c", program])) == owner(("a", True, None), 1000)


@pytest.mark.parametrize("seed", range(25))
def test_windows_by_event_time_match_a_plain_model_however_many_workers(seed):
    rng = random.Random(seed)
    step, span, lateness, sources = rng.randint(1, 9), rng.randint(1, 4), rng.randint(0, 9), rng.randint(1, 3)
    events = [[rng.choice("abcde"), at // 20 + rng.randint(-8, 8)] for at in range(rng.choice([0, 50, 9000]))]
    expected, late = Counter(), 0
    for index in range(sources):
        newest = -math.inf
        for key, at in events[index::sources]:
            if (at // step + 1) * step <= newest - lateness:
                late += 1
                continue
            newest = max(newest, at)
            expected.update((key, (at // step - back) * step) for back in range(span))

    window = ByEventTime(step * span, every_s=step, time=lambda event: event[1], lateness_s=lateness)
    run = collected(source(events, workers=sources), lambda event: event[0], window, workers=rng.randint(1, 4))
    found = sorted(((each["key"], each["start"]), len(each["value"])) for each in run)
    assert found == sorted(expected.items())
    assert (run.counters["source"].late, run.counters["windows"].late) == (late, 0)


@pytest.mark.parametrize("seed", range(25))
def test_windows_by_count_match_slices_of_each_keys_events(seed):
    rng = random.Random(seed)
    size = rng.randint(1, 8)
    step, events, by_key = rng.randint(1, size), [rng.randrange(100) for _ in range(200)], defaultdict(list)
    for event in events:
        by_key[event % 5].append(event)
    expected = [(key, at, own[at : at + size]) for key, own in by_key.items() for at in range(0, len(own), step)]
    run = collected(source(events), lambda event: event % 5, ByCount(size, every=step), workers=3)
    assert sorted((each["key"], each["start"], each["value"]) for each in run) == sorted(expected)


def test_windows_by_clock_slide_and_survive_a_clock_that_is_set_back():
    windows = Reduction(ByClock(10, every_s=5), int.__add__, int, 100).open(Stats())

    def at(now, *events):
        return [(each.start, each.value) for each in windows.feed([("k", 0, list(events))], 0, now)]

    assert [at(101, 1), at(106, 2), at(90, 4), at(110), at(200)] == [[], [(95, 1)], [], [(100, 7)], [(105, 6)]]


def test_a_window_by_clock_closes_while_its_source_is_idle():
    def read(_):
        yield 1
        threading.Event().wait()

    assert next(iter(collected(source(read), str, ByClock(0.05))))["value"] == [1]


@pytest.mark.parametrize("window", [ByCount(5), ByClock(1e9), ByEventTime(10, time=lambda _: 0)])
def test_open_windows_are_bounded_and_what_has_no_room_is_counted(window):
    run = collected(source(range(100)), int, window, max_open=10)
    assert len(list(run)) == 10
    assert run.counters["windows"].dropped == 90


def test_a_time_that_is_no_time_is_malformed_and_closes_nothing():
    run = collected(source(["nan", "inf", "1e300", "1"]), len, ByEventTime(10, time=float))
    assert [each["value"] for each in run] == [["1"]]
    assert run.counters["source"].malformed == 3


def test_a_sender_without_events_goes_idle_and_holds_no_window_open():
    window = ByEventTime(10, time=float, idle_s=1e-9)
    processor = Processor(pushed().key_by(str).window(window).reduce(max, int).sink(), 0, Stats())
    busy, _, idle = (list(processor.feed(Input(events)))[-1].progress for events in ([25], [], []))
    assert (busy, idle) == (Progress(2), Progress(2, SenderState.IDLE))
    assert (
        merged([busy, Progress(5)]),
        merged([idle, Progress(5)]),
        merged([busy, Progress()]),
    ) == (2, 5, -math.inf)


@pytest.mark.parametrize(
    ("mistake", "words"),
    [
        (lambda: ByClock(0), "size above 0"),
        (lambda: ByClock(10, every_s=3), "divides"),
        (lambda: ByCount(2, every=3), "`every`"),
        (lambda: ByEventTime(1, time=float, lateness_s=-1), "lateness_s"),
        (lambda: pushed().stage("source"), "Two stages"),
        (lambda: pushed(workers=0), "1 or more"),
        (lambda: pushed(worker=2), 'Did you mean "workers"'),
    ],
)
def test_a_mistake_is_refused_as_the_pipeline_is_built(mistake, words):
    with pytest.raises((ValueError, TypeError), match=words):
        mistake()
