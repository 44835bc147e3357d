"""The metrics' arithmetic and bounds, and that the alerts and the manual speak of what a server really exports."""

import asyncio
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import aiohttp
import msgspec
import pytest
import yaml
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from berth.agent.host import NodeHome
from berth.agent.monitoring.metrics import AgentMetrics
from berth.core.records.cluster import Restoration
from berth.model.attempts import ActorLaunch, Launch
from berth.model.errors import Unavailable
from berth.model.link.metrics import BOUNDS_S, Histogram, Tier, Traffic
from berth.server.metrics.meters import MAX_REFUSAL_CAUSES, Meters
from tests.e2e.harness.scraping import Scrape
from tests.unit.server.rig import job

ROOT = Path(__file__).parents[3]
PROMETHEUS = ROOT / "deploy" / "prometheus"
METRIC = re.compile(r"\b(?:berth|process)_[a-z_]+\b")


async def get(rig, path):
    headers = {"Authorization": f"Bearer {rig.admin_token}"}
    async with aiohttp.ClientSession() as session, session.get(f"http://{rig.address}{path}", headers=headers) as reply:
        return reply.status, await reply.text()


@pytest.fixture
async def page(rig):
    return (await get(rig, "/metrics"))[1]


@seed(0)
@settings(max_examples=30, deadline=None, database=None)
@given(st.lists(st.lists(st.floats(0, 1e6))))
@example([list(BOUNDS_S)])
def test_histograms_that_are_sent_and_added_count_as_one(batches):
    total, times = Histogram(), [each for batch in batches for each in batch]
    for batch in batches:
        part = Histogram()
        for each in batch:
            part.observe(each)
        total.add(msgspec.msgpack.decode(msgspec.msgpack.encode(part), type=Histogram))
    for bound in (*BOUNDS_S, float("inf")):
        assert total.up_to(bound) == sum(each <= bound for each in times)
    assert total.total_s == pytest.approx(sum(times))


def test_no_node_can_make_series_without_end_or_take_a_count_back():
    meters, odd = Meters(), Histogram({-1: 1, 0: -5, 10**6: 1}, float("nan"))
    meters.record_traffic(Traffic({Tier.LOCAL: odd}, {(503, f"R{n}"): 1 for n in range(1000)} | {(503, "R0"): -1}))
    assert (len(meters.refusals), meters.refusals.total()) == (MAX_REFUSAL_CAUSES + 1, 999)
    assert meters.wakes[Tier.LOCAL] == Histogram()


def test_an_actor_with_no_snapshot_starts_fresh_and_nothing_else_has_a_tier(tmp_path):
    agent_metrics = AgentMetrics(NodeHome("aa", tmp_path), None)
    launch = partial(Launch, workload=None, task=None, start_timeout_s=1)
    actor = ActorLaunch(name="a", revision="r")
    agent_metrics.starting(launch(attempt="actor", actor=actor, routed=True))
    agent_metrics.starting(launch(attempt="template", actor=actor, routed=False))
    agent_metrics.starting(launch(attempt="service", routed=True))
    tiers = [agent_metrics.take_tier(attempt) for attempt in ("actor", "actor", "template", "service")]
    assert tiers == [Tier.FRESH, None, None, None]


def test_the_manual_lists_every_metric_and_no_other(page):
    exported = set(re.findall(r"^# TYPE (\S+)", page, re.MULTILINE))
    named = set(METRIC.findall((ROOT / "docs" / "operations" / "monitoring.md").read_text()))
    assert named <= exported
    assert {name for name in exported if name.startswith("berth_")} <= named


def test_the_alerts_name_only_what_is_exported(page):
    exported = set()
    for name, sort in re.findall(r"^# TYPE (\S+) (\S+)", page, re.MULTILINE):
        exported |= {f"{name}_{part}" for part in ("bucket", "sum", "count")} if sort == "histogram" else {name}
    rules = [
        rule for group in yaml.safe_load((PROMETHEUS / "alerts.yml").read_text())["groups"] for rule in group["rules"]
    ]
    named = {name for rule in rules for name in METRIC.findall(rule["expr"])}
    assert "berth_wake_seconds_bucket" in named
    assert named <= exported


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs Prometheus's promtool")
def test_promtool_accepts_the_page_and_the_examples(page):
    for command in ("check metrics", "check config --syntax-only prometheus.yml", "test rules alerts_test.yml"):
        subprocess.run(["promtool", *command.split()], input=page, text=True, cwd=PROMETHEUS, check=True)


async def test_a_scrape_reads_nothing_from_the_store_and_names_no_job(rig, monkeypatch):
    web = job("web") | {"kind": "Service", "spec": job()["spec"] | {"replicas": 2}}
    await rig.admin.apply([web, *(job(f"private{n}") for n in range(3))])
    monkeypatch.setattr(rig.context.control.store, "_run", None)
    status, text = await get(rig, "/metrics")
    shown = Scrape(text)
    assert (status, shown("berth_queue_waiting"), "private" in text) == (200, 4, False)
    assert [shown(f"berth_service_{each}", name="web") for each in ("replicas", "ready_replicas")] == [2, 0]
    assert shown("berth_attempts_ended_total", kind="Job", reason="NodeLost", fault="platform") == 0


async def test_berth_up_is_not_ready_without_its_node_its_state_or_a_confirmation(rig, monkeypatch):
    async def failing():
        status, text = await get(rig, "/readyz")
        failed = {check for check, ok in msgspec.json.decode(text)["checks"].items() if not ok}
        assert status == (503 if failed else 200)
        return failed

    await rig.start(own_node="n1")
    assert await failing() == {"node"}
    await rig.joined("n1")
    assert await failing() == set()
    with monkeypatch.context() as restored:
        restored.setattr(rig.context.control.cluster.identity, "restored", Restoration(incarnation="", backup_at=0))
        assert await failing() == {"restore"}

    monkeypatch.setattr(rig.context.control.engine, "step", None)
    monkeypatch.setattr(rig.context.control, "load", asyncio.Event().wait)
    with pytest.raises(Unavailable, match="internal error"):
        await rig.admin.apply([job()])
    assert await failing() == {"store", "node"}
    shown = Scrape((await get(rig, "/metrics"))[1])
    assert [shown("berth_ready", check="store"), shown("berth_reloads_total"), shown("berth_nodes")] == [0, 1, None]
    assert (await get(rig, "/livez"))[0] == 200


def test_the_command_starts_without_the_metrics_library():
    program = "import sys, berth.cli, berth.cli.commands.cluster.daemons; sys.exit('prometheus_client' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
