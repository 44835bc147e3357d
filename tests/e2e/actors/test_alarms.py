"""Alarms, as a user and an actor's own program set them."""

import pytest

from berth.model.errors import Invalid
from tests.e2e.harness.actors import Actor, fetch
from tests.e2e.harness.machine import address_of
from tests.e2e.harness.manifests import document
from tests.e2e.harness.waiting import eventually

PROGRAM = """
import http.server, json, os, pathlib, urllib.request

def alarms(method, query=""):
    url = pathlib.Path(os.environ["BERTH_ACTOR_FILE"]).with_name("alarms").read_text()
    return json.load(urllib.request.urlopen(urllib.request.Request(url + query, method=method)))

class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        heard = pathlib.Path("heard")
        if self.path == "/set":
            alarms("POST", "?in=1h&name=unwanted")
            alarms("DELETE", "?name=unwanted")
            alarms("POST", "?in=1s&path=/tick&name=own")
        elif self.path == "/tick":
            with heard.open("a") as file:
                print(self.headers["X-Berth-Alarm"], file=file)
        self.send_response(500 if self.path == "/broken" else 200)
        self.end_headers()
        listed = [each["name"] for each in alarms("GET")["items"]]
        self.wfile.write(json.dumps([heard.read_text().split() if heard.exists() else [], listed]).encode())

http.server.ThreadingHTTPServer(("", int(os.environ["PORT"])), Handler).serve_forever()
"""


def clock(cluster, runtime):
    task = {"runtime": runtime, "command": ["python3", "-S", "clock.py"], "files": {"clock.py": PROGRAM}}
    cluster.apply(document("ActorTemplate", "clock", {"task": task, "warm": 0}))
    return cluster.client.actors.create("a", template="clock"), Actor(cluster, "a")


@pytest.mark.shares_berth
def test_an_actor_is_woken_by_its_own_alarm_and_by_a_users(berth, runtime):
    box, actor = clock(berth, runtime)
    berth.cli("actor", "wake-in", "a", "0s")
    eventually(lambda: box.info().state == "Running" and not box.info().alarms)

    assert actor.request(path="/set").json == [[], ["own"]]
    box.suspend()
    eventually(lambda: not box.info().alarms)
    assert actor.request().json == [["own"], []]

    box.wake_in(0, path="/broken", name="hopeless")
    eventually(lambda: box.info().alarms["hopeless"].failures)
    assert "answered POST /broken with 500" in berth.cli("actor", "alarms", "a").stdout
    berth.cli("actor", "alarms", "a", "--cancel", "hopeless")
    assert box.info().alarms == {}
    with pytest.raises(Invalid, match="not a URL's path"):
        box.wake_in("1s", path="/a b")


@pytest.mark.slow
def test_alarms_outlast_a_kill_and_only_an_actors_own_url_sets_them(berth):
    box, actor = clock(berth, "process")
    url = box.exec('cat "$(dirname "$BERTH_ACTOR_FILE")/alarms"', check=True).stdout
    address, path = address_of(url), "/" + url.rpartition("/")[2]
    assert fetch(address, "POST", f"{path}0?in=1s").status == 404
    assert fetch(address, "POST", f"{path}?in=soon").status == 400
    box.wake_in(1, path="/tick", name="before")

    berth.node.kill()
    berth.node.start()
    assert fetch(address, "POST", f"{path}?in=0s&path=/tick&name=after").status == 200

    eventually(lambda: not berth.status("actor", "a")["alarms"])
    assert set(actor.request().json[0]) == {"before", "after"}
