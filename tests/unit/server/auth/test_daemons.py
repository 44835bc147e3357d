"""The commands, as processes: joining, being refused, being deleted, and their options."""

import asyncio
import os
import sys
from contextlib import asynccontextmanager

import pytest

from berth.cli import run
from tests.unit.server.rig import until


@asynccontextmanager
async def agent(folder, *options, **variables):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("BERTH_")}
    process = await asyncio.create_subprocess_exec(
        *(sys.executable, "-m", "berth", "agent", "--router-port", "0", *options),
        env=inherited | {"BERTH_DATA_DIR": str(folder)} | variables,
        stderr=asyncio.subprocess.PIPE,
    )
    try:
        yield process
    finally:
        if process.returncode is None:
            process.terminate()
        await process.communicate()


async def ending(process):
    _, words = await process.communicate()
    return process.returncode, words.decode()


@pytest.mark.slow
async def test_a_node_from_its_first_start_to_its_deletion_and_back(rig, tmp_path):
    joining = {"BERTH_SERVER": rig.address, "BERTH_TOKEN": await rig.token("agent")}
    folder, nodes = tmp_path / "edge", rig.context.control.cluster.nodes
    await rig.joined("taken")

    def linked():
        return "edge" in nodes and nodes["edge"].link and nodes["edge"].record.info

    async with agent(folder, "--name", "taken", **joining) as refused:
        code, words = await ending(refused)
    assert (code, "belongs to another node" in words) == (1, True)

    async with agent(folder, "--name", "edge", "--taint", "slow", "--taint", "site=b", **joining):
        first = await until(linked)
    assert first.taints == {"slow": "", "site": "b"}
    await until(lambda: not linked())

    async with agent(folder) as remembering:
        assert (await until(linked)).peer == first.peer
        await rig.admin.delete("node", "edge")
        code, words = await ending(remembering)
    assert (code, 'Node "edge" was deleted' in words) == (1, True)
    assert not (folder / "node/credential.json").exists()

    async with agent(folder, **joining):
        await until(linked)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["agent"], "has not joined a cluster"),
        (["agent", "--label", "a b=c"], "not the name of a label"),
        (["agent", "--taint", "=x"], "--taint"),
        (["agent", "--advertise", "0.0.0.0"], "Nobody can connect"),
        (["server", "--host", "http://a:1"], "not a host"),
        (["server", "--tls-cert", __file__], "both --tls-cert and --tls-key"),
        (["server", "--snapshots", "ftp://bucket"], "file:///path"),
        (["token", "create", "--role", "editor", "--allow", "proces"], 'Did you mean "process"'),
    ],
)
def test_a_wrong_option_is_explained(arguments, words, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("BERTH_DATA_DIR", str(tmp_path))
    for name in ("BERTH_SERVER", "BERTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("logging.basicConfig", lambda **_: None)
    assert run(arguments) == 2
    assert words in capsys.readouterr().err
