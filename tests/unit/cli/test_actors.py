"""`berth actor`, and the tools of `berth mcp`, against a scripted server."""

import os
import sys

import pytest
from mcp import Client, StdioServerParameters

from berth.cli import run
from berth.mcp.tools import FILE_BYTES, OUTPUT_CHARS
from berth.model.errors import NotFound
from tests.unit.scripted_api import STARTED, exited, frame

BOX = "/v1/actors/box"


def test_exec_passes_bytes_and_the_exit_code_through(api, capfdbinary):
    api.reply(f"POST {BOX}/commands", [STARTED, frame("O", b"\xff\0"), frame("E", b"\xfe"), exited(42)])
    assert run(["actor", "exec", "box", "-e", "A=b=c", "-w", "/w", "--timeout", "1m", "--", "ls", "-l"]) == 42
    assert tuple(capfdbinary.readouterr()) == (b"\xff\0", b"\xfe")
    assert {"command": ["ls", "-l"], "env": {"A": "b=c"}, "cwd": "/w", "timeout": 60}.items() <= api.requests[
        0
    ].body.items()


def test_a_detached_command_prints_its_id(api, berth):
    api.reply(f"POST {BOX}/commands", [STARTED])
    code, out, _ = berth("actor", "exec", "-d", "box", "--", "serve")
    assert (code, out, len(api.requests)) == (0, api.requests[0].body["id"] + "\n", 1)


def test_a_rollback_says_how_to_undo_it(api, berth):
    api.reply(f"POST {BOX}/rollback", {})
    code, _, err = berth("actor", "rollback", "box", "clean", "-n", "team")
    assert (code, "`berth actor resume box -n team --previous` undoes this, until" in err) == (0, True)


def test_a_files_name_cannot_steer_the_terminal(api, berth):
    item = {"name": "\x1b[2J\udcff", "type": "link", "size": 1, "mode": 0o777, "modified": 1e30, "target": "\n"}
    api.reply(f"GET {BOX}/folders", {"items": [item], "continue": None})
    assert berth("actor", "ls", "box:/")[1].splitlines()[1].endswith(r"\x1b[2J\udcff -> \n")


@pytest.mark.parametrize(("exists", "path"), [(True, "/d/a.txt"), (False, "/d")])
def test_a_copy_goes_inside_a_folder_that_exists(api, berth, tmp_path, exists, path):
    (tmp_path / "a.txt").write_text("a")
    if exists:
        api.reply(f"GET {BOX}/folders", {"items": [], "continue": None})
    else:
        api.refuse(f"GET {BOX}/folders", NotFound("No /d."))
    api.reply(f"PUT {BOX}/files", {})
    assert berth("actor", "cp", str(tmp_path / "a.txt"), "box:/d")[0] == 0
    assert (api.requests[-1].query["path"], api.requests[-1].body) == (path, b"a")


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("cp a b", "NAME:PATH"),
        ("cp ./absent box:/a/", "Cannot read absent"),
        ("rm box", "berth delete actor box"),
        ("exec box --keep-awake -- true", "goes with -d"),
        ("exec box -e A -- true", "NAME=VALUE"),
        ("keep-awake box soon", "not a duration"),
        ("snapshot box --delete", "Which snapshot?"),
    ],
)
def test_bad_input_is_refused_with_advice(api, berth, words, advice):
    code, _, err = berth("actor", *words.split())
    assert (code, advice in err, api.requests) == (2, True, [])


async def test_the_tools_answers_are_bounded_and_their_errors_are_readable(api):
    api.reply(
        f"POST {BOX}/commands",
        [STARTED, frame("O", b"first"), *[frame("O", b"." * 9999)] * 50, frame("O", b"last"), exited(1)],
    )
    api.reply(f"GET {BOX}/files/range", [b"a" + "é".encode() * FILE_BYTES])
    api.refuse(f"POST {BOX}/fork", NotFound("There is no box."))
    server = StdioServerParameters(command=sys.executable, args=["-m", "berth", "mcp"], env=dict(os.environ))
    async with Client(server) as client:
        ran = (await client.call_tool("exec", {"sandbox": "box", "command": "x"})).structured_content
        read = (await client.call_tool("read_file", {"sandbox": "box", "path": "a"})).structured_content
        forked = await client.call_tool("fork_sandbox", {"sandbox": "box"})
    assert (ran["exit_code"], ran["truncated"], ran["stdout"][:5], ran["stdout"][-4:]) == (1, True, "first", "last")
    assert len(ran["stdout"]) < OUTPUT_CHARS + 50
    assert (read["encoding"], read["next_offset"]) == ("utf-8", FILE_BYTES - 1)
    assert (forked.is_error, "There is no box." in forked.content[0].text) == (True, True)
