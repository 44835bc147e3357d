"""One tenant of E2B's protocol: its key, and the ways to call with it."""

import json
import os
import subprocess

import pytest

from berth.net.e2b import API_PATH, SANDBOX_PATH
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.machine import address_of
from tests.programs import e2b_clients

_VARIABLES = {}
"""By server and namespace, since a command takes long to start."""


class E2b:
    def __init__(self, cluster, namespace="default"):
        self._cluster, known_as = cluster, (cluster.folder, cluster.api_url, namespace)
        if known_as not in _VARIABLES:
            _VARIABLES[known_as] = json.loads(cluster.cli("e2b", "env", "-n", namespace, "-o", "json").stdout)
        self.variables = _VARIABLES[known_as]
        self.key = self.variables["E2B_API_KEY"]

    def point_clients_here(self, monkeypatch):
        for name in list(os.environ):
            if name.startswith("E2B_") or name.lower().endswith("_proxy"):
                monkeypatch.delenv(name)
        for name, value in self.variables.items():
            monkeypatch.setenv(name, value)

    def api(self, method, path, body=None, headers=None):
        """A request to the control plane, as it is given."""
        return self._fetch(method, API_PATH + path, body, {"X-API-Key": self.key} | (headers or {}))

    def envd(self, sandbox, method, path, body=None, headers=None):
        """A request into one of the Python client's sandboxes, as it is given."""
        own = {"E2b-Sandbox-Id": sandbox.sandbox_id, "X-Access-Token": sandbox._envd_access_token}
        return self._fetch(method, SANDBOX_PATH + path, body, own | (headers or {}))

    def visit(self, sandbox, port, headers=None):
        """A request to `get_host`. Not every resolver knows that a name under `localhost` is this machine."""
        host = sandbox.get_host(port)
        address = (self._cluster.router[0], int(host.rpartition(":")[2]))
        return fetch(address, "GET", "/", headers={"Host": host} | (headers or {}))

    def old_python(self, script):
        """What a script prints under `e2b` 2.31.0."""
        return self.run(e2b_clients.OLD_PYTHON, script)

    def node(self, script):
        """What a CommonJS script prints. It can require `e2b` and `@e2b/code-interpreter`."""
        return self.run("node", script, NODE_PATH=str(e2b_clients.NODE_MODULES))

    def _fetch(self, method, path, body, headers):
        return fetch(address_of(self._cluster.api_url), method, path, body, headers)

    def run(self, *command, **variables):
        if not e2b_clients.is_installed():
            pytest.fail("E2B's other clients are not installed: run `make real-programs`.", pytrace=False)
        env = {"PATH": os.environ["PATH"], **self.variables, **variables}
        done = subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stderr
        return done.stdout
