"""A data folder in the machine, with `berth up` running on it in one of the ways that users start it."""

import json
import re
import secrets
import shlex

from tests.vm.image import CHECKOUT, ROOT
from tests.vm.machine import eventually

WAYS = ("login", "sudo", "unprivileged", "unit", "container", "crowded-container")
TASKS = "/sys/fs/cgroup/system.slice/berth-*.scope/berth-*-tasks"
"""The cgroup of all the tasks of root's installation."""
SANDBOX = {"runtime": "gvisor", "image": "host"}
CLEAN = "Nothing is stuck, leaked or stale."

CONTAINERFILE = (ROOT / "deploy/Containerfile").read_text()
# There is no registry to build the image from. This stands in for it, with the machine's own programs.
CONTAINER = f"""
mkdir -p /srv/container/usr /srv/container/tmp
for link in bin sbin lib lib64; do ln -sfn usr/$link /srv/container/$link; done
podman run --detach --name=berth --privileged --network=host --stop-timeout=900 \
    --stop-signal={re.search(r"^STOPSIGNAL (.*)", CONTAINERFILE, re.MULTILINE)[1]} \
    --env-file=/etc/environment --env=BERTH_DATA_DIR \
    --volume=/usr:/usr:ro --volume={CHECKOUT}:{CHECKOUT}:ro --volume={CHECKOUT}/deploy:/opt/berth:ro \
    --volume=/etc/passwd:/etc/passwd:ro --volume=$BERTH_DATA_DIR:$BERTH_DATA_DIR --rootfs /srv/container \
"""
ENTRYPOINT = shlex.join(json.loads(re.search(r"^ENTRYPOINT (.*)", CONTAINERFILE, re.MULTILINE)[1]))

UNIT = """
install -m 644 deploy/berth-up.service /etc/systemd/system/
mkdir -p /etc/berth
{{ cat /etc/environment; echo "BERTH_OPTIONS={options}"; }} >/etc/berth/up.env
systemctl daemon-reload
systemctl enable --now berth-up
"""


def manifest(kind, name, *, namespace="default", **spec):
    metadata = {"name": name, "namespace": namespace}
    return json.dumps({"apiVersion": "berth/v1", "kind": kind, "metadata": metadata, "spec": spec})


class Installation:
    def __init__(self, vm, shells, way, *, source=None, options=""):
        """With `source`, the code in that folder of the machine runs in place of this checkout's."""
        self.vm, self.way, self.source = vm, way, source
        self._shells, self._options = shells, options
        self.folder = "/var/lib/berth" if way == "unit" else f"/var/lib/berth-{way}-{secrets.token_hex(2)}"
        self._port = 7400 + 10 * WAYS.index(way)
        self._owner = "user" if way == "unprivileged" else "root"
        vm.run(f"install -d -m 700 -o {self._owner} {self.folder}")

    def start(self):
        options = f"--port {self._port} --router-port {self._port + 1} {self._options}"
        variables = f"BERTH_DATA_DIR={self.folder}" + (f" PYTHONPATH={self.source}" if self.source else "")
        up = f"berth up {options} >>/tmp/berth-{self.way}.log 2>&1 &"
        match self.way:
            case "login":
                self._shells["root"].run(f"{variables} {up}")
            case "sudo":
                self._shells["user"].run(f"sudo $(cat /etc/environment) {variables} {up}")
            case "unprivileged":
                self._shells["user"].run(f"{variables} {up}")
            case "unit":
                self.vm.run(UNIT.format(options=options))
            case "container":
                self.run(f"{CONTAINER} {ENTRYPOINT} up {options}")
            case "crowded-container":
                self.run(f"{CONTAINER} tini -- berth up {options}")
        self.await_readiness()

    def await_readiness(self):
        probe = f"curl --silent --fail http://127.0.0.1:{self._port}/readyz"
        eventually(lambda: '"ok":true' in self.vm.run(probe, check=False).replace(" ", ""))

    def run(self, script, **options):
        """As root, with `berth` speaking to this installation."""
        return self.vm.run(f"export BERTH_DATA_DIR={self.folder}\n{script}", **options)

    def apply(self, manifests):
        return self.run("berth apply -f -", given=manifests)

    def job(self, name, script, *, task, **spec):
        """The lines that a shell script prints."""
        self.apply(manifest("Job", name, task=task | {"command": ["sh", "-c", script]}, **spec))
        return self.run(f"berth logs --follow job {name}").splitlines()

    def fetch(self, name, *, namespace="default"):
        host = f"Host: {name}.{namespace}.localhost"
        return self.vm.run(f"curl --silent --fail-with-body -H '{host}' http://127.0.0.1:{self._port + 1}/")

    def count(self, actor):
        return json.loads(self.fetch(actor))["count"]

    def send(self, signal):
        """Signal the agent, and wait for its end."""
        wait = "while kill -0 $pid 2>/dev/null; do sleep 1; done"
        self.run(f"pid=$(cat $BERTH_DATA_DIR/agent.lock); kill -{signal} $pid; {wait}")

    def remove(self):
        print(self.vm.run(f"cat /tmp/berth-{self.way}.log; rm /tmp/berth-{self.way}.log", check=False))
        if self.way == "unit":
            print(self.vm.run("journalctl --no-pager --lines=100 --unit='berth-*'"))
        if self.way.endswith("container"):
            self.vm.run("podman stop berth")
            print(self.vm.run("podman logs berth; podman rm berth"))
        else:
            self.run(f"HOME=~{self._owner} setpriv --reuid={self._owner} berth down")
        if self.way == "unit":
            self.vm.run("systemctl disable --now berth-up")
        self.vm.run(f"rm -r {self.folder}")
