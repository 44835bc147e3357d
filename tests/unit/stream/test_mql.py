import json
import random
import time

import pytest

from berth.stream.mql import BadQuery, compile_query

EVENT = {
    "status": 503,
    "path": "/api/v2/users",
    "nf.node": "i-1",
    "limit": 3,
    "ok": True,
    "gone": None,
    "text": 'a "b"\nc',
    "tags": {"zone": "a", "nf.cluster": "web"},
    "calls": [{"ms": 5}, {"ms": 400.5}],
}


def passes(condition, event=EVENT):
    return compile_query(f"select * where {condition}")(event) is not None


def refusal(text):
    with pytest.raises(BadQuery) as caught:
        compile_query(text)
    return caught.value


def test_a_selection_is_flat_and_named_with_dots():
    query = compile_query(
        """SELECT nf.node, e["tags"]['nf.cluster'], calls[*]["ms"], 45, "x", nope, ok AS fine FROM s"""
    )
    assert query(EVENT) == {
        "nf.node": "i-1",
        "tags.nf.cluster": "web",
        "calls.*.ms": [5, 400.5],
        "45": 45,
        "x": "x",
        "nope": None,
        "fine": True,
    }
    assert compile_query("select *")(EVENT) is EVENT


@pytest.mark.parametrize(
    "condition",
    [
        *("status = 503", "status==503.0", "status <> 1", "status>=503", "500 < status", "status > limit"),
        *("path < 'z'", "nf.node == 'i-1'", "ok == true", "ok != 1", "true", r'text == "a \"b\"\nc"'),
        *("gone == null", "nope is null", "nope != 1", "status IS NOT NULL", "tags.zone == null"),
        *('e["calls"][1]["ms"] > 4e2', 'e["calls"][*]["ms"] == 5', 'e["tags"][*] ==~ /w.b/', "calls[9] is null"),
        *(r"path ==~ /\/api\/v\d+\/.*/", "status ==~ /5../", "text ==~ /a.*c/", "path ==~ /(?i).*USERS/"),
        *("true or false and false", "not (false or false)", "!false && true || false", "notable is null"),
    ],
)
def test_conditions_that_hold(condition):
    assert passes(condition)
    assert not passes(f"not ({condition})")


@pytest.mark.parametrize(
    "condition",
    [
        *("status == '503'", "status < 'z'", "nope < 1", "nope >= 1", "ok > 0", "tags > 1", "path ==~ /api/"),
        *("nope ==~ /.*/", 'e["path"][*] == "/"', 'e["path"][0] == "/"', "(true or false) and false"),
    ],
)
def test_conditions_that_do_not(condition):
    assert not passes(condition)


@pytest.mark.parametrize(
    ("marked", "words"),
    [
        ("^", "Expected SELECT"),
        ("select ^", "a name"),
        ("select * ^wher a = 1", "Expected FROM, WHERE, SAMPLE or the end, but found 'wher'"),
        ("select * where a ^# 1", "a comparison"),
        ("select * where (a = 1^", '")"'),
        ("select * where a = ^'b", "no closing quote"),
        ("select * where a ==~ ^'b'", "between slashes"),
        (r"select * where a ==~ ^/(a)\1/", "back-references"),
        ("select * where a ==~ ^/.{999}/", "too large"),
        ("select * where 1 = ^a[*]", "left side"),
        ("select a[^-1]", "not an index"),
        ("select * from s ^window 10", "WINDOW works on many events"),
        ("select a where a > 1 ^group  by a", "GROUP BY works"),
        ("select a ^order by a", "ORDER BY works"),
        ("select * ^limit 3", "LIMIT works"),
        ("select a, ^count(b) from s", "COUNT works"),
        ("select ^distinct a", "DISTINCT works"),
        ('select * sample {"strategy": ^RANDOM}', "not JSON"),
        ('select * sample ^{"strategy": "RANDOM", "threshold": 1, "factor": 0}', "factor"),
        ('select * sample ^{"strategy": "STICKY", "threshold": 1}', "needs the keys"),
        ("select '^\ud800'", "UTF-8"),
    ],
)
def test_a_refusal_says_where_and_why(marked, words):
    error = refusal(marked.replace("^", ""))
    assert words in error.message
    assert error.position == marked.index("^")


