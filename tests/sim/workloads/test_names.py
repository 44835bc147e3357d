"""What nodes are told so that their tasks can call by name."""

import random

import pytest

from berth.agent.machine.events import CallFailed
from berth.core.workloads.failed_calls import REMEMBERED_S
from berth.model.api.status import State
from berth.model.directory import CallFault, FailedCall, is_member_host, listing_id
from berth.model.names import HOSTNAME_LABEL
from tests.sim.harness.cluster import Berth, document, task
from tests.sim.harness.tenants import Tenant

SANDBOX = task("serve") | {"image": "host"}


def members_known_to(node):
    remote = node.router._remote.items()
    return {host: each.attempt for host, endpoints in remote if is_member_host(host) for each in endpoints}


def members_due_to(berth, node):
    cluster = berth.server.cluster
    live = [each for key in list(cluster.objects) if (its := cluster.workload(key)) for each in cluster.live(its)]
    here = {each.launch.workload for each in live if each.node == node.name}
    named = (each for each in live if each.launch.member and each.node != node.name)
    concerned = (each for each in named if each.launch.member.subdomain or each.launch.workload in here)
    return {each.launch.member.host: f"{each.id}/member" for each in concerned}


def test_only_a_gangs_own_nodes_hear_of_its_members_and_they_are_told_to_use_names(berth):
    a, b, other = (berth.add_node(name) for name in ("a", "b", "other"))
    groups = [{"name": name, "task": SANDBOX, "nodeSelector": {HOSTNAME_LABEL: name}} for name in "ab"]
    berth.apply(document("Job", "pair", groups=groups)).becomes(State.RUNNING)

    assert [list(members_known_to(node)) for node in (a, b, other)] == [
        ["job/1/pair.default"],
        ["job/0/pair.default"],
        [],
    ]
    (env,) = (each.launch.task.env for each in b.host.processes.values())
    assert (env["BERTH_MEMBER"], env["MASTER_ADDR"]) == ("pair-1", "pair-0")


def test_an_alias_says_what_it_leads_to_and_opening_a_service_restarts_nothing(berth, node):
    web = document("Service", "web", task=SANDBOX) | {"metadata": {"name": "web", "labels": {"app": "web"}}}
    alias = berth.apply(
        document("ServiceAlias", "front", selector={"app": "web"}, ports=[{"port": 80, "targetPort": "http"}])
    )
    assert (alias.status.targets, "No service has the labels" in alias.status.message) == ([], True)
    attempt = (service := berth.apply(web).becomes(State.RUNNING)).attempt
    assert (alias.status.targets, '"http"' in alias.status.message) == (["web"], True)

    berth.apply(web | {"spec": web["spec"] | {"allowFrom": ["Other"], "portNames": {"http": 8080}}})
    berth.wait(5)
    assert (alias.status.message, service.attempt) == (None, attempt)
    assert node.listings["Service/web.default"].allow_from == ("other",)


@pytest.mark.parametrize("seed", range(8))
def test_every_node_comes_to_know_what_it_should_whatever_crashes(seed):
    berth, choose = Berth(seed), random.Random(seed).choice
    nodes = [berth.add_node(name, tasks="3") for name in "abc"]
    things = {}
    for _ in range(15):
        name = choose("xy")
        changed = choose(
            [
                document("Service", f"s{name}", task=SANDBOX, subdomain="peers", replicas=choose([1, 2])),
                document("Job", f"j{name}", task=SANDBOX, count=2),
                document("ServiceAlias", name, to=choose("xy")),
            ]
        )
        if (thing := things.pop(changed["metadata"]["name"], None)) and thing.exists and choose([True, False]):
            berth.delete(thing)
        else:
            things[changed["metadata"]["name"]] = berth.apply(changed)
        berth.wait(choose([0, 0.01, 1]))
        if choose([True, False, False]):
            choose(nodes).crash(restart_after_s=choose([0.1, 2, 30]))
        elif choose([True, False, False]):
            berth.server.crash()
            berth.server.start()
    berth.wait(120)

    objects = berth.server.cluster.objects
    listings = {listing_id(key): each.manifest.listing for key, each in objects.items() if each.manifest.listing}
    for node in nodes:
        assert (node.listings, members_known_to(node)) == (listings, members_due_to(berth, node))
    berth.clear_away()


def test_a_call_that_fails_shows_at_its_callee_until_that_is_mended_or_it_is_old(berth, node):
    def alias_to(port):
        return berth.apply(document("ServiceAlias", "web", to="web", ports=[{"port": 80, "targetPort": port}]))

    def fails(fault, port=0):
        node.tell(CallFailed(FailedCall("web.default", fault, port)))
        berth.wait(1)

    why = Tenant(berth, "default").why
    service, alias = berth.apply(document("Service", "web", task=SANDBOX)).becomes(State.RUNNING), alias_to(8081)
    for _ in range(3):
        fails(CallFault.REFUSED, 8081)
        fails(CallFault.NOT_OPEN)

    assert all("its port 8081 was refused" in why(each) for each in (service, alias))
    assert ("allowFrom" in why(alias), "allowFrom" in why(service)) == (True, False)
    assert [each.events.count("CallFailed") for each in (service, alias)] == [1, 1]
    alias_to(8080)
    berth.wait(1)
    assert why(alias).startswith("Nothing is wrong")
    berth.wait(REMEMBERED_S)
    assert "refused" not in why(service)
