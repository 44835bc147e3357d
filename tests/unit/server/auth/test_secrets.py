"""Secrets are sealed everywhere but on the way to a node, and so are workloads' tokens."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.errors import BerthError, Forbidden, Unauthorized
from berth.model.link.messages import NodeFrame, Report, Reports
from berth.model.spec.cluster_objects import DataSpec, Secret
from berth.model.spec.manifests import Metadata
from berth.server.auth.keyring import DecryptionFailed, Keyring
from tests.unit.server.rig import job, secret, until


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text())
def test_a_value_seals_the_same_each_time_and_opens_only_where_it_belongs(value):
    keyring, plain = (
        Keyring(b"a" * 32),
        Secret(metadata=Metadata(name="db"), spec=DataSpec(data={"a": value, "b": value})),
    )
    sealed = keyring.encrypt_manifest(plain).spec.data
    assert keyring.encrypt_manifest(plain).spec.data == sealed
    assert sealed["a"] != sealed["b"]
    assert keyring.decrypt("default", sealed["a"]) == value
    for other, namespace in ((keyring, "other"), (Keyring(b"b" * 32), "default")):
        with pytest.raises(DecryptionFailed):
            other.decrypt(namespace, sealed["a"])


async def test_a_secret_reaches_its_node_in_clear_and_the_store_sealed(rig):
    reference = {"secret": "db", "key": "password"}
    node = await rig.joined("a")
    await rig.admin.apply([secret(password="swordfish"), job(env={"PASSWORD": reference}, files={"p": reference})])
    [ordered] = await until(node.launches)
    await node.stop()
    [welcomed] = await until(rig.node("a").launches)
    for launch in (ordered, welcomed):
        assert (launch.secrets.env, launch.secrets.files) == ({"PASSWORD": "swordfish"}, {"p": "swordfish"})
    assert not any(b"swordfish" in path.read_bytes() for path in rig.folder.glob("berth.db*"))
    assert (await rig.admin.apply([secret(password="swordfish")]))[0]["outcome"] == "unchanged"


async def test_a_server_with_secrets_will_not_start_without_their_key(rig):
    await rig.admin.apply([secret("a"), secret("b", password="swordfish")])
    key = (path := rig.folder / "secrets.key").read_bytes()
    assert path.stat().st_mode & 0o777 == 0o600
    path.unlink()
    with pytest.raises(BerthError, match=r"secrets\.key is missing"):
        await rig.start()
    path.write_bytes(bytes(32))
    with pytest.raises(BerthError, match="is not the key that sealed them"):
        await rig.start()
    path.write_bytes(key)
    await rig.start()


async def test_a_workloads_token_is_good_in_its_namespace_until_its_attempt_ends(rig):
    node = await rig.joined("a")
    await rig.admin.apply([job("boss", "shop", api={"role": "editor"})])
    [launch] = await until(node.launches)
    token = launch.secrets.env["BERTH_TOKEN"]
    await rig.start()
    await node.welcomed(times=2)

    await rig.user(token).apply([job("helper", "shop")])
    for beyond in (job("helper", "bank"), job("helper", "shop", runtime="process")):
        with pytest.raises(Forbidden):
            await rig.user(token).apply([beyond])
    helper = await until(lambda: [each for each in node.launches() if each.workload.name == "helper"])
    assert helper[0].secrets.env == {}

    ended = Report(launch.attempt, Phase.ENDED, started=True, ending=Ending(Reason.COMPLETED, "Done.", 0))
    node.uplink.send(NodeFrame(2, Reports([ended])))
    await rig.admin.wait("job", "boss", "Succeeded", namespace="shop")
    with pytest.raises(Unauthorized, match="ended with its attempt"):
        await rig.user(token).status()
