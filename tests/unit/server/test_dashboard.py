"""The dashboard's side of the server: its files, its sign-in codes, and what its routes show to which token."""

from datetime import UTC, datetime, timedelta

import aiohttp
import pytest

from berth.kinds.catalog import policies
from berth.model.api.status import Instance, NodeStatus, Reason, State, Status
from berth.model.cpus import Core
from berth.model.errors import Conflict, Unauthorized
from berth.model.names import Kind
from berth.server.auth import sign_in_codes
from berth.server.operations.cluster.overview import MAX_GROUPS, severity_of
from tests.unit.server.rig import job, until

NOW = datetime(2026, 1, 1, tzinfo=UTC)


@pytest.fixture
async def http(rig):
    async with aiohttp.ClientSession(f"http://{rig.address}") as session:
        yield session


@pytest.fixture
def ask(rig, http):
    async def ask(path, token=rig.admin_token, method="GET", status=200):
        async with http.request(method, f"/v1/{path}", headers={"Authorization": f"Bearer {token}"}) as reply:
            assert reply.status == status, await reply.text()
            return await reply.json()

    return ask


async def test_pages_come_with_a_strict_policy_and_only_from_their_folder(http):
    page = await http.get("/")
    policy = page.headers["Content-Security-Policy"]
    assert (page.url.path, page.content_type, page.headers["X-Content-Type-Options"]) == (
        "/ui/",
        "text/html",
        "nosniff",
    )
    assert {"default-src 'none'", "frame-ancestors 'none'", "trusted-types 'none'"} <= set(policy.split("; "))
    assert "unsafe" not in policy
    assert (await http.get("/ui/", headers={"If-None-Match": page.headers["ETag"]})).status == 304
    for path in ("codes.py", "..%2Fcodes.py", "views", "%00"):
        assert (await http.get(f"/ui/{path}")).status == 404


async def test_a_code_is_worthless_once_its_token_is_revoked(rig, http, ask):
    made = await rig.admin.create_token("viewer")
    first, second = [(await ask("sign-in-codes", made["token"], "POST"))["code"] for _ in range(2)]
    await ask("session", first, status=401)
    assert await (await http.post("/ui/sign-in", headers={"Berth-Code": first})).json() == {"token": made["token"]}
    await rig.admin.revoke_token(made["id"])
    assert (await http.post("/ui/sign-in", headers={"Berth-Code": second})).status == 401
    assert (await http.post("/ui/sign-in")).status == 401
    await ask("sign-in-codes", await rig.token("agent"), "POST", 403)


def test_codes_expire_and_are_bounded_for_each_token_and_in_all(monkeypatch):
    monkeypatch.setattr(sign_in_codes, "MAX_CODES", sign_in_codes.MAX_CODES_PER_TOKEN + 1)
    now = 0
    store = sign_in_codes.SignInCodes(lambda: now)
    patient = store.issue("admin's", "admin")
    oldest, *_, newest = (store.issue("greedy's", "greedy") for _ in range(sign_in_codes.MAX_CODES_PER_TOKEN + 1))
    with pytest.raises(Conflict, match="limit"):
        store.issue("third's", "third")
    with pytest.raises(Unauthorized):
        store.redeem(oldest)
    now = sign_in_codes.CODE_LIFETIME_S - 1
    assert store.redeem(patient) == "admin's"
    now = sign_in_codes.CODE_LIFETIME_S
    with pytest.raises(Unauthorized):
        store.redeem(newest)


async def test_a_token_of_one_namespace_learns_nothing_of_another(rig, ask):
    await rig.joined("n1")
    await rig.admin.apply([job("mine", "shop", resources={"cpu": "99"}), job("theirs", "bank")])
    token = await rig.token("viewer", namespace="shop")
    assert "theirs" in str(await ask("nodes/n1/tasks?namespace=*"))
    for path in ("overview", "search/jobs", "nodes/n1/tasks"):
        assert "theirs" not in str(await ask(f"{path}?namespace=shop", token))
        for scope in ("bank", "*"):
            await ask(f"{path}?namespace={scope}", token, status=403)
    await ask("jobs/theirs/actions?namespace=bank", token, status=403)
    assert [(await ask("session", each))["namespaces"] for each in (token, rig.admin_token)] == [
        ["shop"],
        ["bank", "shop"],
    ]
    overview = await ask("overview?namespace=shop", token)
    assert [each["states"] for each in overview["tallies"] if each["kind"] == "Job"] == [{"Pending": 1}]


