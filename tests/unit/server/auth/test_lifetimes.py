"""How tokens end: by expiry, with a node's deletion, and at a restore. And what a join token cannot do."""

import asyncio
import shutil
from datetime import datetime, timedelta

import pytest
from cryptography import x509

from berth.agent.link.credentials import Credentials
from berth.model.api.access import node_hostname
from berth.model.errors import Conflict, Forbidden, Invalid, Unauthorized, Unavailable
from berth.model.link.messages import Rejected
from berth.model.names import HOSTNAME_LABEL
from berth.net.addresses import ServerAddress
from berth.server.auth import tokens
from berth.server.backup.restore import restore
from tests.unit.server.rig import until


@pytest.fixture
def pass_time(monkeypatch):
    now = tokens.epoch_now
    monkeypatch.setattr(tokens, "EXPIRY_CHECK_S", 0.01)
    return lambda seconds: monkeypatch.setattr(tokens, "epoch_now", lambda: now() + seconds)


async def shown(rig, **wanted):
    return [each for each in await rig.admin.tokens() if wanted.items() <= each.items()]


def lifetime(token):
    ends = token["expiresAt"] and datetime.fromisoformat(token["expiresAt"])
    return ends and round((ends - datetime.fromisoformat(token["createdAt"])) / timedelta(hours=1))


def certified_names(node):
    certificate = x509.load_pem_x509_certificate((node.folder / "certificate.pem").read_bytes())
    return {name.value for name in certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value}


async def test_only_a_join_token_expires_by_default_and_no_token_outlives_its_maker(rig):
    await rig.joined("a")
    await rig.token("agent", name="pods", ttl="never")
    await rig.user(await rig.token("admin", name="visitor", ttl="2h")).create_token("viewer", name="heir", ttl="never")

    lifetimes = {each["name"]: lifetime(each) for each in await rig.admin.tokens()}
    assert lifetimes == {"admin": None, None: 24, "node/a": None, "pods": None, "visitor": 2, "heir": 2}
    for wrong in ("0s", "soon", ""):
        with pytest.raises(Invalid):
            await rig.token("viewer", ttl=wrong)


async def test_an_expired_token_loses_its_streams_and_is_collected(rig, pass_time):
    made, known = await rig.admin.create_token("viewer", ttl="1h"), rig.context.tokens
    reader, writer = await asyncio.open_connection("127.0.0.1", rig.port)
    writer.write(
        f"GET /v1/events?watch=true HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {made['token']}\r\n\r\n".encode()
    )
    assert b" 200 " in await reader.readuntil(b"\r\n\r\n")

    pass_time(3601)
    with pytest.raises(Unauthorized, match="has expired"):
        known.authenticate(made["token"])
    assert known.with_id(made["id"]) is None
    await asyncio.wait_for(reader.read(), 10)
    writer.close()
    await until(lambda: len(known._by_digest) == 1)
    pass_time(0)
    await rig.start()
    assert not await shown(rig, id=made["id"])


async def test_a_token_is_reused_only_while_half_of_its_time_is_left(rig, pass_time):
    first = await rig.token("viewer", ttl="2h", reuse=True)
    assert await rig.token("viewer", ttl="2h", reuse=True) == first != await rig.token("viewer", reuse=True)
    pass_time(3700)
    assert await rig.token("viewer", ttl="2h", reuse=True) != first


async def test_a_limited_join_token_decides_a_nodes_name_labels_and_taints(rig):
    token = await rig.token("agent", join={"node": "edge-*", "labels": {"zone": "edge"}, "taints": {"edge": ""}})
    with pytest.raises(Forbidden, match=r'for the name "edge-\*"'):
        await rig.node("vault", token).welcomed()
    for index, labels in enumerate([{"zone": "core"}, {"secrets": "yes"}, {HOSTNAME_LABEL: "vault"}]):
        node = rig.node(f"edge-{index}", token, claiming={"labels": labels})
        assert "did not give it the label" in (await until(lambda node=node: node.heard(Rejected)))[0].message
        await node.stop()

    await rig.node("edge-a", token, claiming={"taints": {"edge": "tolerated", "own": ""}}).welcomed()
    (info,) = (node.record.info for node in rig.context.control.cluster.nodes.values())
    assert (info.labels, info.taints) == ({HOSTNAME_LABEL: "edge-a", "zone": "edge"}, {"edge": "", "own": ""})


