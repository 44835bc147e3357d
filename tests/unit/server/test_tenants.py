"""What one namespace's token can read of another, and the counts of what a namespace stores."""

import io
import re
import tarfile
from itertools import count, product

import aiohttp
import pytest

from berth.core.events import KindRequest
from berth.core.records.objects import SnapshotRef
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase, RestoreNeeds, Snapshot
from berth.model.cpus import Core
from berth.model.disks import Disk
from berth.model.errors import OverQuota
from berth.model.link.messages import Heartbeat, NodeFrame, NodeProblem, Report, Reports
from berth.model.link.metrics import Histogram, NodeMetrics, Traffic
from berth.model.names import Key, Kind
from berth.model.releases import RuntimeReleases
from berth.model.runtimes import RuntimeName
from berth.server.api.routes import ROUTES
from tests.unit.server.rig import until

MARK = "secretive"
TASK = {"runtime": "gvisor", "command": ["true"]}


def document(kind, name, namespace=None, **spec):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": metadata, "spec": spec}


def queue(name, tasks, **spec):
    return document("Queue", name, quota=[{"resources": {"tasks": {"nominal": tasks}}}], **spec)


async def entangle(rig):
    """The marked namespace preempts the other, is ahead of it, holds a core and a port, and troubles a node."""
    node, frames = await rig.joined("n1", claiming={"cores": (Core((0,)), Core((1,)))}), count(2)
    pools = {"fast": {"type": "exclusive", "cpus": "1"}, "rest": {"type": "default", "cpus": "0"}}
    both = {"namespaces": [MARK, "shop"]}
    await rig.admin.apply(
        [
            document("CpuPools", "pools", pools=pools),
            queue("shared", 1, preemption={"withinQueue": "lowerPriority"}, **both),
            queue("strict", 2, order="strict", **both),
            queue("theirs", 9, namespaces=[MARK]),
            document("Job", "victim", "shop", task=TASK, queue="shared"),
        ]
    )
    [victim] = await until(node.launches)
    await rig.admin.apply(
        [
            document("Quota", MARK, MARK, actors=5),
            document("Job", f"{MARK}-preemptor", MARK, task=TASK, queue="shared", priority=9),
            document("Job", f"{MARK}-running", MARK, task=TASK, queue="strict", priority=9),
            document("Job", f"{MARK}-ahead", MARK, task=TASK, queue="strict", count=2, priority=5),
            document("Job", f"{MARK}-pinned", MARK, task=TASK | {"cpuPools": {"fast": 1}}),
            document("Service", f"{MARK}-db", MARK, task=TASK, tcpPort=5432),
            document("Job", "behind", "shop", task=TASK, queue="strict"),
            document("Job", "coreless", "shop", task=TASK | {"cpuPools": {"fast": 1}}, queue="shared"),
        ]
    )
    trouble = NodeProblem(f"{MARK}-db.{MARK}", f"Port 5432 of {MARK}-db.{MARK} is taken.")
    ended = Report(victim.attempt, Phase.ENDED, ending=Ending(Reason.STOPPED, "Stopped."))
    for message in (Reports([ended]), Heartbeat(0, [trouble])):
        node.uplink.send(NodeFrame(next(frames), message))
    await until(lambda: rig.context.control.cluster.nodes["n1"].troubles)


async def read_everything(rig, token):
    """By path, the answer of every route that only reads, for each object that the token can list."""
    said, names = {}, {}
    async with aiohttp.ClientSession(f"http://{rig.address}", headers={"Authorization": f"Bearer {token}"}) as http:
        for kind in Kind:
            async with http.get(f"/v1/{kind.plural}?namespace=shop") as reply:
                names[kind.plural] = [each["metadata"]["name"] for each in (await reply.json()).get("items", ())]
        paths = {"/v1/nodes/n1/wait?goal=Failed&timeout=0&", "/v1/events?", "/v1/usage?by=workload&"}
        for route, (plural, its) in product(ROUTES, names.items()):
            if route.method == "GET" and not re.search("/(watch|link|backup|check|logs|volume)\\b", route.path):
                path = route.path.replace("{kind}", plural)
                paths.update(re.sub(r"{\w+}", name, path) + "?" for name in (its if f"/{plural}" in path else ["x"]))
                paths.update([] if "{" in path else [f"{path}?"])
        for path in paths:
            for query in ("namespace=shop", ""):
                async with http.get(path + query) as reply:
                    said[path] = said.get(path, "") + await reply.text()
        for plural in ("nodes", "queues", "jobs"):
            async with http.get(f"/v1/watch/{plural}?namespace=shop&revision={rig.first_revision}") as reply:
                said[f"/v1/watch/{plural}"] = (await reply.content.readuntil(b"}\n")).decode()
    return said


