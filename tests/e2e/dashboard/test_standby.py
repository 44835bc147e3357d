"""The dashboard of a server elsewhere: over TLS, and through a standby."""

import pytest
from playwright.sync_api import expect

from berth.client.location import local_address
from tests.e2e.dashboard.browser import CHROMIUM, Tab, chromium
from tests.e2e.harness import manifests
from tests.e2e.harness.cluster import Cluster
from tests.servers import postgres


@pytest.mark.slow
@pytest.mark.skipif(not CHROMIUM, reason="there is no `chromium` on PATH")
def test_a_page_opened_at_a_standby_stays_signed_in_through_a_take_over(tmp_path):
    with postgres() as database, Cluster(tmp_path) as cluster, chromium() as browser:
        flags = ("--database", database.new_database(), "--snapshots", tmp_path / "snapshots")
        keys = {"BERTH_KEY_PASSPHRASE": "only for tests"}
        leader, standby = (cluster.server(*flags, name=name, env=keys) for name in ("leader", "standby"))
        cluster.apply(manifests.job("patient", "true"))
        origin = local_address(standby.folder).replace("http:", "https:")
        shown = cluster.cli("ui", "--print", env={"BERTH_SERVER": origin, "BERTH_TOKEN": cluster.token("editor")})
        assert "ca.crt" in shown.stderr
        tab = Tab(browser.new_context(ignore_https_errors=True), origin)
        tab.page.goto(shown.stdout.strip())
        expect(tab.card("Waiting")).to_contain_text("patient")

        tab.expects_refusals = True
        leader.kill()
        expect(tab.main).to_contain_text("Not live")
        expect(tab.main.get_by_text("Live", exact=True)).to_be_visible()
        tab.go("jobs").button("Delete patient").click()
        tab.confirm("Delete")
        expect(tab.main).to_contain_text("No jobs yet")
        assert tab.faults == []
