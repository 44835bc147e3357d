"""A cluster of real daemons for the length of one test, which must leave the host as it found it."""

import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from berth.client import Client
from berth.client.location import local_address, local_token
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import Actor, fetch
from tests.e2e.harness.machine import Machine, address_of
from tests.e2e.harness.puppets import Puppet
from tests.e2e.harness.waiting import PATIENCE_S, eventually

# Long enough that a loaded machine never loses a node by accident. A test that wants one lost asks for less.
NODE_TIMEOUT = "60s"
SHORT_NODE_TIMEOUT = "5s"


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.machines = []
        """The server's comes first."""
        self.clean_ups = ExitStack()
        """Run last, once no daemon and no task is left."""
        self.last_cleared = None
        """The number of the last event that is an earlier test's."""
        self._clients = {}
        self._threads = ThreadPoolExecutor(16)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with ExitStack() as in_any_case:
            for machine in self.machines:
                in_any_case.callback(shutil.rmtree, machine.folder, ignore_errors=True)
            in_any_case.push(self.clean_ups)
            in_any_case.callback(self._threads.shutdown)
            for machine in self.machines:
                in_any_case.callback(machine.scrub)
            in_any_case.callback(self._print_output)
            if self.machines:
                self._end_cleanly()

    def _end_cleanly(self):
        for machine in self.machines:
            if not (machine.running or machine.retired):
                machine.start()
        self.check()
        for machine in reversed(self.machines):
            assert machine.retired or machine.interrupt() == 0
            assert machine.leftovers() == []
            assert "Traceback" not in machine.output

    def check(self):
        """What `berth check` asks, once every node is there to answer."""
        eventually(lambda: not self.client.check_report()["unchecked"])
        problems = self.client.check()
        assert problems == [], problems  # The long soak runs without pytest, which would show them.

    def clear(self):
        """Delete all that was applied, which must leave nothing on the host."""
        self.check()
        workloads = ("quota", "route", "servicealias", "cronjob", "actor", "job", "stream", "service", "template")
        for kind in (*workloads, "volume", "image", "pool", "config", "secret", "queue", "flavor", "topology"):
            for each in list(self.client.objects(kind, namespace="*")):
                name, namespace = each["metadata"]["name"], each["metadata"]["namespace"] or "default"
                if (kind, name) != ("pool", "default"):
                    self.client.delete(kind, name, namespace=namespace)
                    self.client.wait(kind, name, "deleted", namespace=namespace)
        eventually(lambda: not any(machine.leftovers() or machine.snapshots() for machine in self.machines))
        eventually(lambda: not any(machine.disks() for machine in self.machines))
        assert not any("Traceback" in machine.output for machine in self.machines)
        self.last_cleared = max((event["seq"] for event in self.client.events(namespace="*", limit=1)), default=None)

    def _print_output(self):
        """pytest shows this only if the test has failed."""
        for machine in self.machines:
            print(f"--- {machine.folder.name} ---\n{machine.output}")

    # Machines. Each takes its daemon's flags, and the options of `Machine`.

    def up(self, *flags, name="n1", node_timeout=NODE_TIMEOUT, **options):
        ports = ("--port", "0", "--router-port", "0")
        return self._add(name, ("up", *ports, "--node-name", name, "--node-timeout", node_timeout, *flags), options)

    def server(self, *flags, name="server", node_timeout=NODE_TIMEOUT, **options):
        # Its agents must find it again after a restart. A bound socket that never listens keeps the port for it.
        keeper = self.clean_ups.enter_context(socket.socket())
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        port = keeper.getsockname()[1]
        return self._add(name, ("server", "--port", port, "--node-timeout", node_timeout, *flags), options)

    def agent(self, name="n1", *flags, env=None, **options):
        joining = {"BERTH_SERVER": self.api_url, "BERTH_TOKEN": self.token("agent")}
        arguments = ("agent", "--name", name, "--router-port", "0", *flags)
        return self._add(name, arguments, options | {"env": joining | (env or {})})

    def agents(self, **flags_by_name):
        """Several, which start side by side."""
        nodes = [self.agent(name, *flags, wait=False) for name, flags in flags_by_name.items()]
        for node in nodes:
            node.wait_until_ready()
        return nodes

    def _add(self, name, arguments, options):
        wait = options.pop("wait", True)
        machine = Machine(self.folder / name, self.folder / f"{name}.log", arguments, **options)
        self.machines.append(machine)
        machine.launch()
        if wait:
            machine.wait_until_ready()
        return machine

    @property
    def node(self):
        """The only node."""
        (node,) = (machine for machine in self.machines if machine.is_node)
        return node

    # The ways in. Each follows the daemons through a restart.

    @property
    def api_url(self):
        return local_address(self.machines[0].folder)

    @property
    def client(self):
        return self.client_with(local_token(self.machines[0].folder))

    def client_with(self, token):
        if (key := (self.api_url, token)) not in self._clients:
            self._clients[key] = self.clean_ups.enter_context(Client([self.api_url], token))
        return self._clients[key]

    @property
    def router(self):
        return self.machines[-1].router

    def api(self, method, path, body=None, *, token=None):
        """A request to the API as it is given. The token is the admin's unless there is one, and "" is none."""
        token = local_token(self.machines[0].folder).strip() if token is None else token
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        return fetch(address_of(self.api_url), method, path, body, headers)

    def cli(self, *arguments, **options):
        return self.machines[0].run(*arguments, **options)

    def follow(self, *arguments):
        """A command that goes on, to be read from as it prints."""
        process = self.clean_ups.enter_context(self.machines[0].spawn(*arguments, stdout=subprocess.PIPE))
        self.clean_ups.callback(process.kill)
        return process

    def meanwhile(self, function, *arguments):
        """Call a function on another thread, and return its future."""
        return self._threads.submit(function, *arguments)

    # Shorthand.

    def token(self, role, namespace=None):
        return self.client.create_token(role, namespace=namespace)["token"]

    def apply(self, *documents):
        return self.client.apply(documents)

    def status(self, kind, name):
        return self.client.get(kind, name)["status"]

    def names(self, kind):
        return [each["metadata"]["name"] for each in self.client.objects(kind)]

    def wait(self, kind, name, state):
        return self.client.wait(kind, name, state, timeout_s=PATIENCE_S).get("status")

    def delete(self, kind, name):
        self.client.delete(kind, name)
        self.wait(kind, name, "deleted")

    def logs(self, kind, name, **options):
        return b"".join(self.client.logs(kind, name, **options)).decode()

    def places(self, kind, name):
        """The node of each of its instances."""
        return sorted(instance["node"] for instance in self.status(kind, name)["instances"])

    def service(self, name, **options):
        """A service that is running."""
        return Puppet(self, name, **options).start()

    def template(self, runtime, name="counter", *, workers=4, **options):
        """A template that is ready, in a pool of the same name."""
        self.apply(manifests.pool(name, workers), manifests.template(runtime, name, pool=name, **options))
        self.wait("template", name, "Ready")

    def actor(self, name, template="counter"):
        self.apply(manifests.actor(name, template))
        return Actor(self, name)

    def actors(self, runtime, *names, template="counter", **options):
        """Actors of a new template."""
        self.template(runtime, template, **options)
        return [self.actor(name, template) for name in names]

    def workers(self, pool="counter"):
        """The name of the actor on each of a pool's workers, or None."""
        statuses = (worker["status"] for worker in self.client.objects("worker"))
        return [each["actor"] and each["actor"].partition("/")[2] for each in statuses if each["pool"] == pool]
