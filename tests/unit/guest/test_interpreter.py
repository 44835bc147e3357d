"""Real kernels under a real guest, outside any sandbox."""

import itertools
import json
import os
import random
import socket
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from berth.guest.interpreter import executions, zmtp
from tests.e2e.harness.waiting import eventually
from tests.unit.guest.conftest import Running

PATH = f"{Path(sys.executable).parent}:/usr/bin:/bin"
HASTY = "import guest.interpreter.executions as e; e.GRACE_S = 0.5; e.ABANDONED_S = 0.5; e.MAX_TEXT_BYTES = 1 << 20"
AWKWARD = "a 'b' \"c\" $d \\ \n é" + "x" * 1200
_ids = itertools.count()


class Kernels(Running):
    @contextmanager
    def begin(self, code, **fields):
        with self.open("POST", "/executions", json.dumps({"id": f"e{next(_ids)}", "code": code, **fields})) as got:
            assert got.status == 200, got.read()
            yield (json.loads(line) for line in got if line.strip())

    def execute(self, code, **fields):
        with self.begin(code, **fields) as events:
            return Told(events)

    def context(self, **fields):
        return self.call("POST", "/contexts", json.dumps({"id": f"k{next(_ids)}", **fields}))["id"]


class Told:
    def __init__(self, events):
        events = list(events)
        self.out, self.err = ("".join(e["text"] for e in events if e["type"] == it) for it in ("stdout", "stderr"))
        self.results = [each["data"] for each in events if each["type"] == "result"]
        self.text = self.results[-1]["text/plain"] if self.results else None
        self.error = next((each for each in events if each["type"] == "error"), {"name": None})
        self.end = events[-1]
        assert self.end["type"] == "end"


