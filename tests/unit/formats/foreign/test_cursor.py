import pytest

from berth.formats.files import parse_sources
from berth.formats.foreign.context import ReadContext
from berth.formats.foreign.cursor import Cursor
from berth.model.errors import Invalid

DOCUMENT = b"""\
kind: Thing
metadata: {name: a}
spec:
  size: "3"
  fast: "yes"
  nothing: null
  extra:
    deep: {er: 1}
    more: 2
  parts:
    - {name: x, colour: red}
  inner: |
    used: 1
    unused: 2
"""


@pytest.fixture
def cursor():
    cursor = Cursor.of(parse_sources("a.yaml", DOCUMENT)[0])
    cursor.skip("kind", "metadata")
    return cursor


def test_each_field_that_is_left_gives_one_warning_and_an_untouched_subtree_counts_as_one(cursor):
    spec = cursor["spec"]
    assert (spec["size"].integer(), spec["fast"].boolean(), spec["absent"]["deeper"].text("-")) == (3, True, "-")
    assert [part["name"].text() for part in spec["parts"]] == ["x"]
    assert spec["inner"].embedded()[0]["used"].integer() == 1
    assert cursor.warnings() == [
        f'a.yaml:{line}: warning: Thing "a": spec.{path}: this field has no effect in Berth.'
        for line, path in [(7, "extra"), (11, "parts[0].colour"), (14, "inner.unused")]
    ]


def test_a_reader_may_warn_in_its_own_words_once(cursor):
    cursor["spec"].warn("mine.")
    cursor["spec"].warn("again.")
    cursor["absent"].warn("never.")
    assert cursor.warnings() == ['a.yaml:3: warning: Thing "a": spec: mine.']


@pytest.mark.parametrize(
    ("read", "words"),
    [
        (lambda spec: spec["fast"].integer(), '5: Thing "a": spec.fast: expected a whole number'),
        (lambda spec: spec["size"].boolean(), "4: .*Write true or false"),
        (lambda spec: spec["size"]["x"], "4: .*expected a map"),
        (lambda spec: spec["extra"].items(), "7: .*expected a list"),
        (lambda spec: spec["parts"].text(), "10: .*expected text"),
        (lambda spec: spec["absent"].text(), "3: .*spec.absent: this field is missing"),
        (lambda spec: spec["fast"].choice({"yet": 1}), '5: .*Did you mean "yet"'),
    ],
)
def test_a_refusal_has_the_line_and_the_path(cursor, read, words):
    with pytest.raises(Invalid, match=f"^a.yaml:{words}"):
        read(cursor["spec"])


def test_an_image_is_swapped_by_its_whole_name_or_without_its_tag():
    context = ReadContext(images={"host:5000/app": "a", "host:5000/app:2": "b"})
    images = ["host:5000/app:1", "host:5000/app:2", "host:5000/app:2@sha256:0", "host:5000/apple"]
    assert list(map(context.override_image, images)) == ["a", "b", "b", "host:5000/apple"]
