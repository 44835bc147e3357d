"""Each of E2B's clients does a whole job against a server that is off loopback, and so speaks only TLS."""

import sys
from pathlib import Path

import pytest

from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.e2b import E2b
from tests.e2e.harness.network import USER, Network

JOBS = Path(__file__).with_name("jobs")


@pytest.mark.gvisor
def test_each_client_does_a_whole_job_over_tls(tmp_path):
    with Network(), Cluster(tmp_path) as berth:
        berth.up("--host", USER, env={"XDG_CACHE_HOME": tmp_path / "cache"})
        e2b = E2b(berth)
        assert e2b.variables["E2B_API_URL"].startswith(f"https://{USER}:")

        report = ["paused False", "42 numbers", "user 3", "True True"]
        assert e2b.run(sys.executable, JOBS / "report.py").splitlines() == report
        assert e2b.old_python(JOBS / "report.py").splitlines() == report
        assert e2b.node(JOBS / "report.js").splitlines() == ["paused false", "42 6 python", "user 3", "true"]
