"""Logs by namespace, in a real folder."""

import os
import shutil

import pytest

from berth.agent.host import NodeHome
from berth.agent.storage import log_budget, logs
from berth.agent.storage.log_budget import LogBudget

MIB = 2**20


@pytest.fixture
def home(tmp_path):
    (tmp_path / "logs").mkdir()
    return NodeHome("aa", tmp_path)


def write(home, attempt, mebibytes, at=None):
    with home.log(attempt).open("ab") as file:
        file.write(b"line\n" * (mebibytes * MIB // 5 - 1) + b"last\n")
    if at:
        os.utime(home.log(attempt), (at, at))


def kept(home, attempt):
    return round(home.log(attempt).stat().st_blocks * 512 / MIB, 1)


def test_the_oldest_logs_go_first_even_after_a_restart_and_no_other_namespace_loses_any(home):
    budget = LogBudget(home)
    for at, (attempt, namespace) in enumerate({"other": "lab", "old": "shop", "new": "shop"}.items(), 1):
        write(home, attempt, 2, at)
        budget.note_ended(attempt, namespace)
    write(home, "live", 3)
    budget.tend({"live": "shop"}, {})
    assert {namespace: round(size / MIB) for namespace, size in budget.used.items()} == {"lab": 2, "shop": 7}

    (budget := LogBudget(home)).tend({"live": "shop"}, {"shop": 5 * MIB})

    assert [kept(home, each) for each in ("other", "old", "new", "live")] == [2, 0, 1, 3]
    assert logs.last_output(home.log("new")).endswith("last")
    for attempt in ("other", "old", "new", "live"):
        budget.remove(attempt)
    budget.tend({}, {})
    assert (budget.used, list(home.logs.iterdir())) == ({}, [])


def test_with_no_quota_logs_keep_to_a_part_of_the_disk_and_the_greatest_user_pays(home, monkeypatch):
    monkeypatch.setattr(log_budget, "DISK_PART", 6 * MIB / shutil.disk_usage(home.logs).total)
    running = {"quiet": "lab"} | {f"loud{index}": "shop" for index in range(4)}
    for attempt in running:
        write(home, attempt, 1 if attempt == "quiet" else 3)

    (budget := LogBudget(home)).tend(running, {})

    assert [kept(home, each) for each in running] == [1] * 5
    assert sum(budget.used.values()) <= 6 * MIB
    assert all(logs.last_output(home.log(each)).endswith("last") for each in running)


def test_a_replica_that_its_node_starts_again_is_counted_once(home):
    write(home, "replica", 1)
    (budget := LogBudget(home)).note_ended("replica", "shop")
    budget.tend({}, {})

    for _ in range(2):
        budget.tend({"replica": "shop"}, {})
        assert round(budget.used["shop"] / MIB) == 1
