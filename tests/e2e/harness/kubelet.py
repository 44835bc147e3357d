"""A stand-in for the kubelet. It runs each bound pod's arguments and preStop hook as plain processes, on loopback.

There is no image and no container. Folders stand for volumes, and their paths are put in place of the mounts'.
"""

import base64
import re
import shutil
import signal
import threading
from contextlib import suppress

from lightkube import ApiError
from lightkube.resources.core_v1 import Node, Pod, Secret
from lightkube.types import PatchType

from tests.e2e.harness.machine import Machine
from tests.e2e.harness.waiting import PATIENCE_S

SYNC_S = 0.1
POD_IP = "127.0.0.1"


class Kubelet:
    def __init__(self, plane, folder, services):
        """`services` gives the real address for each Service's."""
        self.containers = {}
        """A `Machine` for each pod that was ever started, by name."""
        self._plane, self._client, self._folder, self._services = plane, plane.client, folder, services
        self._hooks, self._phases, self._closing = {}, {}, threading.Event()

    def add_machine(self, name, cpu, labels):
        room = {"cpu": cpu, "memory": "16Gi", "pods": "10"}
        status = {"capacity": room, "allocatable": room, "conditions": [{"type": "Ready", "status": "True"}]}
        self._client.create(Node.from_dict({"metadata": {"name": name, "labels": labels}, "status": status}))

    def run(self):
        """Until `close`. The processes are tied to the thread that calls this."""
        try:
            while not self._closing.wait(SYNC_S):
                for pod in self._client.list(Pod):
                    if pod.spec.nodeName:
                        self._sync(pod.to_dict())
        finally:
            for name, container in self.containers.items():
                container.scrub()
                print(f"--- {name} ---\n{container.output}")
            for hook in self._hooks.values():
                hook.kill()
                hook.wait()

    def close(self):
        self._closing.set()

    def _sync(self, pod):
        name, deleting = pod["metadata"]["name"], "deletionTimestamp" in pod["metadata"]
        self._project(pod)
        if name not in self.containers and not deleting:
            self._start(pod)
        container = self.containers.get(name)
        if container and container.running:
            self._report(name, "Running")
            if deleting:
                self._stop(pod, container)
            return
        if container:
            container.scrub()  # What a container has started ends with it.
            self._report(name, "Failed" if container.process.returncode else "Succeeded")
        if deleting:
            if name in self._hooks:
                self._hooks[name].kill()
            shutil.rmtree(self._folder / name, ignore_errors=True)
            with suppress(ApiError):
                self._client.delete(Pod, name, grace_period=0)

    def _stop(self, pod, container):
        name, hook = pod["metadata"]["name"], pod["spec"]["containers"][0].get("lifecycle", {}).get("preStop")
        if hook and name not in self._hooks:
            command, *arguments = hook["exec"]["command"]
            assert command == "berth"
            self._hooks[name] = container.spawn(*arguments)
        if not hook or self._hooks[name].poll() is not None:
            container.process.send_signal(signal.SIGTERM)
            container.process.wait(PATIENCE_S)

    def _report(self, name, phase):
        if self._phases.get(name) != phase:
            self._phases[name] = phase
            with suppress(ApiError):
                self._client.patch(Pod.Status, name, {"status": {"phase": phase}}, patch_type=PatchType.MERGE)

    def _project(self, pod):
        for volume in pod["spec"].get("volumes", []):
            (folder := self._folder / pod["metadata"]["name"] / volume["name"]).mkdir(parents=True, exist_ok=True)
            for item in volume.get("downwardAPI", {}).get("items", []):
                (folder / ".new").write_text(_field(pod, item["fieldRef"]["fieldPath"]))
                (folder / ".new").replace(folder / item["path"])

    def _start(self, pod):
        name, (spec,) = pod["metadata"]["name"], pod["spec"]["containers"]
        mounts = {each["mountPath"]: self._folder / name / each["name"] for each in spec.get("volumeMounts", [])}

        def outside(text):
            for inside, folder in mounts.items():
                text = text.replace(inside, str(folder))
            return self._services.get(text, text)

        env = {each["name"]: outside(self._value(pod, each)) for each in spec["env"]}
        arguments = [outside(re.sub(r"\$\((\w+)\)", lambda found: env[found[1]], each)) for each in spec["args"]]
        if pod["spec"].get("automountServiceAccountToken", True):
            account = pod["spec"]["serviceAccountName"]
            token = self._plane.kubectl("create", "token", account).strip()
            env["KUBECONFIG"] = self._plane.config_for(account, token, pod["metadata"]["namespace"])
            env["NO_PROXY"] = env["no_proxy"] = POD_IP
        container = Machine(self._folder / name / "data", self._folder / f"{name}.log", arguments, env=env)
        container.launch()
        self.containers[name] = container

    def _value(self, pod, variable):
        source = variable.get("valueFrom", {})
        if secret := source.get("secretKeyRef"):
            return base64.b64decode(self._client.get(Secret, secret["name"]).data[secret["key"]]).decode()
        return _field(pod, source["fieldRef"]["fieldPath"]) if source else variable["value"]


def _field(pod, path):
    if found := re.fullmatch(r"metadata\.annotations\['(.+)'\]", path):
        return pod["metadata"].get("annotations", {}).get(found[1], "")
    return {"status.podIP": POD_IP}[path]
