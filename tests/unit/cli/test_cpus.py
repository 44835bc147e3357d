"""What the commands show of CPU pools, against a scripted server."""

import json

import pytest

from berth.model.errors import NotFound
from tests.unit.cli.test_commands import EXAMPLES, complete, item, page


def core(cpus, pool="fast", numa=0, cache=0, holder=None):
    return {"cpus": cpus, "numa": numa, "cache": cache, "pool": pool, "holder": holder, "attempt": holder and "k3f9"}


def node(*cores, name="edge-1", state="Ready", **view):
    types = {"default": "default", "common": "shared", "fast": "exclusive"}
    usual = {"source": "edge", "enforced": True, "types": types, "shared": "", "default": "", "cores": list(cores)}
    return item(name, state, cpus=usual | view)


def drawn(api, berth, *nodes):
    api.reply("GET /v1/nodes", page(*nodes))
    code, out, _ = berth("get", "cpus")
    assert code == 0
    return out


def test_eighty_threads_are_drawn_as_the_manual_shows(api, berth):
    pools = ["default"] * 2 + ["common"] * 2 + ["fast"] * 36
    holders = dict.fromkeys(range(4, 8), "service/default/switch")
    cores = [core(f"{n},{n + 40}", pool, n // 20, holder=holders.get(n)) for n, pool in enumerate(pools)]
    out = drawn(api, berth, node(*reversed(cores), shared="2-3,42-43", default="0-1,40-41"))
    assert f"$ berth get cpus edge-1\n{out}```" in (EXAMPLES.parent / "docs/guides/cpus.md").read_text()


def test_caches_are_told_apart_where_a_numa_node_has_several(api, berth):
    out = drawn(api, berth, node(core("0", None), core("1", cache=1), core("2"), core("3", cache=1)))
    assert "NUMA 0   -. ..\n  NUMA   CACHE   CORES" in out
    assert out.splitlines()[-3].split()[:4] == ["0", "1", "2", "1,3"]


def test_a_node_says_what_cannot_be_relied_on(api, berth):
    weak = node(core("0"), enforced=False, state="Unknown")
    plain = node(core("0", "default"), name="plain", source=None, types={}, enforced=False)
    first, second, third, _ = drawn(api, berth, weak, plain, item("new", "Ready")).split("\n\n")
    assert ("Not enforced" in first, "It is Unknown" in first, "Not enforced" in second) == (True, True, False)
    assert second.startswith("node/plain follows no CpuPools.\n  What asks for no pool is not confined.\n  NUMA 0   d")
    assert third == "node/new has not described its CPUs."


def test_names_cannot_steer_the_terminal(api, berth):
    out = drawn(api, berth, node(core("0", "\x1b[1m", holder="\x1b[2J"), name="\x1b[H", source="\x1b[K"))
    assert ("\x1b" in out, out.count(r"\x1b")) == (False, 4)


def test_nodes_are_chosen_by_label_or_name_and_printed_as_data(api, berth):
    one = node(core("0"))
    view = {"node": "edge-1", "cpus": one["status"]["cpus"]}
    api.reply("GET /v1/nodes", page(one))
    api.reply("GET /v1/nodes/edge-1", one)
    api.refuse("GET /v1/nodes/gone", NotFound("No such node."))
    assert json.loads(berth("get", "CPU", "-l", "role=edge", "-o", "json")[1]) == {"items": [view]}
    assert api.requests[0].query["selector"] == "role=edge"
    assert json.loads(berth("get", "cpus", "edge-1", "-o", "json")[1]) == view
    assert berth("get", "cpus", "edge-1", "gone")[::2] == (1, "No such node.\n")


@pytest.mark.parametrize("flags", [["-w"], ["edge-1", "-l", "a=b"]])
def test_flags_that_do_not_suit_ask_nothing(api, berth, flags):
    assert (berth("get", "cpus", *flags)[0], api.requests) == (2, [])


def test_the_shell_completes_cpus_and_their_nodes(api):
    api.reply("GET /v1/nodes", page(node()))
    assert (complete("berth get cpu"), complete("berth get cpus e")) == (["cpupools", "cpus"], ["edge-1"])


def test_a_cpu_pools_has_a_line_for_each_pool(api, berth):
    pools = {"common": {"type": "shared", "cpus": "0"}, "fast": {"type": "exclusive", "cpus": "1-3"}}
    api.reply("GET /v1/cpupools", page(item("edge", "Ready", nodes=["a", "b"]) | {"spec": {"pools": pools}}))
    assert berth("get", "cpupools")[1].splitlines() == [
        "NAME   STATE   REASON   NODES   POOL     TYPE        CPUS   SEEN   AGE",
        "edge   Ready   -        2       common   shared      0      -      -",
        "                                fast     exclusive   1-3",
    ]


@pytest.mark.parametrize("cpus", ["4-5,8", None])
def test_describe_has_a_column_for_exclusive_cpus_if_there_are_any(api, berth, cpus):
    job = item("a", "Running", instances=[{"since": None, "exclusiveCpus": cpus}])
    api.reply("GET /v1/jobs/a/describe", {"object": job, "history": [], "events": []})
    header, line = berth("describe", "job", "a")[1].splitlines()[-2:]
    assert (header.split()[-1], line.split()[-1]) == (("EXCLUSIVE-CPUS", cpus) if cpus else ("STATE", "-"))


def test_pools_are_deleted_after_the_work_that_uses_them(api, berth):
    api.reply("DELETE /v1/cpupools/small", {})
    api.reply("DELETE /v1/jobs/poller", {})
    assert berth("delete", "--no-wait", "-f", str(EXAMPLES / "cpus.yaml"))[0] == 0
    assert [request.route.split("/")[2] for request in api.requests] == ["jobs", "cpupools"]


@pytest.fixture
def started(monkeypatch, tmp_path):
    """The settings of each agent that would have been run."""
    settings = []
    monkeypatch.setenv("BERTH_DATA_DIR", str(tmp_path / "data"))
    monkeypatch.setattr("berth.cli.daemon.foreground.run", lambda server, agent, **more: settings.append(agent))
    return settings


@pytest.mark.parametrize("command", ["up", "agent"])
def test_a_node_takes_a_topology_from_a_file_that_exists(berth, started, tmp_path, command):
    file = tmp_path / "lscpu.txt"
    assert berth(command, "--cpu-topology", str(file))[0] == 2
    file.write_text("0,0,0,0\n")
    assert berth(command, "--cpu-topology", str(file))[0] == 0
    assert [each.cpu_topology for each in started] == [file]


def test_a_pool_cannot_be_offered_as_capacity(berth, started):
    code, _, err = berth("up", "--capacity", "cpu=2,cpupool/fast=1")
    assert (code, "comes from the CpuPools" in err, started) == (2, True, [])
