"""`berth ui`, against a scripted server and a stand-in for the browser."""

import socket
from pathlib import Path

import pytest


@pytest.fixture(autouse=True)
def _no_screen(api, monkeypatch):
    api.reply("POST /v1/sign-in-codes", {"code": "once", "expiresInSeconds": 120})
    for name in ("BROWSER", "DISPLAY", "WAYLAND_DISPLAY"):
        monkeypatch.delenv(name, raising=False)


@pytest.mark.parametrize(
    ("arguments", "fragment"),
    [
        ((), "/?code=once"),
        (("svc", "-n", "Shop"), "/services?ns=shop&code=once"),
        (("job/train",), "/jobs/default/train?code=once"),
        (("node", "n1"), "/nodes/n1?code=once"),
    ],
)
def test_with_no_browser_the_link_is_printed_alone(api, berth, arguments, fragment):
    assert berth("ui", *arguments) == (0, f"{api.url}/ui/#{fragment}\n", "The link signs in once, within 2m.\n")


@pytest.mark.parametrize(("exit_code", "printed"), [(0, False), (3, True)])
def test_the_browser_gets_the_code_and_never_the_token(api, berth, monkeypatch, tmp_path, exit_code, printed):
    (browser := tmp_path / "browser").write_text(f'#!/bin/sh\n(echo "$@"; env) >"$0.saw"; exit {exit_code}\n')
    browser.chmod(0o700)
    monkeypatch.setattr("berth.cli.commands.cluster.ui.OPENER_WAIT_S", 60)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("BROWSER", str(browser))
    monkeypatch.setenv("BERTH_TOKEN", "lasting-secret")

    berth("ui", "--print")
    assert not (tmp_path / "browser.saw").exists()
    assert ("code=once" in berth("ui")[1]) == printed
    saw = (tmp_path / "browser.saw").read_text()
    page = Path(saw.partition("\n")[0].removeprefix("file://"))
    assert (f"url={api.url}/ui/#/?code=once" in page.read_text(), page.stat().st_mode & 0o777) == (True, 0o600)
    assert ("lasting-secret" in saw, "code=once" in saw) == (False, False)


def test_the_link_leads_to_the_server_that_answered(api, berth, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("BERTH_SERVER", f"http://127.0.0.1:{closed.getsockname()[1]},{api.url}")
        monkeypatch.setenv("BERTH_TOKEN", "secret")
        assert berth("ui")[1].startswith(api.url)
