"""Actors with volumes, as a user of the SDK meets them."""

import pytest

from tests.e2e.actors.test_forks import template
from tests.e2e.harness.actors import Actor
from tests.e2e.harness.machine import kill_each

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]


def crash(cluster, box):
    kill_each(cluster.node.processes(Actor(cluster, box.name).attempt))
    cluster.wait("actor", box.name, "Suspended")


@pytest.mark.slow
def test_a_sandboxs_folders_survive_a_crash_and_follow_its_forks_and_rollbacks(berth):
    def seen(box):
        return box.exec("cat note ~/note /home/user/note /etc/note").stdout.split()

    def write(word):
        box.exec(f"for folder in . ~ /home/user /etc; do echo {word} >$folder/note; done; sync", check=True)

    box = berth.client.actors.create("box")
    write("early")
    box.snapshot("early")
    write("late")
    twins = [berth.meanwhile(box.fork, name) for name in ("twin", "triplet")]
    assert [seen(each.result()) for each in twins] == [["late"] * 4] * 2

    box.rollback("early")
    assert seen(box.fork("young")) == ["early"] * 4
    box.resume(source="previous")
    assert seen(box) == ["late"] * 4

    write("last")
    crash(berth, box)
    assert seen(box) in (["last"] * 3 + ["late"], ["last"] * 4)  # It may have been saved just before.
    box.suspend(durable=True)
    assert box.info().raw["status"]["volumes"][0]["unsavedSince"] is None
    box.resume(source="fresh")
    assert seen(box) == ["last"] * 3


def test_a_crash_never_takes_a_durable_folder_back(berth):
    def add_rows(count):
        script = (
            "import sqlite3; db = sqlite3.connect('/data/db', isolation_level=None); "
            "db.execute('create table if not exists t (n)'); "
            f"[db.execute('insert into t values (1)') for _ in range({count})]; "
            "print(*db.execute('select count(*) from t').fetchone())"
        )
        return int(box.exec(["python3", "-c", script], check=True).stdout)

    template(berth, "desk", durable="/data")
    box = berth.client.actors.create("box", template="desk")
    add_rows(5)
    box.suspend()
    add_rows(100)

    crash(berth, box)

    assert (add_rows(0), box.info().raw["status"]["rollbacks"]) == (105, 0)
