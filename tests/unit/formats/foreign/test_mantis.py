import json

import pytest

from berth.formats.foreign import read_data
from berth.formats.foreign.context import COMMAND_MARK, ReadContext
from berth.formats.foreign.converting import convert
from berth.model.errors import Invalid
from tests.paths import EXAMPLES

EXAMPLE = EXAMPLES / "migrating" / "mantis.json"
STAGE = {"numberOfInstances": 2, "machineDefinition": {"cpuCores": 2, "memoryMB": 512.0}}


def request(stage=None, **fields):
    stages = {"1": STAGE | (stage or {})}
    job = {"name": "logs", "jobJarFileLocation": "http://a.example/logs.zip", "schedulingInfo": {"stages": stages}}
    return {"jobDefinition": job | fields}


def scaled_by(reason, **thresholds):
    strategy = {"reason": reason, "scaleDownBelowPct": 10, "scaleUpAbovePct": 80} | thresholds
    return {"scalingPolicy": {"min": 1, "max": 4, "strategies": {reason: strategy}}}


def read(document, verb="apply", commands=("run",), **options):
    """The first stream, and the warnings."""
    context = ReadContext(verb, commands=commands, **options)
    return convert(read_data("job.json", json.dumps(document, indent=1).encode(), context), None)[0], context.warnings


def test_the_example_is_read_whole():
    stream, warnings = read(json.loads(EXAMPLE.read_text()))
    rule = {"metric": "cpu", "above": "75", "below": "15", "count": 6, "of": 10}
    assert (warnings, stream["metadata"]) == ([], {"name": "sine", "labels": {"mantis.jobType": "source"}})
    assert stream["spec"] == {
        "stages": [
            {
                "name": "stage-1",
                "workers": 1,
                "task": {"runtime": "process", "command": ["run"], "resources": {"cpu": "250m", "memory": "64Mi"}},
                "spreadBy": "kubernetes.io/hostname",
                "autoscale": {"min": 1, "max": 3, "stepUp": 1, "stepDown": 1, "coolDown": "120s", "rules": [rule]},
            }
        ],
        "parameters": {"amplitude": "10"},
        "drain": {"workers": "50%", "every": "1500ms"},
    }


def test_a_stored_cluster_and_a_page_of_them_read_as_the_request_for_their_latest_version():
    jars = [{"url": "u", "uploadedAt": 9, "schedulingInfo": {"stages": {"1": STAGE}}}, {"url": "u", "uploadedAt": 1}]
    sla = {"min": 0, "max": 1, "cronSpec": "0 0 3 * * ?", "cronPolicy": "KEEP_NEW"}
    stored = {"name": "logs", "jars": jars, "sla": sla, "disabled": False, "lastJobCount": 4}
    expected, _ = read(request(cronSpec="0 0 3 * * ?", cronPolicy="KEEP_NEW"))
    assert (expected["spec"]["schedule"], expected["spec"]["overlap"]) == ("0 3 * * *", "replace")
    for document in (stored, {"list": [stored], "prev": None, "next": None}):
        stream, [warning] = read(document)
        assert stream == expected
        assert "jars[1]: only the latest" in warning


def test_apply_asks_for_a_command_and_convert_marks_its_place():
    with pytest.raises(Invalid, match=r"job.json:4: .*jobJarFileLocation: .*--command"):
        read(request(), commands=())
    marked, [warning] = read(request(), "convert", commands=())
    assert marked["spec"]["stages"][0]["task"]["command"] == [COMMAND_MARK]
    assert COMMAND_MARK in warning
    with pytest.raises(Invalid, match=r"stages\[0\].task.command: .*--command"):
        read(marked, commands=())
    assert read(marked) == read(request())


