"""The rules for queues, topologies, gangs and schedules."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.formats.native import write_document
from berth.model.errors import Invalid
from berth.model.names import HOSTNAME_LABEL
from tests.unit.formats.test_native import anything, document, job, places, read, refusal

TASK = {"command": ["true"]}
SLICES = {"slices": {"size": 2, "label": "rack"}}


def group(name="worker", **fields):
    return {"name": name, "task": dict(TASK), **fields}


def gang(*groups, **spec):
    return document("Job", {"groups": list(groups), **spec})


def cron(schedule="0 2 * * *", name="nightly", **spec):
    return document("CronJob", {"schedule": schedule, "job": {"task": TASK}, **spec}, name=name)


def queue(**spec):
    return document("Queue", spec)


def quota(resource="cpu", parent="all", **limits):
    return queue(parent=parent, quota=[{"resources": {resource: limits}}])


def topology(*levels):
    return document("Topology", {"levels": list(levels)})


SOUND = [
    job({"count": 4, "minCount": 2, "topology": {"preferred": "rack"}, "timeLimit": "1h", "deleteAfter": 0}),
    job({"count": 2, "completions": 2, "onPreemption": "checkpoint"}, runtime="gvisor"),
    gang(group("leader"), group(count=4, topology=SLICES), topology={"required": "block"}),
    cron("0 0 29 2 *", timeZone="Europe/Paris", overlap="replace"),
    quota(nominal=2, lendingLimit="2000m", borrowingLimit=0),
    quota("tasks", lendingLimit=5),
    queue(weight=0.5, namespaces=["a"], quota=[{"flavor": "spot", "resources": {}}]),
    document("Flavor", {"nodeLabels": {"spot": True}, "taints": {"spot": None}, "topology": "hall"}),
    topology("block", "rack", HOSTNAME_LABEL),
]


@pytest.mark.parametrize("sound", SOUND)
def test_a_sound_manifest_reads_back_as_itself(sound):
    assert read(write_document(read(sound))) == read(sound)


@pytest.mark.parametrize("sound", SOUND[-3:])
def test_a_cluster_wide_kind_has_no_namespace(sound):
    assert read(sound | {"metadata": {"name": "train", "namespace": "shop"}}) == read(sound)


def test_spellings_are_brought_to_one():
    assert read(queue(namespaces=["Shop", "shop", "bank"])).spec.namespaces == ("bank", "shop")
    spec = read(cron(" 0  2 * * * ", timeZone="europe/paris")).spec
    assert (spec.schedule, spec.time_zone, spec.job.task.runtime) == ("0 2 * * *", "Europe/Paris", "process")


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (document("Job", {}), "spec.task: this field is missing"),
        (gang(group(), task=TASK), 'either "task" or "groups"'),
        (gang(group(), count=2), 'spec.count: this goes with "task"'),
        (gang(group(), minCount=1), 'spec.minCount: this goes with "task"'),
        (gang(group(), completions=1), 'spec.completions: this goes with "task"'),
        (gang(*(group(f"g{n}") for n in range(17))), "Use 16 at most"),
        (gang(group("a", count=10_000), group("b")), "10,001 members"),
        (gang(group("a"), group("A")), "groups[1].name: an earlier group"),
        (gang(group("a"), group(task={})), "spec.groups[1].task.command:"),
        (gang(group(count=3, topology=SLICES)), "does not divide"),
        (gang(group(count=2), topology=SLICES), "in that group's topology"),
        (gang(group(), onPreemption="checkpoint"), "groups[0].task.runtime: the process runtime cannot checkpoint"),
        (job({"count": 2, "minCount": 3}), "Write 2 or less"),
        (job({"count": 2, "completions": 1}), "Write 2 or more"),
        (job({"count": 3, "topology": SLICES}), "does not divide"),
        (job({"count": 2, "minCount": 1, "topology": SLICES}), "minCount: slices need a fixed number"),
        (job({"count": 2, "completions": 4, "topology": SLICES}), "completions: slices need a fixed number"),
        (job({"topology": {}}), "asks for nothing"),
        (job({"topology": {"required": "a", "unconstrained": True}}), "Remove one of the two"),
        (job({"topology": {"preferred": ""}}), "is not the name of a label"),
        (job({"timeLimit": "0s"}), "above zero"),
        (cron("* * * * * *"), "five fields"),
        (cron("@daily"), "five fields"),
        (cron("61 * * * *"), "has a bad minute"),
        (cron("0 0 30 2 *"), "has a bad day of month"),
        (cron("0 0 */31 2 1#5"), "never comes round"),
        (cron("0," * 300 + "0 * * * *"), "over 500 characters"),
        (cron(timeZone="Europe/Pariss"), 'Did you mean "Europe/Paris"?'),
        (cron(timeZone="new york"), 'Did you mean "America/New_York"?'),
        (cron(timeZone="../../0000"), "Write one such as UTC"),
        (cron(name="n" * 53), "52 characters"),
        (cron(job={"task": TASK, "minCount": 2}), "spec.job.minCount"),
        (quota(nominal=-1), 'cpu.nominal: "-1" is negative'),
        (quota(borrowingLimit="-500m"), "is negative"),
        (quota("memory", nominal="4GB!"), "Write 4G or 4Gi"),
        (quota("gpu", nominal=0.5), "whole units"),
        (quota("cpus", nominal=1), 'Did you mean "cpu"?'),
        (quota(nominal=1, lendingLimit=2), "cannot lend more than it has"),
        (quota(parent=None, borrowingLimit=0), "without a parent"),
        (quota(parent="Train"), "its own parent"),
        (queue(quota=[{"flavor": name, "resources": {}} for name in "aA"]), 'the flavor "a" too'),
        (queue(quota=[{"resources": {}}] * 2), "names no flavor too"),
        (queue(quota=[{"flavor": f"f{n}", "resources": {}} for n in range(65)]), "65 flavors"),
        (queue(quota=[{"resources": {f"r{n}": {} for n in range(65)}}]), "65 resources"),
        (queue(weight=-1), "is negative"),
        (queue(weight="nan"), "is not a weight"),
        (queue(namespaces=[]), "lets nobody submit"),
        (topology(), "0 levels"),
        (topology(*"abcdefghijklmnopq"), "17 levels"),
        (topology("rack", "rack"), "an earlier level too"),
        (topology(HOSTNAME_LABEL, "rack"), "Put it last"),
    ],
)
def test_a_mistake_is_refused_with_its_cause(bad, words):
    assert words in refusal(bad).message


def is_read_stably_or_refused_printably(one):
    try:
        manifest = read(one)
    except Invalid as error:
        return error.message.isprintable()
    return read(write_document(manifest)) == manifest


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.sampled_from(SOUND), st.integers(0, 1000), anything)
def test_any_value_in_any_field_is_read_stably_or_refused_printably(sound, place, value):
    fields = list(places(changed := copy.deepcopy(sound)))
    holder, key = fields[place % len(fields)]
    holder[key] = value
    assert is_read_stably_or_refused_printably(changed)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, 4), st.lists(st.sampled_from([*"*/,-#LW0125", "31", "mon"]), max_size=6))
def test_any_schedule_is_read_or_refused(field, pieces):
    assert is_read_stably_or_refused_printably(cron("* " * field + "".join(pieces) + " *" * (4 - field)))
