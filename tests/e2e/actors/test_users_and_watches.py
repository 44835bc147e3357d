"""A sandbox's other users, its watches and its usage, through the SDK and the command line."""

import pytest

import berth as sdk
from tests.e2e.harness.waiting import eventually

pytestmark = [pytest.mark.gvisor, pytest.mark.shares_berth]

BUSY = "import time; held = b'x' * (100 << 20); sum(range(10**7)); print(flush=True); time.sleep(600)"


@pytest.mark.slow
def test_a_user_works_under_a_watch_and_usage_is_told_without_a_wake(berth):
    box = berth.client.actors.create()
    assert berth.cli("actor", "exec", "-u", "user", box.name, "--", "id", "-un").stdout == "user\n"
    with pytest.raises(sdk.BerthError, match="Permission denied"):
        box.write_file("/app/theirs", "", user="user")
    idle = box.usage()

    with box.watch("~", recursive=True, user="user") as changes:
        box.write_file("~/a/big", bytes(8 << 20), user="user")
        next(iter(box.start(["python3", "-c", BUSY])))
        busy = box.usage()
        assert busy.memory_bytes - idle.memory_bytes > 90 << 20
        assert busy.disk_bytes - idle.disk_bytes >= 8 << 20
        assert (busy.cpu_seconds > idle.cpu_seconds, busy.memory_limit_bytes) == (True, 4 << 30)
        assert ("modified", "a/big") in [(each.type, each.name) for each in changes.poll()]

        box.suspend()
        eventually(lambda: not box.usage().awake)
        assert (box.usage().disk_bytes > 0, box.info().state) == (True, "Suspended")

        box.move("~/a/big", "~/moved", user="user")
        assert [(each.type, each.path) for each in changes.poll()] == [("moved", "~/a/big"), ("created", "~/moved")]
    assert box.stat("/home/user/moved").owner == "user"
    assert [each.name for each in box.list_files("/home", depth=2) if "/." not in each.name][:3] == [
        "user",
        "user/a",
        "user/moved",
    ]
