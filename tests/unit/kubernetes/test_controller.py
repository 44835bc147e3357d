"""The controller's rounds, against a Berth and a Kubernetes that are a few dicts."""

import itertools
import json

import msgspec
import pytest

from berth.kubernetes.controller import OPTIONS, RETIRING, RETRY_S, ReconcilePass
from berth.kubernetes.groups import CONTROLLER, GROUP
from berth.model.api.needs import NodeRoom
from berth.model.errors import Conflict, TimedOut


class Killed(Exception):
    pass


class Site:
    def __init__(self, **settings):
        self.nodes, self.all_pods, self.deeds, self.now = {}, {}, [], 0
        self.settings = {"max": "3", "idle": "10s"} | settings
        self.tasks, self.unsaved, self.deeds_until_killed = "0", False, None
        self.unsaved_volumes = 0
        self._numbers = itertools.count()

    def round(self, after_s=0):
        self.now += after_s
        berth = type("Berth", (), {name: getattr(self, name) for name in ("needs", "cordon", "uncordon", "drain")})()
        berth.delete, berth.get = self.delete_node, lambda *_: {"status": {"unsavedVolumes": self.unsaved_volumes}}
        (this := ReconcilePass(berth, self, "here", ["zone", "rack"], self.now)).run()
        return this.problems

    def running_pod(self, **node):
        name = self.create({"metadata": {"labels": {GROUP: "g"}, "annotations": {}}, "spec": {"nodeName": "m"}})
        self.nodes[name] = NodeRoom(name=name, **{"labels": {CONTROLLER: "here", GROUP: "g"}} | node)
        return name

    def _did(self, deed):
        self.deeds.append(deed)
        if len(self.deeds) == self.deeds_until_killed:
            raise Killed

    # Berth.

    def needs(self):
        return {"waiting": [], "nodes": msgspec.to_builtins(list(self.nodes.values()))}

    def cordon(self, name):
        self.nodes[name].open = False
        self._did("cordon")
        return {"status": {"used": {"tasks": self.tasks}}}

    def uncordon(self, name):
        self.nodes[name].open = True

    def drain(self, name, timeout_s):
        if self.unsaved:
            raise TimedOut("still draining")
        self._did("drain")

    def delete_node(self, kind, name, force=False):
        if self.unsaved and not force:
            raise Conflict("only copy")
        del self.nodes[name]
        self._did("delete node")

    # Kubernetes.

    def templates(self):
        annotations = {f"berth/{key}": value for key, value in self.settings.items()}
        spec = {"containers": [{"resources": {"requests": {"cpu": "2", "memory": "1Gi"}}}]}
        return [{"metadata": {"name": "g", "uid": "1", "annotations": annotations}, "template": {"spec": spec}}]

    def pods(self):
        return json.loads(json.dumps(list(self.all_pods.values())))

    def machine_labels(self, name):
        return {"zone": "east", "other": "x"}

    def create(self, pod):
        name = f"g-{next(self._numbers)}"
        pod["metadata"] |= {"name": name, "creationTimestamp": "1970-01-01T00:00:00Z"}
        self.all_pods[name] = pod
        return name

    def annotations(self, name):
        return self.all_pods[name]["metadata"]["annotations"]

    def annotate(self, name, changes):
        merged = self.annotations(name) | changes
        self.all_pods[name]["metadata"]["annotations"] = {key: text for key, text in merged.items() if text}

    def delete(self, name):
        del self.all_pods[name]
        self._did("delete pod")


def about_to_retire():
    site = Site()
    name = site.running_pod()
    site.round()
    site.round(after_s=9)
    assert RETIRING not in site.annotations(name)
    site.round(after_s=1)
    return site, name


