"""However a Secret is miswritten, its refusal shows no part of a value."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.formats.files import Bundle, parse_sources
from berth.model.errors import Invalid
from tests.unit.formats.test_native import document, refusal

HEAD = "apiVersion: berth/v1\nkind: Secret\nmetadata: {name: db}\n"
MARK = "zqx"


def read(text):
    return Bundle(parse_sources("db.yaml", text.encode())).manifests()


def test_values_stay_as_they_were_written():
    [secret] = read(HEAD + 'spec: {data: {pin: 0042, empty: ""}}')
    assert secret.spec.data == {"pin": "0042", "empty": ""}


@pytest.mark.parametrize(
    "spec",
    [
        "zqx",
        "{data: zqx}",
        "{data: [zqx]}",
        "{data: {password:zqx}}",
        "{data: {password: ab,zqx}}",
        "{data: {password: zqx,zqx,zqx}}",
        "{data: {password: {zqx: zqx}}}",
        "{data: {password: *zqx}}",
        "{data: {password: !zqx a}}",
        "{data: {password: &zqx }}",
        '{data: {password: "zqx\\0"}}',
        "{data: {password: zqx\x07}}",
        "{data: {password: a},zqx}",
        "{data: {password: a}}\nzqx: zqx",
        "{data: {password: a}}\n---\nzqx",
    ],
)
def test_a_slip_is_refused_by_its_line_alone(spec):
    with pytest.raises(Invalid, match=r"^db\.yaml:[4-6]: ") as caught:
        read(f"{HEAD}spec: {spec}")
    assert MARK not in caught.value.message
    assert "\\x0" not in caught.value.message


def test_an_entry_is_found_by_its_position_so_the_api_names_no_key_either():
    error = refusal(document("Secret", {"data": {"a": "b", f"{MARK}!": "c"}}))
    assert (error.path, MARK in error.message) == (("spec", "data", 1), False)
    with pytest.raises(Invalid, match=r"^db\.yaml:7: .* has no value"):
        read(HEAD + "spec:\n  data:\n    a: b\n    c: #zqx\n")


@pytest.mark.parametrize(("spec", "words"), [({"keys": ["a"]}, "would erase them"), ({}, "this field is missing")])
def test_a_secret_without_its_values_cannot_wipe_the_stored_one(spec, words):
    assert words in refusal(document("Secret", spec)).message


@settings(derandomize=True, max_examples=400, deadline=None)
@given(
    st.sampled_from(["spec:\n  data:\n    key: %s\n", "spec: {data: {key: %s}}"]),
    st.lists(st.sampled_from([MARK, MARK, ": ", "\n  ", "\n    ", *"\n ,*&!{}[]\"'\\#|%@?-"]), max_size=8),
)
def test_any_value_is_read_or_refused_unquoted(form, pieces):
    try:
        told = [manifest.kind for manifest in read(HEAD + form % "".join(pieces))]
    except Invalid as error:
        told = error.message
    assert MARK not in str(told)
