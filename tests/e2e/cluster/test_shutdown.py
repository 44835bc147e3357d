"""What systemd runs as the machine shuts down. `tests/vm` has the real reboot."""

import subprocess

import pytest

from berth.agent.shutdown import stop_script
from tests.e2e.harness.waiting import PATIENCE_S


@pytest.mark.gvisor
def test_the_stop_action_saves_the_actors_of_a_berth_that_is_no_longer_running(berth):
    (actor,) = berth.actors("gvisor", "counter")
    actor.count(7)
    berth.node.kill()

    subprocess.run(["sh", "-c", stop_script(berth.node.folder)], env={}, check=True, timeout=3 * PATIENCE_S)

    assert berth.node.leftovers() == []
    berth.node.start()
    assert actor.ask()["inMemory"] == 8


def test_the_stop_action_leaves_alone_a_folder_that_is_gone(tmp_path):
    done = subprocess.run(["sh", "-c", stop_script(tmp_path / "it's gone")], capture_output=True, check=True)
    assert (done.stdout, done.stderr) == (b"", b"")
