"""A Quota and a namespace's share, with real nodes and the CLI."""

import json

import pytest
import yaml

from berth import OverQuota
from berth.model.errors import BerthError
from tests.e2e.harness import manifests
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.shares_berth

MIB = 2**20


def test_a_quota_bounds_actors_and_logs_and_its_tenant_can_read_its_usage(berth):
    def logged_bytes():
        return tenant.usage(namespace="shop")[0]["storage"]["parts"]["logs"]

    def on_disk_bytes():
        return sum(each.stat().st_blocks * 512 for each in berth.node.folder.glob("node/logs/*.log"))

    token = berth.token("editor", "shop")
    tenant, chatter = berth.client_with(token), "yes | head -c 2000000; echo last"
    berth.apply(manifests.document("Quota", "limits", {"actors": 1, "storage": "5Mi"}, namespace="shop"))
    berth.apply(manifests.job("quiet", chatter), *(manifests.job(f"j{n}", chatter, namespace="shop") for n in range(9)))
    for index in range(9):
        tenant.wait("job", f"j{index}", "Succeeded", namespace="shop")

    eventually(lambda: MIB < logged_bytes() <= 5 * MIB and on_disk_bytes() < 7 * MIB)
    logs = [b"".join(tenant.logs("job", f"j{index}", namespace="shop")) for index in range(9)]
    assert 1 <= sum(log.endswith(b"last\n") for log in logs) <= 3
    assert len(berth.logs("job", "quiet")) == 2_000_005

    template = manifests.template("process") | {"metadata": {"name": "counter", "namespace": "shop"}}
    berth.apply(template, manifests.actor("a", namespace="shop"))
    with pytest.raises(OverQuota, match='namespace "shop" allows 1 actors'):
        tenant.apply([manifests.actor("b", namespace="shop")])
    as_tenant = {"env": {"BERTH_TOKEN": token, "BERTH_SERVER": berth.api_url}}
    for command in (("usage",), ("get", "quota")):
        assert {"1/1", "ACTORS", "STORAGE"} <= set(berth.cli(*command, "-n", "shop", **as_tenant).stdout.split())
    [unlimited] = json.loads(berth.cli("usage", "-o", "json").stdout)["items"]
    assert (unlimited["namespace"], unlimited["storage"]["limitBytes"]) == ("default", None)


@pytest.mark.slow
@pytest.mark.gvisor
def test_an_actor_keeps_its_memory_when_it_gives_way_and_when_a_quota_puts_limits_on_it(berth):
    held = berth.actors("gvisor", "a", "b", workers=2)
    for actor in held:
        actor.count(2)
        assert berth.api("POST", f"/v1/actors/{actor.name}/keep-awake?seconds=2592000").status == 200
    limited = {"quota": [{"resources": {"cpu": {"nominal": "4"}, "memory": {"nominal": "4Gi"}}}]}
    berth.apply(
        manifests.document("Queue", "small", limited), manifests.document("Quota", "limits", {"queue": "small"})
    )
    template = manifests.template("process", pool="counter") | {"metadata": {"name": "counter", "namespace": "shop"}}
    berth.apply(template, manifests.actor("guest", namespace="shop"))

    berth.client.resume("guest", namespace="shop")

    eventually(lambda: sorted(each.state for each in held) == ["Pending", "Running"])
    berth.client.delete("actor", "guest", namespace="shop")
    assert [each.count() for each in held] == [3, 3]
    assert berth.client.usage()[0]["running"] == {"cpu": "2", "memory": "1Gi", "tasks": "2"}


def small_queue(memory):
    return manifests.document("Queue", "small", {"quota": [{"resources": {"memory": {"nominal": memory}}}]})


def test_apply_warns_of_what_is_stored_and_of_no_use(berth, tmp_path):
    alias = manifests.document("ServiceAlias", "app", {"selector": {"app": "none"}})
    quota = manifests.document("Quota", "limits", {"queue": "small"}, namespace="shop")
    (file := tmp_path / "all.yaml").write_text(yaml.safe_dump_all([alias, quota]))

    said = berth.cli("apply", "-f", file).stderr

    assert "warning: servicealias/app: No service has the labels" in said
    assert 'warning: quota/limits: Queue "small" does not exist' in said
    file.write_text(yaml.safe_dump_all([quota, small_queue("1Gi")]))
    assert "warning" not in berth.cli("apply", "-f", file).stderr


@pytest.mark.slow
@pytest.mark.gvisor
def test_a_built_in_sandbox_runs_under_a_small_quota_and_one_that_cannot_says_so(berth):
    berth.apply(small_queue("2Gi"), manifests.document("Quota", "limits", {"queue": "small"}))
    large = manifests.document("Actor", "large", {"template": "base", "limits": {"memory": "3Gi"}})
    berth.apply(manifests.document("Actor", "box", {"template": "base"}), large)

    assert berth.cli("actor", "exec", "box", "--", "echo", "here").stdout == "here\n"
    assert berth.client.usage()[0]["running"]["memory"] == "512Mi"
    with pytest.raises(BerthError, match=r'cannot start \(ExceedsQuota\).*"small" can have at most 2Gi'):
        berth.client.actors.get("large").exec(["true"])