async def test_nothing_that_a_token_of_one_namespace_can_read_names_another(rig):
    rig.first_revision = rig.context.control.feed.revision
    await entangle(rig)

    tenant = await read_everything(rig, token := await rig.token("admin", namespace="shop"))
    admin = await read_everything(rig, rig.admin_token)

    assert [path for path, text in tenant.items() if MARK in text] == []
    assert "work of another namespace is ahead" in tenant["/v1/jobs/behind/why?"]
    assert "Preempted by work of another namespace" in tenant["/v1/jobs/victim/describe?"]
    for path in ("jobs/behind/why", "queues/strict/why", "queues/theirs", "nodes/n1/why", "nodes/n1", "events"):
        assert MARK in admin[f"/v1/{path}?"], path
    assert f'{MARK}-preemptor\\" evicts Job \\"shop/victim' in admin["/v1/events?"]
    assert [each["namespace"] for each in await rig.user(token).usage(namespace="shop")] == ["shop"]


class Uncounted(KindRequest, frozen=True):
    """Gives an actor a snapshot."""

    def execute(self, cluster):
        snapshot = Snapshot(id="s", size_bytes=1000, needs=RestoreNeeds(runtime=RuntimeName.GVISOR))
        actor = cluster.objects[self.key]
        actor.latest = SnapshotRef(snapshot=snapshot, revision=actor.revision, nodes=[], stored=True, taken_at=0)
        cluster.identity.tallied = False
        cluster.save(actor)


async def test_what_was_stored_with_no_tally_is_counted_after_an_upgrade_and_check_recounts_it(rig, monkeypatch):
    async def miscounts():
        return [each["message"] for each in await rig.admin.check() if each["subject"] == 'Namespace "shop"']

    monkeypatch.setattr("berth.server.operations.cluster.consistency.PASS_INTERVAL_S", 0)
    await rig.admin.apply([document("Actor", "a", "shop", template="python")])
    with monkeypatch.context() as old_release:
        old_release.setattr("berth.core.state.cluster.Cluster.tally_changes", lambda _: None)
        await rig.context.control.submit(Uncounted(Key.of(Kind.ACTOR, "a", "shop")))
        await rig.context.control.committed()

    await rig.start()
    await until(lambda: rig.context.control.cluster.identity.tallied)

    [usage] = await rig.admin.usage(namespace="shop")
    assert (usage["actors"], usage["storage"]["usedBytes"], await miscounts()) == (1, 1000, [])
    rig.context.control.cluster.tenants.tallies["shop"].stored_bytes = {"snapshots": 7}
    assert await miscounts() == ["It counts 7 stored bytes, but has 1000."]


async def test_uploads_for_builds_count_together_and_are_refused_past_the_quota(rig):
    async def archive():
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz") as tar:
            (member := tarfile.TarInfo("zeros")).size = 2**20
            tar.addfile(member, io.BytesIO(bytes(2**20)))
        yield packed.getvalue()

    await rig.admin.apply([document("Quota", "limits", "shop", storage="1536Ki")])
    first, second = (rig.context.builds.create(Key.of(Kind.IMAGE, name, "shop")) for name in "ab")
    await first.uploads.add(archive())

    with pytest.raises(OverQuota, match="allows 1536Ki of storage"):
        await second.uploads.add(archive())
    assert (await rig.admin.usage(namespace="shop"))[0]["storage"]["parts"]["uploads"] == 2**20


async def test_a_tenant_learns_neither_a_hosts_paths_nor_its_weaknesses(rig):
    rig.first_revision = rig.context.control.feed.revision
    releases = {RuntimeName.GVISOR: RuntimeReleases(current="old", risks={"age": MARK}, mend=MARK)}
    node = await rig.joined("n1", claiming={"releases": releases})
    await rig.admin.apply([queue("q", 1), document("Job", "job", "shop", task=TASK)])
    await until(node.launches)
    for seq, pressure in enumerate((False, True), 2):
        disk = Disk(
            path=f"/srv/my {MARK}", device=1, size_bytes=1 << 30, free_bytes=0, needed_bytes=1, pressure=pressure
        )
        node.uplink.send(
            NodeFrame(
                seq,
                Heartbeat(
                    0,
                    vitals=NodeMetrics(
                        traffic=Traffic(), loop_lag=Histogram(), memory_bytes=0, disk_free_bytes=0, disks=[disk]
                    ),
                ),
            )
        )
    await until(lambda: rig.context.control.cluster.nodes.under_pressure)

    tenant = await read_everything(rig, await rig.token("admin", namespace="shop"))
    admin = await read_everything(rig, rig.admin_token)

    assert [path for path, text in tenant.items() if MARK in text] == []
    for path in ("nodes/n1/describe", "nodes/n1/why", "jobs/job/why", "status", "events"):
        assert (MARK in admin[f"/v1/{path}?"], "The disk is full" in tenant[f"/v1/{path}?"]) == (True, True), path