async def test_a_join_token_does_not_take_over_a_node_whose_installation_it_knows(rig):
    node = await rig.joined("a")
    await node.stop()
    shutil.rmtree(node.folder)
    with pytest.raises(Conflict, match="cannot take over"):
        await rig.joined("a")

    await rig.admin.revoke_token((await shown(rig, node="a"))[0]["id"])
    await rig.joined("a")


async def test_every_node_hears_that_a_deleted_nodes_certificate_is_revoked(rig):
    present, absent, deleted = [await rig.joined(name) for name in "abc"]
    names = certified_names(deleted)
    await absent.stop()
    await rig.admin.delete("node", "c")
    await until(lambda: present.credentials.tls.is_revoked(names))
    assert Credentials(present.folder).tls.is_revoked(names)

    await deleted.running
    deleted.credentials.forget()
    again = await rig.joined("c")
    await rig.start()
    tls = (await rig.node("b").welcomed()).credentials.tls
    assert (tls.is_revoked(names), tls.is_revoked({node_hostname("c")})) == (True, True)
    assert (tls.is_revoked(certified_names(again)), tls.is_revoked(certified_names(present))) == (False, False)


async def test_nothing_that_was_revoked_comes_back_with_a_restore(rig, tmp_path, monkeypatch):
    monkeypatch.setattr("berth.server.nodes.links.CALL_TIMEOUT_S", 0.01)  # These nodes list no inventory.
    await rig.start(lease_s=0.5)
    kept, revoked = [await rig.admin.create_token("viewer") for _ in range(2)]
    witness, stolen, away = [await rig.joined(name) for name in "abc"]
    file, old_admin = tmp_path / "backup", rig.admin_token
    await asyncio.to_thread(lambda: file.write_bytes(b"".join(rig.admin.blocking.backup(wait_s=0))))
    await rig.admin.revoke_token(revoked["id"])
    for node in (stolen, away):
        await node.stop()
    await rig.admin.delete("node", "b", force=True)
    await until(lambda: witness.credentials.revoked.credentials)
    await witness.stop()
    await rig.stop()
    shutil.rmtree(rig.folder)

    await asyncio.to_thread(restore, file, rig.folder, None, None)
    await rig.start()
    witness, stolen = rig.node("a"), rig.node("b")
    await until(lambda: len(rig.context.control.cluster.nodes.waiting) == 2)
    async with stolen.uplink.request("POST", "/v1/certificate") as reply:
        assert reply.status == Unavailable.http_status
    survey = await rig.admin.confirm_restore()

    assert (survey["takenBack"], survey["revoked"]) == (["a"], ["b"])
    assert {kept["id"], revoked["id"]} < set(survey["suspended"])
    await witness.welcomed()
    for token in (kept["token"], revoked["token"], old_admin):
        with pytest.raises(Unauthorized, match="out of a backup"):
            await rig.user(token).status()
    for node in (stolen, away):
        with pytest.raises(Unauthorized):
            await witness.uplink._client.open_socket(witness.uplink.server, node.credentials.held.token, "/v1/link")

    await rig.admin.reinstate_tokens([kept["id"], (await shown(rig, node="c"))[0]["id"]])
    await rig.user(kept["token"]).status()
    await rig.node("c").welcomed()


async def test_the_role_metrics_reads_metrics_alone(rig):
    token, node = await rig.token("metrics"), await rig.joined("a")
    for path, status in (("/metrics", 200), ("/v1/status", 403), ("/v1/events", 403)):
        async with node.uplink._client.request(ServerAddress.parse(rig.address), token, "GET", path) as reply:
            assert reply.status == status
    with pytest.raises(Invalid, match="whole cluster"):
        await rig.token("metrics", namespace="shop")
