"""Commands in an actor, against a server that cuts, refuses and lies."""

import asyncio
import threading
from types import SimpleNamespace

import pytest

import berth
from berth.client.actors import commands
from tests.unit.scripted_api import STARTED, exited, frame

START = "POST /v1/actors/box/commands"
OUTPUT = "GET /v1/actors/box/commands/ID/output"
WAIT = "GET /v1/actors/box/commands/ID/wait"
SIGNAL = "POST /v1/actors/box/commands/ID/signal"
STDIN = "POST /v1/actors/box/commands/ID/stdin"


@pytest.fixture
def held():
    """A reply that has this among its chunks is silent from there until the test ends."""
    ended = threading.Event()
    yield ended.wait
    ended.set()


def test_output_is_kept_as_bytes_and_as_text_however_it_is_split(api, box):
    whole = STARTED + frame("O", b"caf\xc3") + frame("K") + frame("E", b"\xff") + frame("O", b"\xa9\xe2") + exited(3)
    api.reply(START, [bytes([byte]) for byte in whole])
    heard = []
    result = box.exec("make", env={"A": "b"}, cwd="/w", timeout_s=5, on_stdout=heard.append)
    assert (result.exit_code, result.stdout_bytes, result.stderr_bytes) == (3, b"caf\xc3\xa9\xe2", b"\xff")
    assert heard == ["caf", "é", "\ufffd"]
    assert (result.stdout, result.stderr) == ("café\ufffd", "\ufffd")
    (request,) = api.requests
    asked = {"command": ["sh", "-c", "make"], "env": {"A": "b"}, "cwd": "/w", "timeout": 5, "background": False}
    assert asked.items() <= request.body.items()


def test_commands_share_one_connection(api, box):
    api.reply(START, [STARTED, exited()])
    box.exec(["true"]), box.exec(["true"])
    assert len({request.client_port for request in api.requests}) == 1


def test_only_the_end_of_long_output_is_kept(api, box):
    api.reply(START, [STARTED, frame("O", b"0123"), frame("L", {"bytes": 100}), frame("O", b"456"), exited()])
    result = box.exec(["x"], keep_bytes=5)
    assert (result.stdout, result.dropped_bytes) == ("23456", 102)


def test_check_raises_with_the_commands_last_words(api, box):
    api.reply(START, [STARTED, frame("E", b"no such target"), exited(2)])
    with pytest.raises(berth.CommandFailed, match=r"exited with 2(.|\n)*no such target") as caught:
        box.exec(["make"], check=True)
    assert caught.value.result.exit_code == 2


def test_after_a_cut_it_attaches_where_the_last_whole_frame_ended(api, box):
    api.reply(START, [STARTED, frame("O", b"ab"), frame("L", {"bytes": 3}), frame("O", b"cd")[:-1], None])
    api.refuse(OUTPUT, berth.Unavailable("It is being suspended."))
    api.reply(OUTPUT, [STARTED, frame("O", b"cd"), exited()])
    assert box.exec(["x"]).stdout == "abcd"
    assert [request.query["offset"] for request in api.sent(OUTPUT)] == ["5", "5"]


def test_a_start_that_is_cut_is_sent_again_under_the_same_id(api, box):
    api.reply(START, [None])
    api.reply(START, [STARTED, exited()])
    box.exec(["x"])
    first, second = api.requests
    assert first.body == second.body


def test_a_command_that_a_rollback_took_is_not_run_again(api, box):
    api.reply(START, [STARTED, None])
    api.refuse(OUTPUT, berth.NotFound("There is no command."))
    with pytest.raises(berth.NotFound):
        box.exec(["x"])
    assert len(api.sent(START)) == 1


def test_attaching_again_is_given_up_in_the_end(api, connect):
    api.reply(START, [STARTED, None])
    api.reply(OUTPUT, [STARTED, None])
    with connect(patience_s=0.05) as client, pytest.raises(berth.Unavailable):
        client.actors.named("box").exec(["x"])


