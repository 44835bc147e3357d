"""A watch that goes on through broken connections and restarts."""

import json
from itertools import chain, islice

import pytest

from berth.client import connect, watch
from berth.model.errors import Expired, Unavailable
from berth.model.names import Kind


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(watch, "RETRY_PAUSE_S", 0)


def job(name, state, seen="then"):
    return {"metadata": {"name": name, "namespace": "default"}, "status": {"state": state, "observedAt": seen}}


def lists(api, *items, revision=1):
    for _ in ("the revision", "the list"):
        api.reply("GET /v1/jobs", {"items": items, "continue": None, "revision": revision})


def change(revision, item):
    return json.dumps({"type": "CHANGED", "revision": revision, "object": item}).encode() + b"\n"


def first(count, **options):
    items = islice(chain.from_iterable(watch.ObjectWatcher(connect, Kind.JOB, **options)), count)
    return [
        f"{item['metadata']['name']} {'gone' if item.get('deleted') else item['status']['state']}" for item in items
    ]


def test_a_broken_watch_resumes_from_its_last_revision(api):
    lists(api, job("a", "Pending"))
    api.reply("GET /v1/watch/jobs", [change(5, job("a", "Running")), None])
    api.reply("GET /v1/watch/jobs", [change(6, job("a", "Running", seen="now")), change(7, job("a", "Failed"))])
    outages = []
    assert first(3, on_outage=outages.append) == ["a Pending", "a Running", "a Failed"]
    assert [request.query["revision"] for request in api.requests if "watch" in request.route] == ["1", "5"]
    assert len(outages) == 1


def test_after_a_restart_only_what_changed_meanwhile_is_told(api):
    lists(api, job("a", "Running"), job("b", "Running"), job("c", "Running"))
    api.reply("GET /v1/watch/jobs", [None])
    api.refuse("GET /v1/jobs", Unavailable("Starting."))
    api.reply("GET /v1/jobs", {"items": [], "continue": None, "revision": 90})
    api.refuse("GET /v1/watch/jobs", Expired("List again."))
    lists(api, job("a", "Running", seen="now"), job("b", "Failed"), revision=90)
    assert first(5)[3:] == ["b Failed", "c gone"]


def test_a_server_that_stays_away_ends_the_watch(api, monkeypatch):
    monkeypatch.setattr(watch, "MAX_OUTAGE_S", 0)
    lists(api)
    api.reply("GET /v1/watch/jobs", [None])
    api.refuse("GET /v1/jobs", Unavailable("Down."))
    with pytest.raises(Unavailable, match="Down"):
        first(1)


def test_a_server_that_was_never_there_is_not_waited_for(api):
    api.refuse("GET /v1/jobs", Unavailable("Down."))
    with pytest.raises(Unavailable):
        first(1)
    assert len(api.requests) == 1
