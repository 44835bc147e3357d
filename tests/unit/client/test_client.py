"""Finding the server, and turning its replies into values and errors."""

import ast
import inspect
import json
import socket
import subprocess
import sys
from itertools import islice
from pathlib import Path

import pytest

import berth
from berth.client import location
from berth.client.actors.actors import AsyncActors
from berth.client.actors.blocking import Actors
from berth.client.location import data_folder
from berth.model.errors import ERRORS_BY_CODE, Invalid, Unauthorized, Unavailable


@pytest.fixture
def client(api, connect):
    api.reply("GET /v1/status", {"ready": True})
    with connect() as client:
        yield client


@pytest.fixture
def dead_address():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{reserved.getsockname()[1]}"


def test_the_data_folder_is_berths_own_then_xdgs_then_the_homes(monkeypatch):
    for name, value in {"BERTH_DATA_DIR": "/a", "XDG_STATE_HOME": "/b", "HOME": "/c"}.items():
        monkeypatch.setenv(name, value)
    assert str(data_folder()) == "/a"
    monkeypatch.delenv("BERTH_DATA_DIR")
    assert str(data_folder()) == "/b/berth"
    monkeypatch.delenv("XDG_STATE_HOME")
    assert str(data_folder()) == "/c/.local/state/berth"


def test_a_local_server_is_reached_directly_with_its_admin_token(api, client, monkeypatch, dead_address):
    monkeypatch.setenv("http_proxy", dead_address)
    assert client.status() == {"ready": True}
    assert api.requests[0].token == "admin-secret"


def test_the_first_server_that_answers_is_used(api, client, monkeypatch, dead_address):
    monkeypatch.setenv("BERTH_SERVER", f"{dead_address}, {api.url}/")
    monkeypatch.setenv("BERTH_TOKEN", "mine")
    with berth.connect() as other:
        other.status()
    assert api.requests[0].token == "mine"


def test_the_admin_token_goes_to_no_other_server(api, dead_address):
    with pytest.raises(Unauthorized, match="BERTH_TOKEN is not set"):
        berth.connect(dead_address)


def test_no_server_is_a_clear_error(api, tmp_path, dead_address):
    with pytest.raises(Unavailable, match="No server answers at 127"):
        berth.connect(dead_address, "token").status()
    (tmp_path / "server.json").unlink()
    with pytest.raises(Unavailable, match="Start one with `berth up`"):
        berth.connect()


@pytest.mark.parametrize(("server", "token"), [("ftp://a", "t"), ("http://a:x", "t"), ("a", "t\r\nX: y")])
def test_a_bad_address_or_token_is_refused_before_connecting(server, token):
    with pytest.raises(Invalid):
        berth.connect(server, token)


@pytest.mark.parametrize("error", ERRORS_BY_CODE.values())
def test_a_refusal_is_raised_as_its_class(api, client, error):
    api.refuse("GET /v1/jobs/a", error("No."))
    with pytest.raises(error, match=r"No\.") as caught:
        client.get("job", "a")
    assert caught.type is error


def test_a_name_cannot_change_the_route(api, client):
    with pytest.raises(Invalid):
        client.delete("job", "../actors/a")
    with pytest.raises(Unavailable, match="not one of Berth's API"):
        client.get("node", "a/b?c")
    assert [request.route for request in api.requests] == ["GET /v1/nodes/a%2Fb%3Fc"]


def test_a_list_is_followed_past_an_empty_page_on_one_connection(api, client):
    for items, token in ((["a"], "1"), ([], "2"), (["b"], None)):
        api.reply("GET /v1/actors", {"items": items, "continue": token, "revision": 1})
    assert list(client.objects("actors")) == ["a", "b"]
    assert [request.query.get("continue") for request in api.requests] == [None, "1", "2"]
    assert len({request.client_port for request in api.requests}) == 1


def test_a_stream_is_split_at_lines_and_not_at_chunks(api, client):
    api.reply("GET /v1/events", [b'{"seq"', b': 1}\n\n{"seq": 2}\n', b"\n"])
    assert list(client.events()) == [{"seq": 1}, {"seq": 2}]


