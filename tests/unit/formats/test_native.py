"""The reader that files and the API share."""

import copy

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.formats.limits import MAX_DOCUMENT_CHARS, MAX_DOCUMENTS, MAX_VALUES
from berth.formats.native import read_documents, write_document
from berth.model.errors import Invalid


def document(kind, spec, **metadata):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": "train", **metadata}, "spec": spec}


def job(spec=None, **task):
    return document("Job", {"task": {"command": ["true"], **task}, **(spec or {})})


def template(spec=None, **task):
    return {**job(spec, **task), "kind": "ActorTemplate"}


def read(one):
    [manifest] = read_documents([one])
    return manifest


def refusal(*documents):
    with pytest.raises(Invalid) as caught:
        read_documents(list(documents))
    return caught.value


def test_a_refusal_names_the_object_the_field_and_the_mend():
    error = refusal(template(), job(resources={"memory": "4GB!"}))
    assert error.message == ('Job "train": spec.task.resources.memory: "4GB!" is not a quantity. Write 4G or 4Gi.')
    assert (error.document, error.path) == (1, ("spec", "task", "resources", "memory"))


def test_the_runtime_and_image_follow_from_the_kind():
    assert (read(job()).spec.task.runtime, read(job()).spec.task.image) == ("process", None)
    assert (read(template()).spec.task.runtime, read(template()).spec.task.image) == ("gvisor", "host")


def test_an_oci_image_needs_no_command():
    assert read(template(command=None, image="registry.example/app:1")).spec.task.command == ()


def test_the_field_decides_what_a_scalar_means():
    spec = {"count": "3", "recovery": {"resubmit": "False", "startTimeout": 90}, "nodeSelector": None}
    manifest = read(job(spec, command=["sleep", 5], env={"PORT": 8080, "DEBUG": True, "EMPTY": None}))
    assert (manifest.spec.count, manifest.spec.node_selector) == (3, {})
    assert (manifest.spec.recovery.resubmit, manifest.spec.recovery.start_timeout) == (False, "90")
    assert manifest.spec.task.command == ("sleep", "5")
    assert manifest.spec.task.env == {"DEBUG": "true", "EMPTY": "", "PORT": "8080"}


def test_the_order_of_keys_is_no_change():
    one, other = read(job(env={"A": "1", "B": "2"})), read(job(env={"B": "2", "A": "1"}))
    assert msgspec.json.encode(one) == msgspec.json.encode(other)


def test_a_namespace_is_folded_and_a_name_is_kept():
    metadata = read(document("Actor", {"template": "t"}, name="Bob", namespace="Team-A")).metadata
    assert (metadata.name, metadata.namespace) == ("Bob", "team-a")