def test_lines_and_columns_count_from_one():
    error = refusal("select *\nwhere ?")
    assert (error.position, error.line, error.column) == (15, 2, 7)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("select " + "a" * 5000, "characters long"),
        ("select * where " + "!" * 4000 + "true", "nested"),
        ("select * where " + " or ".join(["a=1"] * 200), "conditions"),
        ("select * where " + " or ".join(["a==~/b/"] * 17), "too large"),
        ("select " + ",".join("a" * 200), "fields"),
        ("select e" + "[0]" * 17, "nested"),
        ('select * sample {"keys":' + "[" * 4000 + "}", "sample"),
    ],
    ids=range(7),
)
def test_a_query_is_bounded(text, words):
    assert words in refusal(text).message


def test_a_random_sample_takes_its_share():
    query = compile_query("select * sample {'strategy': 'RANDOM', 'threshold': 2000}")
    assert 3500 < sum(query(EVENT) is not None for _ in range(20_000)) < 4500


def test_a_sticky_sample_takes_the_same_values_until_the_salt_changes():
    def chosen(salt):
        sample = {"strategy": "STICKY", "keys": ["user", "alias"], "threshold": 1, "factor": 10, "salt": salt}
        query = compile_query(f"select * from s SAMPLE {json.dumps(sample)}")
        assert query({}) is None
        return {user for user in range(5000) if query({"user": user})}

    assert chosen(1) == chosen(1) != chosen(2)
    assert 400 < len(chosen(1)) < 600


def test_a_pattern_that_backtracks_elsewhere_is_cheap():
    query = compile_query("select * where a ==~ /(a+)+b/")
    assert (query({"a": "a" * 50_000}), query.skipped) == (None, 0)


def test_a_costly_pattern_loses_events_and_takes_little_time():
    event = {"a": "".join(random.Random(1).choices("ab", k=10_000))}
    query = compile_query("select * where a ==~ /[ab]*a[ab]{900}c/")
    began_s = time.thread_time()
    for _ in range(1000):
        query(event)
    assert time.thread_time() - began_s < 2
    assert query.skipped > 900


def test_too_much_text_for_a_pattern_is_counted_and_not_taken_for_a_mismatch():
    query = compile_query("select * where not a ==~ /[ab]{900}/")
    assert (query({"a": "a" * 100_000}), query.skipped) == (None, 1)


def condition_and_truth(rng, event, depth):
    if depth == 0:
        field, number = rng.choice("abc"), rng.randrange(3)
        value = event.get(field)
        truths = {"==": value == number, "!=": value != number, "<": value is not None and value < number}
        sign = rng.choice(list(truths))
        return f"{field} {sign} {number}", truths[sign]
    (a, p), (b, q), (c, r) = (condition_and_truth(rng, event, depth - 1) for _ in range(3))
    return rng.choice([(f"({a} or {b} and {c})", p or (q and r)), (f"(not {a} and {b} or {c})", (not p and q) or r)])


def test_conditions_agree_with_python():
    rng = random.Random(0)
    for _ in range(300):
        event = {field: rng.randrange(3) for field in rng.sample("abc", 2)}
        condition, truth = condition_and_truth(rng, event, rng.randrange(4))
        assert passes(condition, event) == truth, condition


class Touchy:
    def __eq__(self, other):
        raise RuntimeError


def test_any_text_compiles_or_is_refused_and_no_event_makes_a_query_raise():
    rng = random.Random(0)
    sound = 'select a , e [ "a" ] [ * ] as b from s where not ( a >= 1 or a [ 0 ] ==~ /.*/ ) and a != null'
    words = [*sound.split(), "sample", '{"strategy":"STICKY","keys":["a"],"threshold":9999}', *"\"'/\\{\0é٣-"]
    odd = [None, 1, "\ud800", b"x", float("nan"), 10**5000, [], [[None]], {1: 2}, Touchy(), [Touchy()]]
    compiled = 0
    for _ in range(3000):
        parts = [*sound.split(), *words[-11:-9]]
        for _ in range(rng.randrange(3)):
            at = rng.randrange(len(parts))
            parts[at : at + rng.randrange(2)] = rng.choices(words, k=rng.randrange(2))
        text = " ".join(parts)
        try:
            query = compile_query(text)
        except BadQuery:
            assert 0 <= refusal(text).position <= len(text)
            continue
        compiled += 1
        for value in odd:
            query(value)
            query({"a": value})
    assert compiled > 500
