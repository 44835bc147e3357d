"""Files as people save them."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.cli.render.output import as_yaml
from berth.formats.files import Bundle, parse_sources, read_bundle
from berth.formats.limits import MAX_BYTES
from berth.formats.native import write_document
from berth.model.errors import Invalid

CLEAN = """\
apiVersion: berth/v1
kind: Job
metadata:
  name: train
spec:
  count: 2
  task:
    command: [sh, run.sh]
    files:
      run.sh: |
        echo é 🚢
        exit 0
"""


def read(data, namespace=None):
    data = data.encode() if isinstance(data, str) else data
    return Bundle(parse_sources("jobs.yaml", data)).manifests(namespace)


def refusal(data):
    with pytest.raises(Invalid) as caught:
        read(data)
    return caught.value.message


PLAIN = write_document(read(CLEAN)[0])
SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": CLEAN.encode("utf-16-be"),
    "comments and empty documents": f"# Jobs\n---\n---\n{CLEAN}---\n# The end\n",
    "joined files": f"\ufeff# One\n---\n\ufeff{CLEAN}",
    "quoted number": CLEAN.replace("2", '"2"'),
    "json": json.dumps(PLAIN),
    "json with tabs": json.dumps(PLAIN, indent="\t", ensure_ascii=False).encode("utf-16"),
    "json array": json.dumps([PLAIN]),
    "json items": json.dumps({"items": [PLAIN]}),
    "json with a last comma": json.dumps(PLAIN, ensure_ascii=False)[:-1] + ",}",
    "list": as_yaml({"kind": "List", "items": [PLAIN]}),
}


@pytest.mark.parametrize("way", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(way):
    assert read(SAVED[way]) == read(CLEAN)


@pytest.mark.parametrize("text", ["no", "on", "22:22", "010", "0x1F", "1.10", "1e3", "True", "2024-01-02"])
def test_a_scalar_keeps_its_written_text(text):
    assert read(f"{CLEAN}    env:\n      A: {text}\n")[0].spec.task.env == {"A": text}


def test_a_json_number_keeps_its_written_text():
    assert read(json.dumps(PLAIN).replace('"sh"', "1.10"))[0].spec.task.command[0] == "1.10"


def test_anchors_are_followed_and_a_maps_own_keys_win_a_merge():
    text = CLEAN.replace("  name: train", "  name: train\n  labels: &common {A: one, B: one}")
    [job] = read(text + "    env: {B: two, <<: [*common, {A: three, C: three}]}\n")
    assert job.spec.task.env == {"A": "one", "B": "two", "C": "three"}


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}, *a{n}, *a{n}]\n" for n in range(20))
FAULTS = {
    "field": (f"{CLEAN}---\n{CLEAN.replace('2', 'two')}", 'jobs.yaml:19: Job "train": spec.count: '),
    "missing field": (CLEAN.replace("command", "#"), 'jobs.yaml:7: Job "train": spec.task.command: '),
    "json field": (json.dumps({**PLAIN, "kind": "X"}, indent=1), 'jobs.yaml:3: X "train": kind: '),
    "json syntax": ('{\n"a": 1\n"b": 2}', "jobs.yaml:3: This is not valid JSON"),
    "json under a comment": ('// note\n{"a": 1}', "jobs.yaml:1: This is not valid JSON, which has no comments"),
    "json comment": ('{\n/* a\nnote */\n"a": 1}', "jobs.yaml:2: This is not valid JSON, which has no comments"),
    "json comment at the end": ('{\n"a": 1 // note\n}', "jobs.yaml:2: This is not valid JSON, which has no comments"),
    "duplicate key": (CLEAN + CLEAN, 'jobs.yaml:13: Duplicate key "apiVersion": it is also on line 1'),
    "duplicate json key": ('{"a": 1,\n"a": 2}', 'jobs.yaml:2: Duplicate key "a"'),
    "tab": (CLEAN.replace("  name", "\tname"), "jobs.yaml:4: This is not valid YAML. Indent with spaces"),
    "no-break space": (CLEAN.replace(": b", ":\xa0b"), "jobs.yaml:1: This is not valid YAML. It has a no-break"),
    "fence": (f"```yaml\n{CLEAN}```", "jobs.yaml:1: This is not valid YAML. Remove the ```"),
    "latin-1": (CLEAN.encode("latin-1", "replace"), "jobs.yaml:11: This is not UTF-8 text"),
    "control character": ("a: b\nc: \x1b[0m", "jobs.yaml:2: YAML cannot hold the control character"),
    "python tag": ("a: !!python/name:os.system", "jobs.yaml:1: Berth does not read the tag"),
    "undecodable tag": ("a: b\nc: !%c0%80 d", "jobs.yaml:2: A tag has a %-escape"),
    "unfilled template": ("a: {{ name }}", "jobs.yaml:1: A key must be text"),
    "alias to itself": ("a: &a [*a]", "jobs.yaml:1: *a needs a whole &a before it"),
    "alias bomb": (BOMB, "jobs.yaml:9: With any aliases expanded, the input is over"),
    "deep yaml": ("[" * 1_000_000, "jobs.yaml:1: This is nested more than 32 deep"),
    "deep json": ('{"a":' * 1_000_000, "jobs.yaml:1: This is nested more than 32 deep"),
    "deep aliases": (
        "- &a0 []\n" + "".join(f"- &a{n + 1} [*a{n}]\n" for n in range(50)),
        "jobs.yaml:32: This is nested more than 32 deep",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_refused_with_its_file_and_line(fault):
    data, start = FAULTS[fault]
    assert refusal(data).startswith(start)


def test_a_namespace_flag_fills_in_but_never_overrides():
    assert read(CLEAN, "team")[0].metadata.namespace == "team"
    with pytest.raises(Invalid, match=r"jobs.yaml:5: .* is not in the namespace"):
        read(CLEAN.replace("train\n", "train\n  namespace: other\n"), "team")


def test_a_folder_gives_its_visible_manifests_in_order(tmp_path):
    for name in ("b.yml", "a.YAML", "._a.yaml", "notes.txt"):
        (tmp_path / name).write_text(CLEAN.replace("train", name[0]))
    assert [job.metadata.name for job in read_bundle([str(tmp_path)]).manifests()] == ["a", "b"]


@pytest.mark.parametrize(
    ("size", "words"), [(None, "No such file"), (0, "no manifest here"), (MAX_BYTES + 1, "over 16 MiB")]
)
def test_a_missing_empty_or_huge_file_is_refused(tmp_path, size, words):
    if size is not None:
        (tmp_path / "a.yaml").write_bytes(b" " * size)
    with pytest.raises(Invalid, match=rf"a\.yaml: .*{words}"):
        read_bundle([str(tmp_path / "a.yaml")])


texts = st.text(max_size=12) | st.sampled_from(["<<", "null", "~", "no", "a\n b \n", "\ufeff", "a\n\ufeffb"])
data = st.recursive(texts | st.none(), lambda s: st.lists(s) | st.dictionaries(texts, s), max_leaves=6)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(data, st.sampled_from([as_yaml, json.dumps]))
def test_whatever_is_printed_reads_back_the_same(value, write):
    [source] = parse_sources("a", write({"value": value}).encode())
    assert source.value == {"value": value}


PIECES = [*"{}[]:,-?&*!|>'\"#%\\\t\n ", "a", "<<", "---", ": ", "- ", "&a ", "*a", "null", "items", "\\ud800", "%ff"]


@settings(derandomize=True, max_examples=500, deadline=None)
@given(st.binary(max_size=20) | st.lists(st.sampled_from(PIECES), max_size=20).map("".join))
def test_nonsense_is_refused_with_a_line_and_never_crashes(nonsense):
    try:
        outcome = read(nonsense) == []
    except Invalid as error:
        outcome = error.message.split(":")[1].isdigit()
    assert outcome
