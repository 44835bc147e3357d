"""What each token may do, and how it is revoked."""

import asyncio

import pytest

from berth.formats.native import read_documents
from berth.model.api.access import Power, Role
from berth.model.errors import Forbidden, Invalid, NotFound, Unauthorized, Unavailable
from berth.server.auth.grants import Grant
from tests.unit.server.rig import job, until

SERVICE = {"kind": "Service", "spec": {**job()["spec"], "tcpPort": 5432}}
PLAIN, MOUNTING = job()["spec"]["task"], job(mounts=[{"host": "/srv", "path": "/srv"}])["spec"]["task"]
GANG = {"groups": [{"name": "first", "task": PLAIN}, {"name": "last", "task": MOUNTING}]}
USES = [
    (job() | {"spec": GANG}, {Power.MOUNTS}),
    (job() | {"kind": "CronJob", "spec": {"schedule": "* * * * *", "job": GANG}}, {Power.MOUNTS}),
    (job() | {"kind": "CronJob", "spec": {"schedule": "* * * * *", "job": {"task": MOUNTING}}}, {Power.MOUNTS}),
    (job(runtime="process"), {Power.PROCESS}),
    (job(runtime="podman", image="app:1", podmanOptions=["--privileged"]), {Power.PODMAN}),
    (job(runtime="podman", image="app:1", ports=[{"host": 80, "container": 80}]), {Power.PODMAN}),
    (job(runtime="podman", image="app:1", mounts=[{"host": "/srv", "path": "/srv"}]), {Power.PODMAN, Power.MOUNTS}),
    (job(runtime="podman", image="docker-archive:/a.tar"), {Power.PODMAN, Power.OCI}),
    (job(image="oci:/images/app"), {Power.OCI}),
    (job(init=[{"name": "a", "image": "oci:/images/app"}]), {Power.OCI}),
    (job(companions=[{"name": "a", "command": ["a"], "mounts": MOUNTING["mounts"]}]), {Power.MOUNTS}),
    (job() | SERVICE, {Power.PORTS}),
    (job(image="registry.example/app:1", user="root"), set()),
]


def grant(role=Role.EDITOR, **fields):
    return Grant(id="1", digest="", role=role, created_at=0, **fields)


@pytest.mark.parametrize(("document", "needed"), USES)
def test_each_power_over_the_host_must_be_allowed(document, needed):
    [manifest] = read_documents([document])
    grant(Role.ADMIN).require_powers(manifest)
    grant(allow=frozenset(needed)).require_powers(manifest)
    for power in needed:
        for lacking in (grant(allow=frozenset(needed - {power})), grant(Role.ADMIN, namespace="default")):
            with pytest.raises(Forbidden, match=f"--allow .*{power}"):
                lacking.require_powers(manifest)


async def test_the_admin_of_a_namespace_stays_within_it(rig):
    outside = await rig.admin.create_token("viewer")
    admin = rig.user(await rig.token("admin", namespace="shop", name="boss", allow=["oci"]))
    await admin.create_token("editor", namespace="Shop", name="alice", allow=["oci"])
    for role, scope in [
        ("viewer", {}),
        ("agent", {}),
        ("editor", {"namespace": "bank"}),
        ("editor", {"namespace": "shop", "allow": ["process"]}),
    ]:
        with pytest.raises(Forbidden):
            await admin.create_token(role, **scope)
    assert [token["name"] for token in await admin.tokens()] == ["boss", "alice"]
    with pytest.raises(NotFound):
        await admin.revoke_token(outside["id"])


@pytest.mark.parametrize("options", [{"name": "a b"}, {"name": "node/a"}, {"allow": ["oci"]}, {"namespace": "*"}])
async def test_a_senseless_token_is_refused(rig, options):
    with pytest.raises(Invalid):
        await rig.token("viewer", **options)


async def test_revoking_a_token_cuts_its_watch_and_outlasts_a_restart(rig):
    made = await rig.admin.create_token("viewer")
    viewer = rig.user(made["token"])
    watch = asyncio.ensure_future(asyncio.to_thread(list, viewer.blocking.events(watch=True)))
    await until(lambda: made["id"] in rig.context.tokens._in_use)
    await rig.admin.revoke_token(made["id"])
    with pytest.raises(Unavailable, match="broke the connection"):
        await watch
    await rig.start()
    with pytest.raises(Unauthorized):
        await viewer.status()


async def test_revoking_the_local_admin_token_puts_another_in_its_place(rig):
    [only] = await rig.admin.tokens()
    await rig.admin.revoke_token(only["id"])
    with pytest.raises(Unauthorized):
        await rig.admin.status()
    assert [token["role"] for token in await rig.user(rig.admin_token).tokens()] == ["admin"]


async def test_the_store_holds_no_token(rig):
    secret_part = (await rig.token("editor")).partition(".")[0].rpartition("_")[2]
    assert not any(secret_part.encode() in path.read_bytes() for path in rig.folder.glob("berth.db*"))


async def test_tokens_of_one_name_are_told_apart_in_all_that_they_do(rig, caplog):
    caplog.set_level("INFO", "berth")
    made = [await rig.admin.create_token("admin", name="alice") for _ in range(2)]
    (first, second), names = (rig.user(each["token"]) for each in made), [f"alice#{each['id']}" for each in made]

    await first.apply([job("a")])
    await second.apply([job("b")])
    viewer = (await first.create_token("viewer"))["id"]
    assert [token["createdBy"] for token in await second.tokens() if token["id"] == viewer] == names[:1]
    await second.revoke_token(viewer)

    events = await asyncio.to_thread(list, first.blocking.events(kind="job"))
    assert [event["by"] for event in events if event["by"]] == names
    assert caplog.messages[-2:] == [
        f"The viewer token {viewer} was made by {names[0]}.",
        f"The viewer token {viewer} was revoked by {names[1]}.",
    ]
