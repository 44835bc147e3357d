import json
import re

import pytest

from berth.formats.native import read_documents, write_document
from berth.model.errors import Invalid

TASK = {"command": ["work"]}
CPU = {"metric": "cpu", "above": 80}


def stage(**fields):
    return {"name": "parse", "task": TASK, **fields}


def read(**spec):
    document = {"apiVersion": "berth/v1", "kind": "Stream", "metadata": {"name": "logs"}}
    return read_documents([{**document, "spec": {"stages": [stage()], **spec}}])[0]


def staged(**fields):
    return {"stages": [stage(**fields)]}


def scaled(**fields):
    return staged(autoscale={"max": 4, "rules": [CPU], **fields})


def ruled(**rule):
    return scaled(rules=[rule])


def test_a_stream_is_put_in_its_normal_form_and_reads_back():
    rules = [{"metric": "CUSTOM", "name": "lag", "above": 1e3, "below": "-.5"}, {"metric": "memory", "above": 90}]
    task = {**TASK, "live": {"tcp": True}, "resources": {"memory": "64Mi"}}
    first = stage(name="Parse", task=task, heartbeat={}, autoscale={"max": 4, "rules": rules}, spreadBy="zone")
    stream = read(stages=[first], schedule="0  * * * *", timeZone="europe/paris", drain={"workers": 2})
    assert (stream.spec.stages[0].name, stream.spec.stages[0].task.runtime) == ("parse", "process")
    assert (stream.spec.schedule, stream.spec.time_zone) == ("0 * * * *", "Europe/Paris")
    assert read_documents([write_document(stream)]) == [stream]


def test_the_largest_parameters_fit_in_one_variable():
    parameters = read(parameters={"a": "\x01" * (16 * 1024 - 1)}).spec.parameters
    assert len(json.dumps(parameters)) < 127 * 1024


@pytest.mark.parametrize(
    ("spec", "refusal"),
    [
        ({"stages": []}, "stages: there are 0 stages"),
        ({"stages": [stage(name=f"s{n}") for n in range(17)]}, "stages: there are 17 stages"),
        ({"stages": [stage(), stage(name="PARSE")]}, "stages[1].name: an earlier stage"),
        ({"stages": [*scaled(max=1000)["stages"], stage(name="b")]}, "stages: there are 1,001 workers"),
        (staged(task={}), "stages[0].task.command: only an OCI image"),
        (staged(spreadBy="a b"), 'stages[0].spreadBy: "a b" is not the name of a label'),
        (staged(heartbeat={"http": "beat"}), 'heartbeat.http: "beat" is not a URL\'s path'),
        (staged(heartbeat={"every": "99ms"}), 'heartbeat.every: "99ms" is too often'),
        (staged(heartbeat={"timeout": "1s"}), "heartbeat.timeout: a worker that is asked every 1s"),
        (scaled(min=5), 'autoscale.min: 5 is above "max"'),
        (scaled(min=2), "stages[0].workers: 1 is outside the bounds"),
        (scaled(rules=[]), "autoscale.rules: there are 0 rules"),
        (scaled(rules=[CPU] * 17), "autoscale.rules: there are 17 rules"),
        (scaled(every="0s"), "autoscale.every:"),
        (scaled(coolDown="0s"), "autoscale.coolDown:"),
        (ruled(metric="cpu"), "rules[0]: this rule never fires"),
        *((ruled(metric="cpu", above=text), "rules[0].above:") for text in ("nan", "inf", "1e999", "80%", "1_0", "")),
        (ruled(metric="cpu", above=5, below=5), "rules[0].below: the stage would grow and shrink"),
        (ruled(**CPU, count=6), "rules[0].count: 6 of the last 5"),
        (ruled(**CPU, name="x"), "rules[0].name: only a custom metric"),
        (ruled(metric="custom", above=1), "rules[0].name: a custom metric needs a name"),
        (ruled(metric="memory", above=1), "rules[0].metric: memory is measured in per cent"),
        (ruled(metric="dropRate", above=1), "rules[0].metric: workers tell this metric"),
        *(({"drain": {"workers": text}}, "drain.workers:") for text in ("0", "0%", "101%", "-1", "1.5", "all")),
        ({"drain": {"every": 0}}, "drain.every:"),
        ({"schedule": ""}, 'schedule: "" does not have five fields'),
        ({"timeZone": "Paris"}, 'Did you mean "Europe/Paris"?'),
        ({"timeLimit": 0}, "timeLimit:"),
        ({"endWhenUnwatched": "0s"}, "endWhenUnwatched:"),
        ({"parameters": {"a-b": 1, "A.b": 2}}, "would both set BERTH_PARAM_A_B"),
        ({"parameters": {"a=b": 1}}, "is not a parameter's name"),
        ({"parameters": {"a": "x" * 20_000}}, "parameters: the parameters hold more than 16 KiB"),
        ({"parameters": {f"p{n}": "" for n in range(257)}}, "there are 257 parameters"),
        ({**staged(nodeSelector={"zone": "a"}), "nodeSelector": {"zone": "b"}}, "stages[0].nodeSelector.zone:"),
    ],
)
def test_a_refusal_names_the_field(spec, refusal):
    with pytest.raises(Invalid, match=re.escape(refusal)):
        read(**spec)
