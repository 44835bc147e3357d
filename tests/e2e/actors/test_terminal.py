"""What a real task writes, and what its spec holds, reaches the terminal as text."""

import pytest

from berth.cli import run
from tests.e2e.harness import manifests

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b\r\u202e"


@pytest.mark.shares_berth
def test_no_table_or_description_passes_an_escape(berth, capsys, monkeypatch):
    berth.apply(manifests.job("rude", 'echo "said$SAID"; exit 1', env={"SAID": HOSTILE}))
    berth.wait("job", "rude", "Failed")
    monkeypatch.setenv("BERTH_DATA_DIR", str(berth.node.folder))
    for name in ("BERTH_SERVER", "BERTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    commands = ["get jobs -o wide", "get jobs -o yaml", "get jobs -o json", "events", "events -o json"]
    commands += [f"{verb} job rude" for verb in ("describe", "describe -o yaml", "why", "wait --for Succeeded")]

    for command in commands:
        run(command.split())
        printed = "".join(capsys.readouterr())
        assert "said" in printed, command
        assert printed.replace("\n", "").isprintable(), command
