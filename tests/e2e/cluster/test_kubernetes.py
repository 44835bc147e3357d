"""The Kustomize base on a real control plane. The kubelet is a stand-in, and the test plays the autoscaler."""

import json
import os
from contextlib import ExitStack

import pytest
from lightkube.resources.core_v1 import Pod, PodTemplate
from lightkube.types import PatchType

from tests.e2e.harness import manifests
from tests.e2e.harness.kubelet import Kubelet
from tests.e2e.harness.kubernetes import ControlPlane
from tests.e2e.harness.waiting import eventually
from tests.paths import REPOSITORY

BASE = REPOSITORY / "deploy" / "kubernetes"
ZONE, RACK = "topology.kubernetes.io/zone", "topology.kubernetes.io/rack"
ROLES = {"controller": "admin", "agent": "agent"}


def overlay(folder):
    """The base, quicker, and with ports that several pods on one address can have."""

    def adding(kind, spec, argument):
        change = {"op": "add", "path": f"{spec}/containers/0/args/-", "value": argument}
        return {"target": {"kind": kind}, "patch": json.dumps([change])}

    settings = {"berth/min": "0", "berth/max": "5", "berth/margin": "0", "berth/idle": "1h"}
    group = {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": "general", "annotations": settings}}
    patches = [
        adding("Deployment", "/spec/template/spec", "--interval=0.2s"),
        adding("PodTemplate", "/template/spec", "--router-port=0"),
        adding("PodTemplate", "/template/spec", "--health-port=0"),
        {"target": {"kind": "PodTemplate"}, "patch": json.dumps(group)},
    ]
    folder.mkdir()
    kustomization = {"resources": [os.path.relpath(BASE, folder)], "patches": patches}
    (folder / "kustomization.yaml").write_text(json.dumps(kustomization))
    return folder


class Site:
    def __init__(self, cluster, stack):
        self.cluster = cluster
        self.plane = ControlPlane(cluster.folder / "plane", stack)
        self.plane.kubectl("apply", "--kustomize", overlay(cluster.folder / "overlay"))
        tokens = (f"--from-literal={key}={cluster.token(role)}" for key, role in ROLES.items())
        self.plane.kubectl("create", "secret", "generic", "berth-tokens", *tokens)
        self.kubelet = Kubelet(self.plane, cluster.folder / "pods", {"berth:7400": cluster.api_url})
        self.kubelet.add_machine("small", "1", {})
        stack.callback(cluster.meanwhile(self.kubelet.run).result)
        stack.callback(self.kubelet.close)

    def pods(self):
        """The machine of each agent's pod, or None."""
        pods = self.plane.client.list(Pod, labels={"berth/group": "general"})
        return {pod.metadata.name: pod.spec.nodeName for pod in pods}

    def controller(self):
        (pod,) = self.plane.client.list(Pod, labels={"app.kubernetes.io/name": "berth-controller"})
        return pod.metadata.name

    def set(self, **settings):
        change = {"metadata": {"annotations": {f"berth/{key}": value for key, value in settings.items()}}}
        self.plane.client.patch(PodTemplate, "general", change, patch_type=PatchType.MERGE)

    def evict(self, pod):
        eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": pod}}
        path = f"/api/v1/namespaces/berth/pods/{pod}/eviction"
        self.plane.kubectl("create", "--raw", path, "-f", "-", stdin=json.dumps(eviction))

    def entry(self):
        """A node that takes requests, once there is one."""
        container = self.kubelet.containers[eventually(lambda: self.cluster.names("node"))[0]]
        eventually(lambda: "The router is at" in container.output)
        return container


@pytest.fixture
def site(server):
    with ExitStack() as stack:
        yield Site(server, stack)


@pytest.mark.slow
def test_a_group_grows_for_waiting_work_and_an_actor_outlives_eviction_and_shrinking(server, site):
    server.apply(
        manifests.job("too-big", "true", resources={"cpu": "3"}),
        manifests.job("gang", "true", count=2, resources={"cpu": "2"}),
    )
    asked_for = eventually(lambda: len(pods := site.pods()) == 2 and pods)
    assert set(asked_for.values()) == {None}

    # Machines come one at a time, and the controller is replaced meanwhile.
    site.kubelet.add_machine("m1", "2", {ZONE: "east", RACK: "r1", "other": "x"})
    eventually(lambda: server.names("node"))
    site.plane.client.delete(Pod, site.controller())
    assert server.status("job", "gang")["reason"] == "NoCapacity"
    site.kubelet.add_machine("m2", "2", {ZONE: "west", RACK: "r2"})
    server.wait("job", "gang", "Succeeded")
    assert site.pods().keys() == asked_for.keys()
    labels = {site.pods()[node["metadata"]["name"]]: node["metadata"]["labels"] for node in server.client.list("node")}
    assert {name: (its[ZONE], its[RACK], "other" in its) for name, its in labels.items()} == {
        "m1": ("east", "r1", False),
        "m2": ("west", "r2", False),
    }

    (a,) = server.actors("process", "a")
    assert a.via(site.entry()).count(3) == 3
    (home,) = server.places("actor", "a")
    site.evict(home)
    eventually(lambda: home not in {*site.pods(), *server.names("node")})
    assert a.via(site.entry()).count() == 4

    a.suspend()
    site.set(idle="0s")
    eventually(lambda: not site.pods())
    assert server.names("node") == []

    a.resume()
    assert (a.via(site.entry()).count(), a.status["rollbacks"]) == (5, 0)

    site.plane.client.delete(PodTemplate, "general")
    eventually(lambda: not site.pods() and not server.names("node"))
    assert (a.state, a.status["snapshot"]["stored"], a.status["rollbacks"]) == ("Suspended", True, 0)
    for container in site.kubelet.containers.values():
        assert not any(sign in container.output for sign in ("Traceback", "Kubernetes refused"))
