"""A record is one harmless line in either format, whatever it holds."""

import asyncio
import json
import logging
import socket
import sys

import pytest
import uvloop
from hypothesis import example, given, seed, settings
from hypothesis import strategies as st

from berth.model.names import Key, Kind
from berth.server.auth.derived_tokens import ActorTokens
from berth.system import logs
from berth.system.logs import MAX_TEXT_CHARS, JsonLines, TextLines, about


def record(text, logger="berth.server", exc_info=None, **extra):
    return logging.getLogger(logger).makeRecord(logger, logging.INFO, "", 0, "%s", (text,), exc_info, extra=extra)


@seed(0)
@settings(max_examples=50, deadline=None, database=None)
@given(st.text(st.characters()))
@example('\n2030-01-01T00:00:00.000Z ERROR forged\r\x1b[2J\x9b\x7f\u2028\u202e\ud800", "level": "error')
def test_no_text_forges_a_line_or_steers_a_terminal(text):
    try:
        raise ValueError(text)
    except ValueError:
        made = record(text, exc_info=sys.exc_info(), **about(by=text))
    as_text, as_json = TextLines().format(made), JsonLines().format(made)
    assert (as_text.isprintable(), as_json.isprintable()) == (True, True)
    assert " traceback=Traceback" in as_text
    assert json.loads(as_json)["level"] == "info"
    assert json.dumps(text) in as_json


def test_a_line_has_the_fields_that_apply():
    made = record("It ran.", "berth.agent.host", **about(Key.of(Kind.JOB, "j", "team"), attempt="01A", phase=None))
    made.created = 86400.25
    assert json.loads(JsonLines("n1").format(made)) == {
        "time": "1970-01-02T00:00:00.250Z",
        "level": "info",
        "logger": "berth.agent.host",
        "message": "It ran.",
        "kind": "Job",
        "namespace": "team",
        "name": "j",
        "attempt": "01A",
        "node": "n1",
    }
    assert TextLines().format(made).endswith("Z INFO It ran. kind=Job namespace=team name=j attempt=01A")
    assert "node" not in json.loads(JsonLines("n1").format(record("Of the server beside it.")))
    assert len(JsonLines().format(record("x" * 10**6))) < MAX_TEXT_CHARS + 200


@pytest.mark.parametrize("lines", [TextLines(), JsonLines()])
def test_a_token_that_a_library_quotes_is_hidden(lines):
    secret, of_actor = "5e" * 24, ActorTokens(b"key").token("uid")
    quoted = f"Bad header: Bearer berth_0123456789ab_{secret}.pin berth_task_{'0A' * 13}_{secret} {of_actor}"
    quoted += f" e2b_0123456789ab{secret}"
    line = lines.format(record(quoted, "aiohttp.server", (ValueError, ValueError(quoted), None)))
    assert (secret in line, of_actor in line, "berth_0123456789ab_(hidden)" in line) == (False, False, True)


def test_a_write_to_a_closed_connection_is_logged_only_if_berth_made_it(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("asyncio"), "filters", [logs._is_worth_logging])

    async def write_too_late():
        loop, (near, far) = asyncio.get_running_loop(), socket.socketpair()
        with far:
            _, writer = await asyncio.open_connection(sock=near)
            writer.close()
            await writer.wait_closed()

        def ours():
            writer.transport.write(b"late")

        loop.call_soon(writer.transport.write, b"late")
        loop.call_soon(ours)
        await asyncio.sleep(0)

    uvloop.run(write_too_late())
    (told,) = caplog.records
    assert ("ours" in told.getMessage(), "the handler is closed" in str(told.exc_info[1])) == (True, True)
