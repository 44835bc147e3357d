import json
import os
import select
from http.client import HTTPResponse

import pytest

from berth.guest.output import KEPT_BYTES, MAX_PIECES, Output, Reader
from tests.e2e.harness.waiting import eventually
from tests.guest_calls import frames, gather

TERMINAL = {"rows": 24, "cols": 80}


def test_a_command_has_its_environment_folder_streams_and_exit_code(guest):
    (guest.work / "below").mkdir()
    ran = guest.run(r"echo $KEPT $NEW ${PWD##*/}; cat; printf '\377\0' >&2; exit 3", env={"NEW": "new"}, cwd="below")
    assert (ran.out, ran.err, ran.code) == (b"kept new below\n", b"\xff\0", 3)
    assert guest.run("kill $$").code == 143
    assert guest.run("ls /proc/$$/fd").out == b"0\n1\n2\n"


@pytest.mark.parametrize(
    "prelude", ["pass", "import os; os.posix_spawn = lambda *_, **__: exec('raise NotImplementedError')"]
)
def test_what_cannot_be_run_says_so(new_guest, prelude):
    guest = new_guest(prelude)
    (guest.work / "text").touch()
    for command, options, code in ((["nothing"], {}, 127), (["./text"], {}, 126), (["true"], {"cwd": "gone"}, 126)):
        ran = guest.run(command, **options)
        assert (ran.code, options.get("cwd", command[0]).encode() in ran.err) == (code, True)
    assert guest.run("stty size </dev/tty; test -t 0", tty=TERMINAL).out == b"24 80\r\n"


def test_bad_requests_are_refused(guest):
    good = {"id": "a", "command": ["true"]}
    faults = [{"id": "a/b"}, {"command": []}, {"command": ["\0"]}, {"command": [1]}, {"env": {"A=": ""}}]
    faults += [{"timeout": -1}, {"timeout": float("nan")}, {"tty": {"rows": 1}}, {"stdin": "yes"}, {"cwd": "\ud800"}]
    for body in (b"{", b"[]", b" " * (2 << 20), *(json.dumps(good | fault) for fault in faults)):
        assert guest.refusal("POST", "/commands", body) == "Invalid"
    guest.run(["true"], id="a")
    assert guest.refusal("POST", "/commands", json.dumps(good | {"command": ["false"]})) == "Conflict"
    assert guest.refusal("GET", "/commands/b/wait") == guest.refusal("GET", "/other") == "NotFound"
    assert guest.refusal("GET", "/commands/a/output", offset=1) == "Invalid"
    assert guest.refusal("POST", "/commands/a/signal", name="NOPE") == "Invalid"
    assert guest.refusal("POST", "/commands/a/stdin", b"x") == "Conflict"
    assert guest.refusal("POST", "/commands/a/resize", rows=1, cols=1) == "Conflict"
    for nonsense in (b"what\r\n", b"PUT /files?path=a HTTP/1.1\r\nContent-Length: -1\r\n\r\n", b"x" * 50_000):
        with guest.connect() as connection:
            connection.sendall(nonsense)
            assert connection.recv(12) == b"HTTP/1.1 400"


def test_a_retry_attaches_and_does_not_run_it_again(guest):
    first, second = (guest.run("echo x >>count; cat count", id="once") for _ in range(2))
    assert (first, first.out) == (second, b"x\n")
    assert guest.output("once", offset=1).out == b"\n"


def test_the_exit_comes_though_a_child_holds_the_pipes_and_the_child_works_on(guest):
    os.mkfifo(guest.work / "go")
    assert guest.run("(read x <go; head -c 1000000 /dev/zero && echo done >go) & echo left").out == b"left\n"
    assert guest.run("echo >go; until grep done go; do :; done").out == b"done\n"


def test_what_a_child_writes_after_the_exit_is_kept_for_a_later_reader(guest):
    os.mkfifo(guest.work / "go")
    assert guest.run("(read x <go; echo late >&2) & echo early", id="a").out == b"early\n"
    guest.run("echo >go")
    assert eventually(lambda: guest.output("a").err) == b"late\n"


def test_a_reader_gets_the_exit_though_a_child_never_stops_writing(guest):
    assert guest.run("yes & kill $$", id="a").code == guest.output("a").code == 143
    assert guest.peak_bytes < 40 << 20


def test_the_exit_waits_for_a_child_that_passes_the_output_on(guest):
    result = guest.run(["bash", "-c", "exec > >(cat >log; cat log); echo important; exit 3"])
    assert (result.out, result.code) == (b"important\n", 3)


def test_what_was_written_while_nobody_was_attached_goes_to_the_next_reader(guest):
    guest.run("echo unseen", id="b", background=True)
    guest.wait("b")
    for expected in (b"unseen\n", b""):
        with guest.open("GET", "/commands/b/output", unread="true") as response:
            assert gather(frames(response)).out == expected


def test_input_is_streamed_and_what_is_not_read_is_dropped(guest):
    with guest.start(["wc", "-c"], id="wc", stdin=True) as stream:
        guest.feed("wc", iter([b"x" * 100_000] * 30))
        guest.feed("wc", b"end", close=True)
        assert gather(stream).out == b"3000003\n"
    guest.run(["head", "-c1"], id="head", stdin=True, background=True)
    assert guest.feed("head", b"x" * 1_000_000, close=True) == {}


def test_a_signal_reaches_the_whole_group(guest):
    guest.run("trap : TERM; (echo ready; exec sleep 600); echo child $?", id="a", background=True)
    guest.output("a", until=b"ready")
    assert guest.commands()["a"]["running"]
    guest.call("POST", "/commands/a/signal", name="TERM")
    assert guest.output("a").out == b"ready\nchild 143\n"


