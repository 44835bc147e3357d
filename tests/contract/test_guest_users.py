"""What a guest needs of gVisor for other users, attributes and watches: on its layer, and on a volume."""

import asyncio
import json

import pytest
from msgspec.structs import replace

from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from tests.contract.guest import passive
from tests.contract.test_sandbox_volumes import workspace

pytestmark = pytest.mark.gvisor

LAYER, VOLUME = PLACES = "/tmp/here", "/home/user/here"


async def test_a_user_has_their_own_rights_and_watches_and_attributes_last_through_a_suspend(gvisor):
    task = workspace("d1")
    guest = await passive(gvisor, **task)
    identity = "id -un; id -G; echo $HOME; grep CapEff /proc/self/status; echo reopened >/dev/stdout"
    theirs, roots = await asyncio.gather(guest.says(identity, user="user"), guest.says("id -un"))
    assert (theirs.split(), roots) == (["user", "1000", "/home/user", "CapEff:", "0" * 16, "reopened"], "root\n")
    assert await guest.says("sudo id -un; pwd", user="user", cwd="~") == "root\n/home/user\n"
    assert (await guest.run("test -O /dev/stdout", user="user", tty={"rows": 1, "cols": 9})).code == 0
    assert await guest.refusal("PUT", "/files", b"", path="/etc/new", user="user") == "Failed"
    await guest.call("PUT", "/files", b"", path="/etc/new/file", user="user", privileged="true")
    assert await guest.says("stat -c %U:%G /etc/new /etc/new/file") == "user:user\n" * 2

    ran = await guest.run("(setsid sh -c 'echo $$; exec sleep 600' &); sleep 600", user="user", timeout=0.5)
    await guest.says(f"while grep -qs '(sleep) [^Z]' /proc/{int(ran.out)}/stat; do :; done", timeout=10)

    watches, attributes = (
        [],
        {LAYER: {"by": "me"}, VOLUME: {"by": "me"} if find_runsc().is_at_least("20240730") else {}},
    )
    for place in PLACES:
        await guest.call("PUT", "/folders", path=f"{place}/below", user="user")
        watches.append((await guest.call("POST", "/watches", path=place, recursive="true", user="user"))["id"])
        write = {"path": f"{place}/a", "user": "user"}
        if not attributes[place]:
            assert await guest.refusal("PUT", "/files", b"a", **write, attributes='{"by": "me"}') == "Invalid"
        await guest.call("PUT", "/files", b"a", **write, attributes=json.dumps(attributes[place]))
        await guest.call("PUT", "/folders", path=f"{place}-gone")
        await guest.call("POST", "/watches", path=f"{place}-gone")
        await guest.call("DELETE", "/files", path=f"{place}-gone")
    snapshot = await gvisor.suspend(guest.attempt)
    guest = await passive(gvisor, snapshot, **task | {"disks": [replace(task["disks"][0], required=True)]})

    for place, watch in zip(PLACES, watches, strict=True):
        await guest.says("echo >below/b; mv a below/c", cwd=place, user="user")
        events = [f"{each['type']} {each['name']}" for each in (await guest.call("GET", f"/watches/{watch}"))["items"]]
        assert list(dict.fromkeys(events)) == [
            *("created a", "attributes a", "modified a"),
            *("created below/b", "modified below/b", "moved a", "created below/c"),
        ]
        entry = await guest.call("GET", "/entry", path=f"{place}/below/c")
        assert (entry["owner"], entry["attributes"]) == ("user", attributes[place])
    moved = await guest.call("POST", "/move", path=LAYER, to="~/moved/here", user="user")
    assert (moved["path"], moved["owner"]) == ("/home/user/moved/here", "user")
    assert (await guest.call("GET", "/entry", path=moved["path"] + "/below/c"))["attributes"] == attributes[VOLUME]
