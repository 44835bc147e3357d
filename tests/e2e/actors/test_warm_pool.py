"""The built-in template's warm instances, as a user of the SDK and an admin of the node meet them."""

import pytest

from berth.model.quantities import amount
from tests.e2e.harness import manifests
from tests.e2e.harness.scraping import scrape
from tests.e2e.harness.waiting import eventually

pytestmark = pytest.mark.gvisor


def warm(cluster):
    return cluster.status("node", "n1")["warm"] or {"instances": 0, "spares": 0, "memory": "0"}


def unowned(node):
    """The numbers of its sandboxes that are no attempt's."""
    return {path.name for path in node.node_folder.glob("gvisor/sandboxes/*")} - set(node.sandboxes().values())


def create_and_exec(cluster, name):
    """Returns the number of its sandbox."""
    box = cluster.client.actors.create(name)
    own_name, first = box.exec(["sh", "-c", "cat /run/berth/actor; echo; cat /proc/1/cmdline"]).stdout.split("\n")
    assert (own_name, "guest" in first) == (name, True)
    return cluster.node.sandboxes()[cluster.status("actor", name)["instances"][0]["attempt"]]


def burst(cluster, prefix, count):
    calls = [cluster.meanwhile(create_and_exec, cluster, f"{prefix}{number}") for number in range(count)]
    return {call.result() for call in calls}


@pytest.mark.slow
def test_after_one_burst_the_next_is_all_warm_and_the_instances_go_with_their_template(berth):
    create_and_exec(berth, "first")
    eventually(lambda: warm(berth)["instances"] == 2)
    burst(berth, "a", 4)
    cold = eventually(lambda: warm(berth)["instances"] >= 4 and scrape(berth.node))
    before = unowned(berth.node)

    assert burst(berth, "b", 4) <= before

    starts = eventually(lambda: (now := scrape(berth.node))("berth_node_new_actors_total") == 9 and now)
    assert starts("berth_node_new_actors_total", start="cold") == cold("berth_node_new_actors_total", start="cold")
    berth.delete("template", "python")
    eventually(lambda: not warm(berth)["instances"] and len(unowned(berth.node)) == warm(berth)["spares"])
    for name in berth.names("actor"):
        berth.delete("actor", name)
    eventually(lambda: not berth.node.leftovers() and warm(berth)["memory"] == "0")


@pytest.mark.slow
def test_instances_hold_only_what_no_work_has_and_give_way_to_any(cluster, tmp_path):
    node = cluster.up("--capacity", "memory=1Gi")

    def held_bytes():
        return amount("memory", warm(cluster)["memory"])

    create_and_exec(cluster, "box")
    eventually(lambda: warm(cluster)["instances"] == 2)
    assert 0 < held_bytes() <= 512 << 20

    cluster.apply(manifests.job("big", manifests.until_exists(tmp_path / "done"), resources={"memory": "768Mi"}))
    cluster.wait("job", "big", "Running")
    eventually(lambda: not unowned(node) and not held_bytes())
    (tmp_path / "done").touch()
    eventually(lambda: warm(cluster)["instances"] == 2)

    # A sandbox that uses more than it has claimed counts for what it uses.
    cluster.client.actors.named("box").exec(["sh", "-c", "yes | head -c 950M > ballast"], check=True)
    eventually(lambda: not unowned(node))
    cluster.delete("actor", "box")
    eventually(lambda: warm(cluster)["instances"] == 2)


@pytest.mark.slow
def test_the_actor_that_fills_the_node_still_takes_an_instance(cluster):
    node = cluster.up("--capacity", "memory=512Mi")
    create_and_exec(cluster, "first")
    eventually(lambda: warm(cluster)["instances"])
    hits = scrape(node)("berth_node_new_actors_total", start="warm")

    create_and_exec(cluster, "last")

    eventually(lambda: scrape(node)("berth_node_new_actors_total", start="warm") == hits + 1 and not unowned(node))


@pytest.mark.slow
def test_warm_0_keeps_none_even_after_a_burst(berth):
    actors = berth.actors("gvisor", "a", "b", "c", spec={"warm": 0})

    assert [call.result() for call in [berth.meanwhile(each.count) for each in actors]] == [1, 1, 1]

    eventually(lambda: warm(berth)["spares"] == 2 == len(unowned(berth.node)))
    assert (warm(berth)["instances"], scrape(berth.node)("berth_node_new_actors_total")) == (0, 0)


@pytest.mark.slow
def test_instances_are_refilled_although_the_node_caches_no_snapshots(cluster):
    node = cluster.up("--snapshot-cache", "0")
    create_and_exec(cluster, "first")
    saved = cluster.client.suspend("first")["status"]["snapshot"]["id"]
    eventually(lambda: not node.snapshot(saved).exists())

    def is_refilled_after(actors):
        metrics = scrape(node)
        return (metrics("berth_node_new_actors_total"), metrics("berth_node_warm_instances")) == (actors, 2)

    for actors in (1, 2, 3):
        eventually(lambda actors=actors: is_refilled_after(actors))
        before = unowned(node)
        assert create_and_exec(cluster, f"a{actors}") in before

    eventually(lambda: scrape(node)("berth_node_new_actors_total", start="warm") >= 3)
    assert "A warm instance of" not in node.output