def test_a_reader_loses_nothing_in_bounded_memory_and_a_latecomer_is_told_what_was_lost(guest):
    total = 100_000_000
    with guest.start(["head", "-c", str(total), "/dev/zero"], id="a") as stream:
        assert guest.commands()["a"]["running"]
        assert sum(len(value) for kind, value in stream if kind == "O") == total
    late = guest.output("a", offset=5)
    assert (late.lost, len(late.out), late.code) == (total - KEPT_BYTES - 5, KEPT_BYTES, 0)
    assert guest.peak_bytes < 40 << 20


def test_an_abandoned_command_is_killed_but_not_one_that_is_watched_or_in_the_background(new_guest):
    guest = new_guest("import guest.commands as c; c.ABANDONED_S, c.TICK_S, c.KEEP_ALIVE_S = 0.5, 0.05, 0.05")
    guest.run(["sleep", "600"], id="background", background=True)
    with guest.start(["sleep", "600"], id="watched") as watched:
        with guest.start(["sleep", "600"], id="abandoned") as stream:
            handle = os.pidfd_open(next(stream)[1]["pid"])
        assert select.select([handle], [], [], 60)[0]
        os.close(handle)
        with guest.open("GET", "/commands/abandoned/wait") as response:
            assert list(frames(response))[-1] == ("X", {"exitCode": 137, "timedOut": False, "signal": 9})
        assert [next(watched)[0] for _ in range(2)] == ["S", "K"]
        assert [name for name, item in guest.commands().items() if item["running"]] == ["background", "watched"]


def test_commands_and_their_output_are_bounded(new_guest):
    guest = new_guest("import guest.commands as c; c.MAX_RUNNING, c.MAX_FINISHED, c.MAX_FINISHED_BYTES = 1, 2, 6")
    for name in "abc":
        guest.run("echo 123", id=name)
    assert (list(guest.commands()), guest.output("b").lost, guest.output("c").out) == (["b", "c"], 2, b"123\n")
    guest.run(["sleep", "600"], background=True)
    assert guest.refusal("POST", "/commands", json.dumps({"id": "d", "command": ["true"]})) == "Conflict"


def test_tiny_writes_to_each_stream_in_turn_are_bounded_too():
    output = Output()
    output.readers.append(reader := Reader(0))
    while not output.full:
        output.append(b"OE"[output.end % 2 :][:1], b"x")
    assert (output.start, output.end) == (0, MAX_PIECES + 1)
    assert len(output.take(reader)) == 6 * output.end
    assert not output.full


def test_a_connection_takes_another_request_only_if_asked_to_and_after_an_echo(guest):
    def ask(connection, target, header):
        connection.sendall(b"GET %b HTTP/1.1\r\nConnection: %b\r\n\r\n" % (target, header))
        (response := HTTPResponse(connection)).begin()
        with response:
            return response.status, response.getheader("Connection"), bool(response.read())

    with guest.connect() as connection:
        for target, status in ((b"/commands", 200), (b"/other", 404)):
            assert ask(connection, target, b"keep-alive") == (status, "keep-alive", True)
            connection.sendall(b"\n")
            assert connection.recv(9) == b"\n"
        assert ask(connection, b"/commands", b"close") == (200, "close", True)
        assert connection.recv(9) == b""


def test_a_connection_is_closed_if_its_request_was_left_unread_or_it_idles(new_guest):
    guest = new_guest("import guest.wire; guest.wire.KEEP_ALIVE_S = 0.01")
    for body, header in ((b"1\r\n\r\nx", b"close"), (b"0\r\n\r\n", b"keep-alive")):
        with guest.connect() as connection, connection.makefile("rb") as replies:
            connection.sendall(b"PUT /other HTTP/1.1\r\nConnection: keep-alive\r\nContent-Length: " + body)
            assert b"Connection: %b\r\n" % header in replies.read()


def test_a_warm_up_leaves_no_command_behind(guest):
    assert b'"exitCode": 0' in guest.call("POST", "/warm-up", json.dumps({"id": "a", "command": ["true"]}))
    assert guest.commands() == {}
    assert guest.run("echo again", id="a").out == b"again\n"


def test_a_command_is_found_by_its_pid_and_followed_from_what_is_unread(guest):
    with guest.start("echo early; exec cat", stdin=True, background=True, follow=True, labels={"a": "b"}) as stream:
        pid = gather(stream, until=b"early\n").pid
    assert [item["labels"] for item in guest.commands().values()] == [{"a": "b"}]
    with guest.open("GET", f"/commands/@{pid}/output", unread="true") as response:
        stream = frames(response)
        assert next(stream)[1]["offset"] == len("early\n")
        guest.feed(f"@{pid}", b"late")
        assert gather(stream, until=b"late").out == b"late"
        guest.call("POST", f"/commands/@{pid}/signal", name="TERM")
        assert list(stream) == [("X", {"exitCode": 143, "timedOut": False, "signal": 15})]
    assert guest.refusal("POST", f"/commands/@{pid}/signal") == "NotFound"
    assert guest.wait(f"@{pid}").code == 143


def test_a_time_limit_can_spare_the_children(guest):
    os.mkfifo(guest.work / "go")
    assert guest.run("(read x <go; echo alive >go) & exec sleep 600", timeout=0.2, spareChildren=True).timed_out
    assert guest.run("echo >go; until grep alive go; do :; done", timeout=60).out == b"alive\n"
