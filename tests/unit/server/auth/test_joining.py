"""How a node gets its credential, what that is good for, and how it ends."""

import asyncio

import pytest
from aiohttp import WSMsgType

from berth.agent.link import http
from berth.agent.machine.events import LinkClosed, NodeRemoved
from berth.model.attempts import Address
from berth.model.errors import Conflict, Forbidden, Unauthorized
from berth.model.link.calls import Release, TunnelOpened
from berth.model.link.messages import Rejected
from berth.model.names import Key, Kind
from tests.unit.server.rig import until


def was_dismissed(node):
    return any(isinstance(event, NodeRemoved) for event in node.told)


async def test_a_node_needs_its_join_token_only_once(rig):
    made = await rig.admin.create_token("agent")
    first = await rig.node("a", made["token"]).welcomed()
    await first.stop()
    await rig.admin.revoke_token(made["id"])
    await rig.start()
    await rig.node("a").welcomed()
    assert {path.name: path.stat().st_mode & 0o777 for path in first.folder.iterdir()} == {
        "credential.json": 0o600,
        "certificate.pem": 0o600,
    }


async def test_a_node_is_advertised_at_its_end_of_the_link(rig):
    await rig.joined("a")
    assert rig.context.control.cluster.nodes["a"].record.info.peer == Address("127.0.0.1", 4000)


async def test_a_node_joins_once_its_server_comes_up(rig, caplog):
    token = await rig.token("agent")
    await rig.stop()
    node = rig.node("a", token)
    await until(lambda: "keeps trying" in caplog.text)
    await rig.start()
    assert (await node.welcomed()).credentials.held


async def test_a_name_that_is_taken_is_refused_and_its_holder_is_untouched(rig):
    first = await rig.joined("a")
    with pytest.raises(Conflict, match='The name "A" belongs to another node'):
        await rig.joined("A", installation="bb")
    assert not any(isinstance(event, LinkClosed) for event in first.told)


async def test_a_credential_is_good_for_its_own_node_only(rig):
    node = rig.node("a", await rig.token("agent"), claiming={"name": "b"})
    assert "another node's" in (await until(lambda: node.heard(Rejected)))[0].message
    assert not rig.context.control.cluster.nodes
    with pytest.raises(Forbidden, match="no join token"):
        await rig.node("b", node.credentials.held.token).welcomed()
    with pytest.raises(Forbidden):
        await rig.user(node.credentials.held.token).status()


async def test_only_a_nodes_credential_opens_a_link_or_gets_a_certificate(rig):
    node, caller = await rig.joined("a"), http.ServerClient()
    server = node.uplink.server
    for token in (rig.admin_token, await rig.token("agent")):
        with pytest.raises(Forbidden, match="node's own credential"):
            await caller.open_socket(server, token, "/v1/link")
        async with caller.request(server, token, "POST", "/v1/certificate") as reply:
            assert reply.status == 403
    await caller.close()
    async with node.uplink.request("POST", "/v1/certificate", json={"publicKey": "?"}) as reply:
        assert "not a P-256 public key" in await reply.text()


async def test_a_wrong_join_token_ends_the_agent(rig):
    with pytest.raises(Forbidden, match="needs the role agent"):
        await rig.node("a", await rig.token("editor")).welcomed()
    with pytest.raises(Unauthorized, match="does not know this token"):
        await rig.node("a", "x" + rig.admin_token).welcomed()


async def test_versions_that_cannot_work_together_say_so(rig, monkeypatch):
    monkeypatch.setitem(http._VERSIONS, "protocol", "999")
    with pytest.raises(Conflict, match="Upgrade the server"):
        await rig.joined("a")


async def test_a_deleted_node_is_told_so_however_long_it_was_away(rig):
    present, absent = await rig.joined("a"), await rig.joined("b")
    await absent.stop()
    for name in ("a", "B"):
        await rig.context.tokens.mark_node_deleted(name)
    await present.running
    await rig.start()
    returned = rig.node("b", await rig.token("agent"))
    await returned.running
    assert was_dismissed(present)
    assert was_dismissed(returned)


async def test_a_deleted_node_loses_its_idle_tunnels(rig, monkeypatch):
    node, tunnels, sockets = await rig.joined("a"), rig.context.tunnels, []

    async def call_back(_node, order, _answer):
        sockets.append(asyncio.create_task(node.uplink.open_tunnel(order.ticket)))
        return TunnelOpened()

    monkeypatch.setattr(tunnels, "_ask", call_back)
    monkeypatch.setattr("berth.model.link.calls.TUNNEL_IDLE_S", 3600)
    monkeypatch.setattr(node.uplink._client, "close", lambda: asyncio.sleep(0))  # It would hang up by itself.
    async with tunnels.open("a", Key.of(Kind.ACTOR, "x"), b"") as tunnel:
        tunnel.release = Release(keep_guest=False)
    socket = await sockets[0]
    assert (await socket.receive_json())["type"] == "Release"
    await socket.send_json({"type": "Released"})
    await until(lambda: tunnels.idle)

    await rig.context.tokens.mark_node_deleted("a")
    await until(lambda: not tunnels.idle)
    assert (await socket.receive()).type in (WSMsgType.CLOSED, WSMsgType.ERROR)
    await node.uplink._client._session.close()


async def test_an_empty_database_dismisses_nobody(rig, tmp_path, caplog):
    node = await rig.joined("a")
    await rig.start(database=tmp_path / "empty.db")
    await until(lambda: "does not know this node's credential" in caplog.text)
    await rig.start(database=None)
    await node.welcomed(times=2)
    assert not was_dismissed(node)


async def test_a_join_token_of_another_cluster_costs_a_node_nothing(rig, tmp_path):
    node, cluster = await rig.joined("a"), rig.context.control.cluster.identity.cluster
    await node.stop()
    await rig.start(folder=tmp_path / "another")
    strayed = rig.node("a", await rig.token("agent"), cluster=cluster)
    with pytest.raises(Conflict, match="belongs to another cluster"):
        await strayed.welcomed()
    assert strayed.credentials.held == node.credentials.held


async def test_a_node_whose_credential_is_revoked_comes_back_with_a_join_token(rig):
    node = await rig.joined("a")
    [credential] = [token for token in await rig.admin.tokens() if token["node"] == "a"]
    await rig.admin.revoke_token(credential["id"])
    await node.welcomed(times=2)
    assert credential["id"] not in node.credentials.held.token


async def test_a_node_with_no_link_says_why_in_plain_words(rig, caplog):
    node = await rig.joined("a")
    await rig.stop()
    await until(lambda: any("(Connection refused)" in message for message in caplog.messages))
    assert (node.running.done(), "SSLContext" in caplog.text) == (False, False)