@pytest.fixture(scope="module")
def kernels(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kernels")
    guest = Kernels(folder, sys.executable, HASTY, {"PATH": PATH, "HOME": str(folder), "KEPT": "kept"})
    yield guest
    guest.end()


def test_values_come_in_each_format_that_they_have(kernels):
    told = kernels.execute(
        "import datetime; print('a'); display(1); {'n': [float('nan')], 'd': datetime.date(2020, 1, 2)}"
    )

    assert (told.out, told.results[0]) == ("a\n", {"text/plain": "1"})
    assert told.results[1]["application/json"] == {"n": [None], "d": "2020-01-02"}
    assert "application/json" not in kernels.execute("[object()]").results[0]
    assert "Return the number of items" in kernels.execute("len?").text


def test_a_variable_of_the_setup_follows_its_latest_value(kernels):
    context = kernels.context(env={"TOKEN": "first"})
    for token in ("old", "new"):
        told = kernels.execute("import os; os.environ['TOKEN']", context=context, setup={"env": {"TOKEN": token}})
        assert told.text == repr(token)


def test_an_error_has_a_plain_traceback_and_stops_no_later_code(kernels):
    error = kernels.execute("kept = 5; 1 / 0").error

    assert (error["name"], error["value"]) == ("ZeroDivisionError", "division by zero")
    assert "1 / 0" in error["traceback"]
    assert "\x1b" not in error["traceback"]
    assert kernels.execute("kept").text == "5"
    assert kernels.execute("input()").error["name"] == "StdinNotImplementedError"


def test_what_programs_write_belongs_to_the_cell_that_ran_them(kernels):
    code = "import os, subprocess, sys; subprocess.run('printf é', shell=True, stdout=sys.stdout); os.write(2, b'%d');"
    forked = (
        "import multiprocessing as m; p = m.get_context('fork').Process(target=print, args='c'); p.start(); p.join()"
    )

    for number in range(30):
        told = kernels.execute(code % number)
        assert (told.out, told.err) == ("é", str(number))
    assert kernels.execute(forked).out == "c\n"
    assert kernels.execute("raise Exception('x' * 10**6)").error["value"] == "x" * 10**6


def test_a_request_that_is_sent_again_runs_nothing_again(kernels):
    kernels.execute("runs = 0")
    first, second = (kernels.execute("runs += 1; print(runs)", id="twice") for _ in range(2))

    assert first.out == second.out == "1\n"
    assert kernels.call("GET", "/executions/twice", offset=2).count(b"\n") == 1


@pytest.mark.parametrize(
    ("language", "printing"),
    [
        ("python", "import os; print(*(os.environ.get(name, '-') for name in ('A', 'KEPT')), sep='|')"),
        ("js", "console.log(`${process.env.A ?? '-'}|${process.env.KEPT}`)"),
        ("bash", 'printf "%s|%s\\n" "${A--}" "$KEPT"'),
    ],
)
def test_variables_for_one_execution_stay_text_and_do_not_outlast_it(kernels, language, printing):
    def printed(**fields):
        return kernels.execute(printing, language=language, **fields).out.replace("\r", "").strip()

    assert printed(env={"A": AWKWARD, "KEPT": "other"}) == f"{AWKWARD}|other"
    assert printed() == "-|kept"


@pytest.mark.parametrize(
    ("language", "keep", "endless", "recall"),
    [
        ("python", "x = 7", "while True: pass", "print(x)"),
        ("js", "let x = 7", "while (true);", "console.log(x)"),
        ("js", "let x = 7", "await new Promise(() => {})", "console.log(x)"),
        ("bash", "x=7", "sleep 600", "echo $x"),
    ],
)
def test_a_timeout_interrupts_the_code_and_keeps_its_variables(kernels, language, keep, endless, recall):
    kernels.execute(keep, language=language)

    told = kernels.execute(endless, language=language, timeout=0.1)

    assert told.end["timedOut"]
    assert told.error["name"]
    assert kernels.execute(recall, language=language).out.strip() == "7"


def test_code_that_nobody_follows_is_interrupted(kernels):
    with kernels.begin("import time; print(flush=True); time.sleep(600)") as events:
        next(events)

    assert kernels.execute("1").text == "1"


def test_javascript_has_imports_await_and_errors(kernels):
    (kernels.work / "own.mjs").write_text("export default 3; export const four = 4")
    code = "const t = `\nimport x from 'y'`\n  import three, { four as f } from './own.mjs'; import * as os from 'os'\n"

    told = kernels.execute(code + "({t, sum: await Promise.resolve(three + f), eol: os.EOL})", language="javascript")

    assert told.error == {"name": None}
    assert told.results[0]["application/json"] == {"t": "\nimport x from 'y'", "sum": 7, "eol": "\n"}
    assert kernels.execute("null.x", language="js").error["name"] == "TypeError"
    assert kernels.execute("let let", language="js").error["name"] == "SyntaxError"
    assert kernels.execute("require('path').sep && (await import('path')).sep", language="js").text == "'/'"


def test_output_is_bounded_and_the_kernel_lives_on(kernels):
    told = kernels.execute(f"print('é' * {1 << 20}, flush=True); print('after'); raise KeyError")

    assert 0 < len(told.out) < 1 << 20
    assert set(told.out) == {"é"}
    assert (told.end["truncated"], told.error["name"]) == (True, "KeyError")

    told = kernels.execute(f"display({{'text/plain': 'x' * {executions.MAX_LINE_BYTES}}}, raw=True); 2")
    assert (told.end["truncated"], told.results) == (True, [{"text/plain": "2"}])


def test_a_context_through_stubborn_code_a_restart_a_death_and_its_removal(kernels):
    (kernels.work / "sub").mkdir()
    own = {"context": kernels.context(cwd="sub", env={"MINE": "yes"})}
    where = "import os; print(os.getcwd(), os.environ['MINE'], 'x' in globals()); x = 1"
    fresh = f"{kernels.work}/sub yes False\n"
    assert kernels.execute(where, **own).out == fresh

    stubborn = "import signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); print(flush=True); time.sleep(600)"
    with kernels.begin(stubborn, id="stubborn", **own) as events:
        next(each for each in events if each["type"] == "stdout")
        kernels.call("POST", "/executions/stubborn/interrupt")
        assert Told(events).error["name"] == "StillRunning"
    assert kernels.execute("1", timeout=0.05, **own).error["name"] == "NotRun"
    assert "code in a python kernel" in kernels.call("GET", "/work")["work"]

    kernels.call("POST", f"/contexts/{own['context']}/restart")
    assert kernels.execute(where, **own).out == fresh
    assert "exited with 3" in kernels.execute("os._exit(3)", **own).error["value"]

    pid = int(kernels.execute("import os; x = 1; os.getpid()", **own).text)
    os.kill(pid, 9)
    eventually(lambda: not Path(f"/proc/{pid}").exists())
    told = kernels.execute(where + "; os.getpid()", **own)
    assert (told.out, "killed by signal 9. Its variables are lost" in told.err) == (fresh, True)

    kernels.call("DELETE", f"/contexts/{own['context']}")
    eventually(lambda: not Path(f"/proc/{told.text}").exists())
    assert kernels.refusal("POST", "/executions", json.dumps({"id": "late", "code": "1", **own})) == "NotFound"


def test_an_installed_kernelspec_runs_with_signed_messages(kernels):
    spec = {"argv": [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"], "language": "Snake"}
    (folder := kernels.work.parent / ".local/share/jupyter/kernels/other").mkdir(parents=True)
    (folder / "kernel.json").write_text(json.dumps(spec | {"env": {"FROM": "spec"}, "interrupt_mode": "message"}))

    assert kernels.execute("import os; os.environ['FROM']", language="snake").text == "'spec'"
    with_env = {"id": "env", "code": "1", "language": "snake", "env": {"A": "b"}}
    assert kernels.refusal("POST", "/executions", json.dumps(with_env)) == "Invalid"
    assert kernels.execute("while True: pass", language="snake", timeout=0.1).error["name"] == "KeyboardInterrupt"


def test_idle_kernels_are_not_work_but_what_commands_leave_behind_is(kernels):
    kernels.execute("1", language="bash")
    eventually(lambda: kernels.call("GET", "/work") == {"work": ""})

    pid = kernels.execute("import subprocess; child = subprocess.Popen(['sleep', '600']); child.pid").text
    eventually(lambda: kernels.call("GET", "/work") == {"work": f"sleep (pid {pid})"})

    kernels.execute("child.kill()")
    eventually(lambda: kernels.call("GET", "/work") == {"work": ""})


@pytest.mark.parametrize(
    "fields",
    [
        {"code": None},
        {"id": "a/b"},
        {"language": "cobol"},
        {"language": "../../etc"},
        {"language": "python", "context": "python"},
        {"env": {"A=B": "c"}},
        {"env": {"A": 1}},
        {"env": {"A": "\0"}},
        {"timeout": -1},
        {"setup": 3},
    ],
)
def test_a_bad_request_is_refused(kernels, fields):
    assert kernels.refusal("POST", "/executions", json.dumps({"id": "bad", "code": "1"} | fields)) == "Invalid"


def test_a_sandbox_without_the_packages_is_told_what_it_needs(guest):
    (guest.work / "python3").write_text(f'#!/bin/sh\nexec {sys.executable} -S "$@"\n')
    (guest.work / "python3").chmod(0o755)

    for language, needed in {"python": "ipykernel", "bash": "bash_kernel", "js": "`node`"}.items():
        body = {"id": "k", "language": language, "env": {"PATH": str(guest.work)}}
        with guest.open("POST", "/contexts", json.dumps(body)) as response:
            assert (response.status, needed in json.load(response)["message"]) == (409, True)
    assert guest.call("GET", "/contexts")["items"] == []


@pytest.mark.parametrize("seed", range(20))
def test_messages_are_read_alike_however_they_are_cut(seed, monkeypatch):
    chance = random.Random(seed)
    monkeypatch.setattr(zmtp, "MAX_MESSAGE_BYTES", 2000)
    monkeypatch.setattr(zmtp, "BLOCK_BYTES", chance.choice([1, 7, 300, 5000]))
    sizes = [[chance.choice([0, 1, 255, 256, 2001]) for _ in range(chance.randint(1, 4))] for _ in range(6)]
    messages = [[chance.randbytes(size) for size in each] for each in sizes]
    left, right = socket.socketpair()
    with left, right:
        sender, receiver, received = zmtp.Channel(left, b"DEALER"), zmtp.Channel(right, b"DEALER"), []
        for message in messages:
            sender.send(*message)
        while len(received) < len(messages):
            received += receiver.receive()

    assert receiver.is_open
    assert received == [[frame if len(frame) <= 2000 else b"" for frame in each] for each in messages]
