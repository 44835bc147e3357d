"""Decides what becomes of the tests that need gVisor or Podman, on a machine that cannot run it."""

import os
import platform
from functools import cache

import pytest

collect_ignore = ["vm"]  # Only when it is named, as by `make test-vm`.

pytest.register_assert_rewrite("tests.e2e.harness", "tests.programs.driver", "tests.programs.ledger")


@cache
def findings():
    from berth.agent.runtimes.doctor import examine  # Most tests never need it.

    return examine()


def pytest_runtest_setup(item):
    for runtime in ("gvisor", "podman"):
        if not item.get_closest_marker(runtime) or not (reason := getattr(findings(), f"why_not_{runtime}")):
            continue
        system = (platform.system(), platform.machine())
        if os.environ.get("CI") and os.geteuid() == 0 and system == ("Linux", "x86_64"):
            pytest.fail(f"The {runtime} runtime must be tested on this machine. {reason}", pytrace=False)
        pytest.skip(reason)
