"""Whole files of every format: the project's own and, where they are at hand, the other systems' samples."""

import codecs
import json
import re

import pytest
import yaml

from berth.cli.render.output import as_yaml
from berth.formats.foreign import read_data
from berth.formats.foreign.context import ReadContext
from berth.formats.foreign.converting import convert
from berth.formats.native import write_document
from berth.model.errors import Invalid
from tests.unit.formats.foreign.samples import OWN_SAMPLES, PEER_FILES, files_under

REFUSED = {
    "counter-microvm.yaml.tmpl": "microVM",
    "invalid_templated_manifest.yaml": "invalid_closing",
    "manifest_wrong_api_version.yaml": 'apiVersion: .*"v0.2"',
    "state_with_dependency_cycle.yaml": "cycle",
    "update_state_invalid_names.yaml": '"sleepy.test" is not a name',
    "update_state_missing_version.yaml": "apiVersion: .*missing",
}
ONLY_CONVERTED = ("default_deprecated_api.yaml", "example_manifest.ank.yml", "simple_with_control.yaml")
PEERS = files_under(PEER_FILES)
WRONG = [path for path in PEERS if path.name in REFUSED or path.parent.name == "reject"]
TO_PORT = [path for path in PEERS if path.name in ONLY_CONVERTED]
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="BERTH_PEER_FILES names no folder of other systems' samples"))


def each(paths):
    return pytest.mark.parametrize("path", paths if PEERS else [*paths, ABSENT], ids=lambda path: path and path.name)


each_sound_file = each([*OWN_SAMPLES, *(path for path in PEERS if path not in WRONG + TO_PORT)])


@pytest.fixture(autouse=True)
def _names_are_not_left_to_chance(monkeypatch):
    monkeypatch.setattr("berth.formats.foreign.kubernetes.metadata._SUFFIX_LETTERS", "x")


def filled(verb, text):
    """A context with every variable set, and a stand-in for each ko:// image and Java artifact."""
    environment = dict.fromkeys(re.findall(r"\$\{(\w+)", text), "2")
    images = dict.fromkeys(re.findall(r"ko://[\w./-]+", text), "localhost/app:1")
    return ReadContext(verb, images=images, commands=("run",), environment=environment)


def sent_by_apply(data, context):
    return [write_document(manifest) for manifest in read_data("file", data, context).manifests()]


def with_quoted_numbers(text):
    for event in reversed(list(yaml.parse(text, yaml.BaseLoader))):
        if isinstance(event, yaml.ScalarEvent) and not event.style and re.fullmatch(r"[0-9.]+|true|false", event.value):
            text = f'{text[: event.end_mark.index - len(event.value)]}"{event.value}"{text[event.end_mark.index :]}'
    return text


@each_sound_file
def test_a_file_converts_with_no_options(path):
    documents = convert(read_data("file", path.read_bytes(), ReadContext()), None)
    assert {tuple(document) for document in documents} == {("apiVersion", "kind", "metadata", "spec")}


@each(TO_PORT)
def test_a_file_that_uses_the_control_interface_converts_but_is_not_applied(path):
    context = ReadContext()
    assert convert(read_data("file", path.read_bytes(), context), None)
    assert any("controlInterfaceAccess" in warning for warning in context.warnings)
    with pytest.raises(Invalid, match="controlInterfaceAccess"):
        read_data("file", path.read_bytes(), ReadContext("apply"))


@each(WRONG)
def test_a_file_that_cannot_run_is_refused_with_its_real_cause(path):
    with pytest.raises(Invalid, match=rf"^file:\d+: .*{REFUSED[path.name]}"):
        convert(read_data("file", path.read_bytes(), ReadContext()), None)


@each_sound_file
def test_applying_a_conversion_sends_what_applying_the_file_does(path):
    data, text = path.read_bytes(), path.read_text()
    documents = convert(read_data("file", data, filled("convert", text)), None)
    for written in ("---\n".join(map(as_yaml, documents)), json.dumps({"items": documents})):
        context = ReadContext("apply")
        assert sent_by_apply(written.encode(), context) == sent_by_apply(data, filled("apply", text))
        assert not context.warnings


@each_sound_file
def test_a_file_reads_the_same_however_it_was_saved(path):
    text = path.read_text()

    def read(data):
        context = filled("apply", text)
        return sent_by_apply(data, context), context.warnings

    expected = read(text.encode())
    assert read(text.replace("\n", "\r\n").encode()) == expected
    assert read(text.replace("\n", "\r").encode()) == expected
    assert read(codecs.BOM_UTF8 + text.encode()) == expected
    assert read(text.replace("\n", "\r\n").encode("utf-16")) == expected
    assert read(text.encode("utf-16-be")) == expected
    assert read(with_quoted_numbers(text).encode()) == expected