def test_what_get_prints_can_be_applied_again():
    manifest = read(template(ready={"http": "/healthz"}))
    shown = msgspec.json.decode(msgspec.json.encode(manifest)) | {"status": {"state": "Ready"}}
    shown["metadata"] |= {"generation": 3, "uid": "u", "createdAt": "2025-01-01T00:00:00Z"}
    assert read(shown) == manifest


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ("text", "Expected a manifest"),
        ({**job(), "apiVersion": "batch/v1"}, 'does not read "batch/v1"'),
        ({**job(), "apiVersion": None}, "apiVersion: this field is missing"),
        ({**job(), "kind": "Jbo"}, 'Did you mean "Job"?'),
        ({**job(), "kind": "Worker"}, "cannot be applied"),
        (document("Service", None), 'Add it, with "task" in it'),
        (document("Actor", {"template": "t"}, name="a.b"), "is not a name"),
        (document("Actor", {"template": "t"}, name="a" * 64), "is not a name"),
        (document("Actor", {"template": "t"}, labels={"a": "b,c"}), "is not a label's value"),
        (job(volumes=[{"mountPath": "/data", "size": "1Gi"}]), 'Did you mean "path"?'),
        (job(comand=["x"]), 'Did you mean "command"?'),
        (job(stop_grace="1s"), 'Did you mean "stopGrace"?'),
        (job({"env": {}}), 'Did you mean "spec.task.env"?'),
        (job(count=2), 'Did you mean "spec.count"?'),
        (job({"count": 0}), "Write 1 or more"),
        (job({"count": 1.5}), "expected a whole number"),
        (job({"count": True}), "expected a whole number"),
        (job({"recovery": {"startTimeout": "0s"}}), "above zero"),
        (job({"recovery": {"resubmit": "maybe"}}), "Write true or false"),
        (template({"idle": {"freezeAfter": "soon"}}), '"never" turns it off'),
        (job(runtime="gviser"), 'Did you mean "gvisor"?'),
        (job(runtime="process", image="busybox"), "Write `runtime: gvisor`"),
        (template(image="--flag"), "is not an image"),
        (template(image="oci:relative"), "is not an image"),
        (job(command=[]), "only an OCI image"),
        (job(command="python3 app.py"), "Write [python3, app.py]."),
        (job(command="a | b"), "[sh, -c,"),
        (job(command=[""]), "name is empty"),
        (job(command=["a\0b"]), r'"\x00" cannot be part'),
        (job(command=["\ud800"]), r'"\ud800" cannot be part'),
        (job(env={"A=B": "c"}), "is not a variable's name"),
        (job(env={"A": "x" * 200_000}), "128 KiB"),
        (job(env={"PORT": "http"}), "is not a port"),
        (job(env=[{"name": "A", "value": "b"}]), "expected a map"),
        (job(files={"../a": ""}), 'has ".." in it'),
        (job(files={"/app/a.py": ""}), 'Write "a.py"'),
        (job(files={"a/": ""}), "names no file"),
        (job(files={"a": "", "./a": ""}), "is the same file as"),
        (job(files={"a": "", "a.txt": "", "a/b": ""}), 'lies below the file "a"'),
        (template(files={"/run/berth/actor": ""}), "the sandbox provides"),
        (job(files={"a": "x" * MAX_DOCUMENT_CHARS}), "more than 1 MiB"),
        (job(ready={}), "asks in one way"),
        (job(ready={"http": "/", "tcp": True}), "asks in one way"),
        (job(ready={"http": "/a\r\nHost: b"}), "is not a URL's path"),
        (job(resources={"tasks": 1}), "counted by Berth"),
        (job(resources={"mem": "1G"}), 'Did you mean "memory"?'),
    ],
)
def test_a_mistake_is_refused_with_its_mend(bad, words):
    assert words in refusal(bad).message


def test_one_object_cannot_come_twice_whatever_its_letter_case():
    error = refusal(job(), template(), document("Job", job()["spec"], name="TRAIN"))
    assert (error.document, error.path) == (2, ("metadata", "name"))


def test_a_request_is_bounded_in_documents_and_values():
    assert "10,000 documents" in refusal(*[job()] * (MAX_DOCUMENTS + 1)).message
    assert "250,000 values" in refusal(job(command=[""] * MAX_VALUES)).message


FULL = template(
    {"pool": "p", "idle": {"freezeAfter": "never"}, "recovery": {"maxFailures": 2, "resubmit": False}},
    env={"A": "b"},
    files={"/a": "b"},
    resources={"cpu": 1},
    ready={"exec": ["true"]},
)
scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(st.characters(), max_size=8)
anything = st.recursive(scalars, lambda s: st.lists(s) | st.dictionaries(st.text(max_size=4), s), max_leaves=4)


def places(value):
    for key, item in enumerate(value) if isinstance(value, list) else value.items():
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


@settings(derandomize=True, max_examples=400, deadline=None)
@given(st.integers(0, len(list(places(FULL))) - 1), anything)
def test_any_value_in_any_field_is_read_stably_or_refused_printably(place, value):
    changed = copy.deepcopy(FULL)
    holder, key = list(places(changed))[place]
    holder[key] = value
    try:
        manifest = read(changed)
    except Invalid as error:
        outcome = error.document == 0 and error.message.isprintable()
    else:
        outcome = read(write_document(manifest)) == manifest
    assert outcome
