"""The time of day is stepped under a running `berth up`. The host's own clock is never touched."""

import time
from datetime import datetime

import pytest

from tests.e2e.harness.manifests import document, job
from tests.e2e.harness.waiting import eventually

DAY_S = 86_400
STEPPED_CLOCK = """
import os, time
real_ns, link = time.time_ns, os.path.join(os.path.dirname(__file__), "step")
time.time_ns = lambda: real_ns() + int(os.readlink(link)) * 10**9
time.time = lambda: time.time_ns() / 10**9
"""


def seconds(moment):
    return datetime.fromisoformat(moment).timestamp()


def test_schedules_follow_the_clock_and_nothing_else_is_disturbed(cluster, tmp_path):
    def step_to(offset_s):
        (folder / "draft").symlink_to(str(offset_s))
        (folder / "draft").replace(folder / "step")

    def is_due_within_a_day(offset_s):
        return 0 < seconds(cluster.status("cronjob", "daily")["nextAt"]) - (time.time() + offset_s) <= DAY_S

    (folder := tmp_path / "clock").mkdir()
    (folder / "sitecustomize.py").write_text(STEPPED_CLOCK)
    step_to(0)
    cluster.up(env={"PYTHONPATH": folder}, node_timeout="15s")
    far_hour = (time.gmtime().tm_hour + 12) % 24
    daily = {"schedule": f"0 {far_hour} * * *", "timeZone": "UTC", "job": {"task": {"command": ["true"]}}}
    cluster.apply(document("CronJob", "daily", daily), job("bounded", "sleep 600", spec={"timeLimit": "1h"}))
    cluster.template("process")
    cluster.client.actors.create("brief", template="counter", lifetime="1h")
    (attempt,) = (each["attempt"] for each in cluster.wait("job", "bounded", "Running")["instances"])

    for offset_s in (3 * DAY_S, -3 * DAY_S):
        step_to(offset_s)
        eventually(lambda offset_s=offset_s: is_due_within_a_day(offset_s))
        eventually(lambda: len(cluster.status("cronjob", "daily")["finished"]) == 1)
        (instance,) = cluster.status("job", "bounded")["instances"]
        assert (instance["attempt"], cluster.names("actor")) == (attempt, ["brief"])
        assert seconds(instance["since"]) == pytest.approx(time.time() + offset_s, abs=3600)
        assert cluster.status("node", "n1")["state"] == "Ready"