def test_a_command_may_be_aimed_at_a_stage_and_an_image_may_take_the_place_of_the_artifact():
    document = request(schedulingInfo={"stages": {"10": STAGE, "2": STAGE, "1": STAGE}})
    stream, [unused] = read(document, commands=("all --a='b c'", "2=second", "LOGS/10=last", "other=x"))
    commands = [stage["task"]["command"] for stage in stream["spec"]["stages"]]
    assert commands == [["all", "--a=b c"], ["second"], ["last"]]
    assert "other=x" in unused
    stream, warnings = read(request(), commands=(), images={"logs.zip": "localhost/logs:1"})
    assert (stream["spec"]["stages"][0]["task"]["image"], warnings) == ("localhost/logs:1", [])


@pytest.mark.parametrize(
    ("quartz", "cron"),
    [
        ("0 0/5 * * * ?", "0/5 * * * *"),
        ("0 15 10 ? * 2-6 *", "15 10 * * 1-5"),
        ("0 15 10 ? * 1,7", "15 10 * * 0,6"),
        ("0 0 1 ? * 6#3", "0 1 * * 5#3"),
        ("0 0 1 ? * 6L", "0 1 * * 5L"),
        ("0 0 1 ? * 2/2", "0 1 * * 1-6/2"),
        ("0 0 1 ? jan mon-fri", "0 1 * JAN MON-FRI"),
        ("0 0 1 L * ?", "0 1 L * *"),
    ],
)
def test_a_quartz_schedule_fires_on_the_same_days(quartz, cron):
    assert read(request(cronSpec=quartz))[0]["spec"]["schedule"] == cron


def test_a_transient_job_ends_when_unwatched_or_out_of_time():
    spec = read(request(jobSla={"durationType": "Transient", "runtimeLimitSecs": "90"}))[0]["spec"]
    assert (spec["timeLimit"], spec["endWhenUnwatched"]) == ("90s", "300s")


def test_a_metric_that_workers_report_asks_for_heartbeats():
    parameters = [{"name": "mantis.jobmaster.autoscale.metric", "value": "kafka::behind::MAX"}]
    stream, [warning] = read(request(scaled_by("UserDefined"), parameters=parameters))
    [stage] = stream["spec"]["stages"]
    assert (stage["heartbeat"], stage["autoscale"]["rules"][0]["name"]) == ({}, "behind")
    assert "/berth/heartbeat" in warning


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (request({"machineDefinition": {"diskMB": 1}}), "diskMB: this field has no effect"),
        (request(schedulingInfo={"stages": {"0": STAGE, "1": STAGE}}), "stages.0: stage 0 is"),
        (request({"softConstraints": ["M4Cluster"]}), "M4Cluster"),
        (request(scaled_by("CPU", scaleDownBelowPct=0.2, scaleUpAbovePct=0.8)), "For 80 per cent"),
        (request(scaled_by("CPU") | {"numberOfInstances": 9}), "starts at 4"),
        (request(migrationConfig={"strategy": "PERCENTAGE", "configString": "{oops"}), "10%"),
        (request(labels=[{"name": "note", "value": "a,b"}]), '"note" is left out'),
        (request(name="a:b"), '"a-b"'),
        (request(slaMax=3), "slaMax"),
    ],
)
def test_what_has_another_effect_or_none_gives_one_warning(document, words):
    [warning] = read(document)[1]
    assert words in warning


@pytest.mark.parametrize(
    ("document", "words"),
    [
        (request({"hardConstraints": ["ExclusiveHost"]}), "cannot enforce"),
        (request(scaled_by("ClutchRps")), "cannot scale by"),
        (request(slaMin="2"), "slaMin: a Stream is one job"),
        (request(cronSpec="0/10 * * * * ?"), "more than once a minute"),
        (request(cronSpec="0 0 0 ? * 0"), "not a day of the week"),
        (request(cronSpec="0 0 0 1 1 ? 2040"), "names years"),
        (request(disabled=True), "disabled cluster"),
        (request(schedulingInfo=None), "no stage to run"),
        (request({"numberOfInstances": "many"}), "job.json:8: .*expected a whole number"),
        (request({"numberOfInstances": 0}), "job.json:8: .*0 is too small"),
    ],
)
def test_what_would_behave_otherwise_is_refused(document, words):
    with pytest.raises(Invalid, match=words):
        read(document)