def test_a_pod_gets_its_options_only_once_it_has_a_machine():
    site = Site(min="1", labels="disk=ssd", taints="gpu", capacity="cpu=1")
    site.round()
    site.round()
    assert OPTIONS not in site.annotations("g-0")
    site.all_pods["g-0"]["spec"]["nodeName"] = "m"
    site.round()
    assert set(json.loads(site.annotations("g-0")[OPTIONS])) == {
        "--name=g-0",
        *(f"--label={label}" for label in ("zone=east", "disk=ssd", f"{GROUP}=g", f"{CONTROLLER}=here")),
        "--taint=gpu=",
        *(f"--capacity={each}" for each in ("cpu=1", "memory=1Gi", "tasks=1000")),
    }


@pytest.mark.parametrize("killed_after", [1, 2, 3, 4])
def test_a_retirement_goes_on_in_order_wherever_the_controller_is_killed(killed_after):
    site, _ = about_to_retire()
    site.deeds_until_killed = killed_after
    with pytest.raises(Killed):
        site.round()
    site.round()
    assert (site.deeds[-3:], site.nodes, site.all_pods) == (["drain", "delete node", "delete pod"], {}, {})


def test_a_node_stays_until_its_snapshots_are_on_the_server():
    site, name = about_to_retire()
    site.unsaved = True
    assert (site.round(), [*site.nodes], [*site.all_pods]) == (["still draining"], [name], [name])


def test_a_node_that_gets_work_at_the_last_moment_stays():
    site, name = about_to_retire()
    site.tasks = "1"
    site.round()
    assert (site.nodes[name].open, RETIRING in site.annotations(name), "drain" in site.deeds) == (True, False, False)


def test_a_node_whose_pod_is_gone_loses_its_state_only_after_its_lease():
    site = Site()
    del site.all_pods[name := site.running_pod()]
    site.round()
    site.nodes[name].connected, site.unsaved = False, True
    site.round()
    assert name in site.nodes
    site.nodes[name].absent = True
    site.round()
    assert site.nodes == {}


def test_giving_up_a_volumes_latest_data_is_left_to_a_user():
    site = Site()
    del site.all_pods[name := site.running_pod(connected=False, absent=True)]
    site.unsaved, site.unsaved_volumes = True, 2
    assert f"berth volume recover node/{name}" in site.round()[0]
    assert name in site.nodes


def test_an_agent_that_the_server_does_not_know_is_not_retired():
    site = Site(idle="0s")
    del site.nodes[name := site.running_pod()]
    site.all_pods[name]["status"] = {"phase": "Running"}
    site.annotate(name, {OPTIONS: "[]"})
    site.round()
    (trouble,) = site.round()
    assert ("has not joined" in trouble, site.deeds) == (True, [])


def test_other_nodes_are_left_alone():
    site = Site()
    for labels in ({}, {CONTROLLER: "elsewhere", GROUP: "g"}):
        del site.all_pods[site.running_pod(labels=labels, connected=False, absent=True)]
    site.round()
    assert site.deeds == []


def test_a_pod_that_fails_at_once_is_replaced_after_a_pause():
    site = Site(min="1")
    site.round()
    site.all_pods["g-0"]["status"] = {"phase": "Failed"}
    site.round(after_s=RETRY_S - 1)
    assert [*site.all_pods] == ["g-0"]
    site.round(after_s=1)
    assert [*site.all_pods] == ["g-1"]


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ({"max": "-1"}, 'berth/max: "-1" is not a number of nodes'),
        ({"min": "4"}, "more than berth/max"),
        ({"idle": "soon"}, "berth/idle:"),
        ({"margins": "1"}, '"berth/margins" is not a setting'),
        ({"runtimes": "docker"}, "not a runtime"),
        ({"capacity": "cpu=0"}, "no size"),
        ({"labels": "a b=c"}, "berth/labels:"),
    ],
)
def test_a_group_with_a_wrong_setting_says_so_and_keeps_its_pods(setting, words):
    site = Site(**setting)
    site.running_pod()
    site.round()
    (trouble,) = site.round(after_s=99)
    assert (words in trouble, site.deeds) == (True, [])