@pytest.mark.parametrize("lie", [b"O\xff\xff\xff\xff", frame("X", b"[]"), frame("L", {"bytes": None})])
def test_a_sandbox_that_talks_nonsense_is_an_error(api, box, lie):
    api.reply(START, [STARTED, lie])
    with pytest.raises(berth.BerthError, match="makes no sense"):
        box.exec(["x"])


def test_stdin_is_sent_while_the_output_is_read(api, box):
    fed = threading.Event()
    api.reply(START, [STARTED, fed.wait, exited()])
    api.reply(STDIN, [fed.set, b"{}"])
    box.exec(["cat"], stdin=b"\xff" * 600_000)
    (request,) = api.sent(STDIN)
    assert (request.body, request.query["close"]) == (b"\xff" * 600_000, "true")


def test_a_command_whose_input_fails_is_killed_and_never_sees_its_end(api, box):
    def source():
        yield b"half"
        raise RuntimeError("The source broke.")

    killed = threading.Event()
    api.reply(START, [STARTED, killed.wait, exited(137)])
    api.reply(STDIN, {})
    api.reply(SIGNAL, [killed.set, b"{}"])
    with pytest.raises(RuntimeError, match="The source broke"):
        box.exec(["cat"], stdin=source())
    assert [request.query.get("close") for request in api.sent(STDIN)] == [None]


def test_leaving_a_stream_early_kills_its_command(api, box, held):
    api.reply(START, [STARTED, frame("E", b"one"), held])
    with box.stream(["x"]) as command:
        assert next(iter(command)) == berth.Output("stderr", b"one", "one")
    assert api.sent(SIGNAL)[0].query["name"] == "KILL"


def test_a_background_command_is_left_running_by_a_wait_that_times_out(api, box, held):
    api.reply(START, [STARTED])
    api.reply(WAIT, [frame("K"), held])
    api.reply(WAIT, [exited(4)])
    command = box.start(["x"], keep_awake=True)
    with pytest.raises(berth.TimedOut):
        command.wait(timeout_s=0.2)
    assert (command.wait(), command.pid, api.sent(SIGNAL)) == (4, 7, [])
    assert api.sent(START)[0].query["keepAwake"] == "true"


def test_an_id_cannot_change_the_route(box):
    with pytest.raises(berth.Invalid):
        box.attach("../../other")


async def test_cancelling_kills_the_command_and_takes_no_thread(api, held, monkeypatch):
    monkeypatch.setattr(asyncio.get_running_loop(), "run_in_executor", None)
    api.reply(START, [STARTED, frame("O", b"up"), held])
    heard = asyncio.Queue()
    async with berth.connect_async() as client:
        task = asyncio.create_task(client.actors.named("box").exec(["x"], on_stdout=heard.put))
        assert await heard.get() == "up"
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
    assert api.sent(SIGNAL)[0].query["name"] == "KILL"


async def test_the_blocking_client_works_under_a_running_loop_as_in_a_notebook(api):
    api.reply(START, [STARTED, frame("O", b"hi"), exited()])
    with berth.connect() as client:
        assert client.actors.named("box").exec(["x"]).stdout == "hi"


def test_a_fork_that_is_cut_is_not_asked_for_twice(api, box):
    api.reply("POST /v1/actors/box/fork", [None])
    with pytest.raises(berth.Unavailable):
        box.fork("twin")
    assert len(api.requests) == 1


def test_create_sends_only_what_was_chosen_and_may_find_one_that_exists(api, connect):
    api.refuse("POST /v1/apply", berth.Conflict("It exists."))
    api.reply("GET /v1/actors/box", {"metadata": {"name": "box", "namespace": "default"}})
    with connect() as client:
        with pytest.raises(berth.Conflict):
            client.actors.create("box", outbound=("10.0.0.0/8",), lifetime=600)
        assert client.actors.create("box", exist_ok=True).name == "box"
    assert api.requests[0].body["items"][0]["spec"] == {
        "template": "python",
        "outbound": ["10.0.0.0/8"],
        "lifetime": "600s",
    }