def test_a_stream_that_is_cut_off_does_not_pass_for_whole(api, client):
    api.reply("GET /v1/jobs/a/logs", [b"one", None])
    chunks = iter(client.logs("job", "a"))
    assert next(chunks) == b"one"
    with pytest.raises(Unavailable, match="broke the connection"):
        next(chunks)
    assert client.status() == {"ready": True}


def test_a_read_is_tried_again_after_a_cut_and_a_change_is_not(api, client):
    for route in ("GET /v1/jobs/a", "DELETE /v1/jobs/a"):
        api.reply(route, [b"{", None])
        api.reply(route, {"kind": "Job"})
    assert client.get("job", "a") == {"kind": "Job"}
    with pytest.raises(Unavailable, match="may have been made"):
        client.delete("job", "a")
    assert len(api.sent("DELETE /v1/jobs/a")) == 1


def test_the_retry_budget_has_an_end(api, connect):
    api.reply("GET /v1/jobs/a", [None])
    with connect(patience_s=0.05) as client, pytest.raises(Unavailable, match="broke the connection"):
        client.get("job", "a")
    assert len(api.requests) > 1


def test_a_local_server_is_followed_to_its_new_port(api, connect, tmp_path, dead_address):
    api.reply("GET /v1/status", {})
    (tmp_path / "server.json").write_text(json.dumps({"api": dead_address}))
    with connect() as client:
        (tmp_path / "server.json").write_text(json.dumps({"api": api.url}))
        assert client.status() == {}


def test_in_an_actor_the_token_of_the_latest_wake_is_used(api, connect, tmp_path, monkeypatch):
    api.reply("GET /v1/status", {})
    monkeypatch.setattr(location, "ACTOR_FOLDER", tmp_path)
    (tmp_path / "server.json").unlink()
    (tmp_path / "server").write_text(api.url + "\n")
    (tmp_path / "token").write_text("first\n")
    with connect() as client:
        client.status()
        (tmp_path / "token").write_text("second\n")
        client.status()
    assert [request.token for request in api.requests] == ["first", "second"]


def test_a_watch_with_no_revision_lists_and_then_outlasts_a_cut(api, client):
    api.reply("GET /v1/jobs", {"items": ["a"], "continue": None, "revision": 4})
    api.reply("GET /v1/watch/jobs", [b'{"object": "b", "revision": 5}\n', None])
    api.reply("GET /v1/watch/jobs", [b'{"object": "c", "revision": 6}\n'])
    assert [change["object"] for change in islice(client.watch("job"), 3)] == ["a", "b", "c"]
    assert [request.query["revision"] for request in api.sent("GET /v1/watch/jobs")] == ["4", "5"]


@pytest.mark.parametrize(
    "classes",
    [
        (berth.Client, berth.AsyncClient),
        (Actors, AsyncActors),
        (berth.Actor, berth.AsyncActor),
        (berth.Command, berth.AsyncCommand),
        (berth.Volume, berth.AsyncVolume),
    ],
)
def test_the_two_clients_have_the_same_methods(classes):
    blocking, asynchronous = (
        {
            name: str(inspect.signature(method)).replace("-> 'Async", "-> '")
            for name, method in inspect.getmembers(cls, inspect.isfunction)
            if name[0] != "_"
        }
        for cls in classes
    )
    assert blocking == asynchronous


def test_the_blocking_client_needs_only_the_light_parts_of_the_standard_library():
    code = "import sys, berth; [getattr(berth, name) for name in berth.__all__]; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not set(loaded) & {"aiohttp", "asyncio", "click", "msgspec"}


def test_both_clients_load_where_only_the_package_has_been_copied():
    code = "import berth; [getattr(berth, name) for name in berth.__all__]; berth.connect_async('a:1', 't').actors"
    subprocess.run([sys.executable, "-S", "-c", code], cwd=Path(berth.__file__).parents[1], check=True)


def test_type_checkers_are_shown_the_names_that_the_package_exports():
    nodes = ast.walk(ast.parse(inspect.getsource(berth)))
    assert sorted(node.asname for node in nodes if isinstance(node, ast.alias) and node.asname) == dir(berth)
