"""Upgrades of gVisor, and nodes that have different releases of it."""

import hashlib
import platform
import re
import shlex
import shutil

import pytest

from berth.agent.runtimes.gvisor.releases.runsc import find_runsc, installed
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor

NEWER = "release-20990101.0"


def mirror_of(runsc, folder):
    """The arguments with which `berth setup` installs this release from a folder."""
    if not (number := re.fullmatch(r"release-(\d{8}\.\d+)", runsc.release)):
        pytest.skip(f"runsc {runsc.version} is no release")
    (place := folder / number[1] / platform.machine()).mkdir(parents=True)
    (place / "runsc").write_text(f'#!/bin/sh\nexec {shlex.quote(str(runsc.path))} "$@"\n')
    (place / "runsc.sha512").write_text(hashlib.sha512((place / "runsc").read_bytes()).hexdigest())
    return "--release", number[1], "--from", folder.as_uri()


def releases_of(cluster, node):
    return cluster.status("node", node.name)["releases"]["gvisor"]


@pytest.mark.slow
def test_an_actor_outlives_an_upgrade_and_without_its_release_waits_until_setup_adds_it(cluster, runsc, tmp_path):
    own, from_mirror = find_runsc().release, mirror_of(find_runsc(), tmp_path / "mirror")
    node = cluster.up(env=runsc.env | {"BERTH_LIB_DIR": tmp_path / "lib"})
    (a,) = cluster.actors("gvisor", "a")
    a.count(2)
    assert node.interrupt() == 0

    with runsc.before("--version", f"echo runsc version {NEWER}; exit"):
        node.start()
        assert a.count() == 3
        assert releases_of(cluster, node) == {"current": NEWER, "others": [own], "risks": {}, "mend": None}
        a.suspend()
        shutil.rmtree(node.node_folder / "gvisor/runsc")
        eventually(lambda: not releases_of(cluster, node)["others"])

        counting = cluster.meanwhile(a.count)
        a.wait("Pending")
        assert f"berth setup {' '.join(from_mirror[:2])}" in a.status["message"]
        node.run("setup", *from_mirror)

        assert counting.result() == 4
        assert (a.status["rollbacks"], a.status["snapshot"]["release"]) == (0, own)


@pytest.mark.slow
def test_an_old_release_is_shown_with_its_risks_and_its_actors_move_only_to_a_node_that_has_it(cluster, tmp_path):
    old, new = next((each for each in installed() if each.date == "20240729"), None), find_runsc()
    if not (old and new.restores_epoll_soundly):
        pytest.skip("needs the 2024 release installed, and a current one in use")
    cluster.server()
    first = cluster.agent("first", env={"BERTH_RUNSC": old.path})
    (a,) = cluster.actors("gvisor", "a")
    a.count(2)
    upgraded = cluster.agent("upgraded", env={"BERTH_RUNSC": new.path})
    fresh = cluster.agent("fresh", env={"BERTH_RUNSC": new.path, "BERTH_LIB_DIR": tmp_path / "lib"})

    assert "gvisor:epoll+age" in cluster.cli("get", "nodes").stdout
    assert re.search("restores epoll wrongly.*BERTH_RUNSC", cluster.cli("why", "node", "first").stdout, re.DOTALL)
    assert (releases_of(cluster, fresh)["others"], releases_of(cluster, upgraded)["others"]) == ([], [old.release])

    cluster.cli("node", "drain", first.name)

    assert a.via(fresh).count() == 3
    assert (a.node, a.status["rollbacks"]) == (upgraded, 0)