@pytest.mark.parametrize(
    ("router", "url"),
    [
        ("http://127.0.0.1:7401", "http://box.default.p8000.localhost:7401"),
        ("http://apps.example:7401", "https://box.default.p8000.apps.example:7401"),
    ],
)
def test_a_port_has_a_url(api, box, router, url):
    api.reply("POST /v1/actors/box/token", {"token": "secret", "router": router})
    assert box.url(8000) == url


def test_a_port_has_an_endpoint(api, box):
    api.reply("POST /v1/actors/box/token", {"token": "secret", "router": (router := "http://127.0.0.1:7401")})
    endpoint = box.endpoint(8000)
    assert endpoint == berth.Endpoint(router, {"Host": "box.default.p8000.localhost", "X-Berth-Token": "secret"})
    assert "secret" not in repr(endpoint)


def test_a_result_that_timed_out_goes_on_with_all_its_output(api, box, held, monkeypatch):
    api.reply(START, [STARTED])
    api.reply(OUTPUT, [STARTED, frame("O", b"caf\xc3"), frame("L", {"bytes": 5}), frame("E", b"012345"), held])
    api.reply(OUTPUT, [STARTED, frame("O", b"\xa9"), frame("E", b"6"), exited()])
    api.reply(OUTPUT, [STARTED, exited()])
    command, heard, errors = box.start(["x"]), [], []
    monkeypatch.setattr(commands, "time", SimpleNamespace(monotonic=lambda: 100 * len(errors)))
    with pytest.raises(berth.TimedOut):
        command.result(timeout_s=60, keep_bytes=5, on_stdout=heard.append, on_stderr=errors.append)
    result = command.result(keep_bytes=5, on_stdout=heard.append)
    assert (result.stdout, result.stderr, result.dropped_bytes, heard) == ("café", "23456", 7, ["caf", "é"])
    assert command.result() == result


@pytest.mark.parametrize("cut_at", [0, 3, 7])
def test_a_foreground_command_stays_attached_between_timeouts(api, box, cut_at):
    go_on, rest = threading.Event(), frame("O", b"later")
    api.reply(START, [STARTED + frame("O", b"early ") + rest[:cut_at], go_on.wait, rest[cut_at:], exited()])
    with box.stream(["x"]) as command:
        for timeout_s in (0.05, 0, 0.05):
            with pytest.raises(berth.TimedOut):
                command.result(timeout_s=timeout_s)
        go_on.set()
        assert command.result().stdout == "early later"
    assert len(api.requests) == 1


def test_stdin_is_sent_once_and_whole_across_timeouts(api, box):
    go_on, closed = threading.Event(), threading.Event()

    def source():
        yield b"a"
        go_on.wait()
        yield b"b"

    api.reply(START, [STARTED, closed.wait, exited()])
    for chunks in ([b"{}"], [b"{}"], [closed.set, b"{}"]):
        api.reply(STDIN, chunks)
    with box.stream(["cat"], stdin=True) as command:
        for _ in range(2):
            with pytest.raises(berth.TimedOut):
                command.result(stdin=source(), timeout_s=0.05)
        go_on.set()
        assert command.result().ok
    assert [(each.body, "close" in each.query) for each in api.sent(STDIN)] == [
        (b"a", False),
        (b"b", False),
        (None, True),
    ]


async def test_a_result_that_is_cancelled_goes_on_with_all_its_output(api, held):
    api.reply(START, [STARTED])
    api.reply(OUTPUT, [STARTED, frame("O", b"early "), held])
    api.reply(OUTPUT, [STARTED, frame("O", b"later"), exited()])
    async with berth.connect_async() as client:
        command, heard = await client.actors.named("box").start(["x"]), asyncio.Queue()
        first = asyncio.create_task(command.result(on_stdout=heard.put_nowait))
        await heard.get()
        first.cancel()
        await asyncio.wait([first])
        assert (await command.result()).stdout == "early later"
