"""A service whose replicas a test steers, for stories about readiness, updates, order and places."""

import json
import socket
import threading
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from tests.e2e.harness.actors import fetch
from tests.e2e.harness.manifests import document

PROGRAM = Path(__file__).with_name("puppet_program.py").read_text()


class Replica(NamedTuple):
    node: str
    pid: int


class Puppet:
    """Nothing is applied until `apply` or `start`. `first` is a shell script that each replica begins with."""

    def __init__(self, cluster, name="web", *, first=None, task=None, **spec):
        self.name, self.host = name, f"{name}.default.localhost"
        self._cluster, self._task, self._spec = cluster, task or {}, spec
        if first:
            self._task = self._task | {"command": ["sh", "-c", f"{first}; exec python3 -S puppet.py"]}
        _stage(cluster).mkdir(exist_ok=True)

    # Changing it.

    def document(self, version="v1", *, task=None, **spec):
        task = {"command": ["python3", "-S", "puppet.py"], "ready": {"http": "/ready"}} | self._task | (task or {})
        task["env"] = {"NAME": self.name, "VERSION": version, "STAGE": str(_stage(self._cluster))} | task.get("env", {})
        task["files"] = {"puppet.py": PROGRAM} | task.get("files", {})
        return document("Service", self.name, self._spec | spec | {"task": task})

    def apply(self, *version, **changes):
        self._cluster.apply(self.document(*version, **changes))
        return self

    def start(self, *version, **changes):
        self.apply(*version, **changes).wait("Running")
        return self

    @contextmanager
    def flagged(self, flag, whom="all"):
        """For the length of the block, all its replicas behave so, or else one version or attempt."""
        (path := _stage(self._cluster) / f"{self.name}.{flag}.{whom}").touch()
        try:
            yield
        finally:
            path.unlink()

    # Through the router.

    def get(self, path="/", router=None):
        reply = fetch(router or self._cluster.router, "GET", path, headers={"Host": self.host})
        assert reply.status == 200, reply.body
        return reply.json

    def who(self, router, path="/who"):
        """The replica that answers a request which enters at this address; with "/db", that of its dependency."""
        return Replica(**self.get(path, router))

    def answering(self, field="attempt"):
        """Who answers. Idle replicas take turns, so a few requests meet them all."""
        return {self.get()[field] for _ in range(8)}

    @contextmanager
    def under_requests(self):
        """Gives the growing list of answers. A request that fails, fails the block."""
        answers, over = [], threading.Event()

        def ask():
            while not over.wait(0.01):
                # It has a body, so the router may not cover up a failure by sending it again.
                reply = fetch(self._cluster.router, "GET", "/", b"once", {"Host": self.host})
                assert reply.status == 200, reply.body
                answers.append(reply.json)

        askers = [self._cluster.meanwhile(ask) for _ in range(2)]
        try:
            yield answers
        finally:
            over.set()
            for asker in askers:
                asker.result()

    # In the API.

    @property
    def status(self):
        return self._cluster.status("service", self.name)

    @property
    def condition(self):
        status = self.status
        return status["state"], status["reason"]

    @property
    def attempts(self):
        return [instance["attempt"] for instance in self.status["instances"]]

    @property
    def places(self):
        return self._cluster.places("service", self.name)

    @property
    def history(self):
        return self._cluster.client.describe("service", self.name)["history"]

    @property
    def events(self):
        return list(self._cluster.client.events(kind="service", name=self.name, after=self._cluster.last_cleared))

    def wait(self, state):
        return self._cluster.wait("service", self.name, state)


def diary(cluster):
    """What the programs of all its services have done so far, in order, such as "web starts"."""
    path = _stage(cluster) / "diary"
    return path.read_text().splitlines() if path.exists() else []


def apply_file(cluster, *documents, flags=(), **options):
    """`berth apply`, as opposed to the API's."""
    return cluster.cli("apply", "-f", "-", *flags, stdin=json.dumps(documents), **options)


def reserved_port(cluster):
    """A port that a program with SO_REUSEADDR can listen on, and that no other test is given meanwhile."""
    keeper = cluster.clean_ups.enter_context(socket.socket())
    keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    keeper.bind(("127.0.0.1", 0))
    return keeper.getsockname()[1]


def _stage(cluster):
    """Each test that borrows a cluster has a stage of its own."""
    return cluster.folder / f"stage-{cluster.last_cleared or 0}"