async def test_a_token_of_one_namespace_is_not_told_whose_work_holds_another_s_cores(rig, http, ask):
    node = await rig.joined("n1", claiming={"cores": tuple(Core(threads=(cpu,), numa=0, cache=0) for cpu in range(3))})
    pools = {"fast": {"type": "exclusive", "cpus": "1-2"}}
    token, revision = await rig.token("viewer", namespace="shop"), rig.context.control.feed.revision
    await rig.admin.apply([job("cores") | {"kind": "CpuPools", "metadata": {"name": "all"}, "spec": {"pools": pools}}])
    await rig.admin.apply([job("mine", "shop", cpuPools={"fast": "1"}), job("theirs", "bank", cpuPools={"fast": "1"})])
    await until(lambda: len(node.launches()) == 2)

    async def seen_by(token):
        async with http.get(f"/v1/watch/nodes?revision={revision}", headers={"Authorization": f"Bearer {token}"}) as it:
            watched = await it.content.readline()
        paths = ("nodes", "nodes/n1", "nodes/n1/describe", "nodes/n1/wait?for=Ready")
        return [watched.decode(), *[str(await ask(path, token)) for path in paths]]

    assert all("job/bank/theirs" in each for each in await seen_by(rig.admin_token))
    for each in await seen_by(token):
        assert ("job/shop/mine" in each, "another namespace" in each, "theirs" in each) == (True, True, False)


@pytest.mark.parametrize(
    ("role", "options"),
    [
        ("viewer", {}),
        ("editor", {}),
        ("editor", {"allow": ["process"]}),
        ("admin", {"namespace": "default"}),
        ("admin", {}),
    ],
)
async def test_an_action_is_offered_exactly_if_its_route_would_allow_it(rig, http, ask, role, options):
    await rig.joined("n1")
    plain = job("plain", runtime="process", resources={"cpu": "99"})
    await rig.admin.apply([plain, plain | {"kind": "Service"}])
    token = await rig.token(role, **options)
    verbs = {
        "jobs/plain": ["suspend", "resume"],
        "services/plain": ["scale"],
        "nodes/n1": ["cordon", "uncordon", "drain"],
    }
    for path, own in verbs.items():
        offered, allowed = (await ask(f"{path}/actions", token))["items"], []
        for verb in (*own, "delete"):
            method, target = ("DELETE", path) if verb == "delete" else ("POST", f"{path}/{verb}?replicas=2")
            reply = await http.request(method, f"/v1/{target}", headers={"Authorization": f"Bearer {token}"})
            assert reply.status in (200, 403)
            allowed += [verb] * reply.ok
        assert offered == allowed


async def test_the_overview_counts_all_that_wait_but_names_only_so_many(rig, ask):
    await rig.joined("n1")
    alike = [job(f"alike{number}", resources={"cpu": "99"}) for number in range(150)]
    await rig.admin.apply([*alike, *(job(f"own{n}", resources={"cpu": f"{100 + n}"}) for n in range(MAX_GROUPS + 9))])
    overview = await ask("overview")
    assert sum(each["waiting"] for each in overview["tallies"]) == 150 + MAX_GROUPS + 9
    assert len(overview["waiting"]) == MAX_GROUPS
    assert (overview["waiting"][0]["count"], len(overview["waiting"][0]["names"])) == (150, 3)

    first = await ask("search/jobs?only=waiting&prefix=ALIKE&limit=100")
    rest = await ask(f"search/jobs?only=waiting&prefix=ALIKE&limit=50&continue={first['continue']}")
    names = [each["object"]["metadata"]["name"] for each in first["items"] + rest["items"]]
    assert (names, rest["continue"]) == (sorted(each["metadata"]["name"] for each in alike), None)
    assert (await ask("search/jobs?only=active"))["items"] == []
    for wrong in ("search/nodes", "search/jobs?prefix=%25", "search/jobs?only=some", "search/jobs?limit=201"):
        await ask(wrong, status=400)


def starting(for_s):
    since = NOW - timedelta(seconds=for_s)
    instance = Instance(index=0, attempt="a", generation=1, node="n", state=State.STARTING, since=since)
    return Status(state=State.STARTING, instances=[instance])


@pytest.mark.parametrize(
    ("kind", "status", "severity"),
    [
        (Kind.SERVICE, Status(state=State.PENDING, reason=Reason.EXITED), "failing"),
        (Kind.STREAM, Status(state=State.RUNNING, reason=Reason.USER_CODE_FAILED), "failing"),
        (Kind.ACTOR, Status(state=State.RUNNING, reason=Reason.SUSPEND_FAILED), "failing"),
        (Kind.ACTOR, Status(state=State.RUNNING, reason=Reason.OUT_OF_MEMORY), "ok"),
        (Kind.NODE, NodeStatus(state=State.UNKNOWN, reason=Reason.NODE_LOST), "failing"),
        (Kind.NODE, NodeStatus(state=State.UNKNOWN, reason=Reason.NODE_LEFT), "ok"),
        (Kind.NODE, NodeStatus(state=State.READY, reason=Reason.DRAINING), "waiting"),
        (Kind.STREAM, Status(state=State.SUSPENDED, reason=Reason.WAITING_FOR_SCHEDULE), "ok"),
        (Kind.STREAM, Status(state=State.RUNNING, reason=Reason.DROPPING), "failing"),
        (Kind.JOB, starting(for_s=1), "ok"),
        (Kind.JOB, starting(for_s=11), "waiting"),
    ],
)
def test_what_counts_as_failing_or_waiting(kind, status, severity):
    assert severity_of(status, NOW, stateful=policies()[kind].stateful) == severity
