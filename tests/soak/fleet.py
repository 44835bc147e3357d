"""What is soaked: the servers and three nodes, each with a network namespace and a small disk of its own."""

import os
import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cached_property
from unittest.mock import patch

from obstore.store import from_url

from berth.cli.commands.cluster.daemons import ROUTER_PORT
from berth.client import Client
from berth.client.location import local_token
from berth.net.addresses import API_PORT
from tests.contract.layout import Layout, remove_from_podman
from tests.e2e.harness import cpus
from tests.e2e.harness.cluster import Cluster
from tests.e2e.harness.faults import SmallDisk
from tests.e2e.harness.network import USER, Network
from tests.servers import postgres, seaweed
from tests.soak.users import patiently

NODE_TIMEOUT_S = 8
RACKS = {"a": "left", "b": "left", "c": "right"}
PINNING_NODE = "c"
SNAPSHOT_CACHES = {"a": "10Gi", "b": "60Mi", "c": "0"}
"""So that wakes come from images, from packs, and from the server."""


class Fleet(Cluster):
    def __init__(self, folder, network):
        super().__init__(folder)
        self.network, self.disks = network, {}
        self.servers, self.nodes = [], []
        self.store = self.bucket = None
        self._faults, self._disturbed_at = Counter(), time.monotonic()

    def add_server(self, name, *flags, env):
        site = self._site(name, "256m")
        options = {"name": name, "node_timeout": f"{NODE_TIMEOUT_S}s", "prefix": site.prefix, "env": env}
        self.servers.append(self.server("--host", site.address, "--port", API_PORT, *flags, **options))

    def add_node(self, name):
        site = self._site(name, "768m")
        flags = ("--router-host", site.address, "--router-port", ROUTER_PORT, "--label", f"rack={RACKS[name]}")
        flags += ("--capacity", "cpu=4,memory=4Gi", *cpus.described(self))
        flags += ("--snapshot-cache", SNAPSHOT_CACHES[name])
        joining = {"BERTH_SERVER": ",".join(self._addresses)}
        self.nodes.append(self.agent(name, *flags, env=joining, prefix=site.prefix, wait=False))

    def _site(self, name, disk_size):
        self.disks[name] = self.clean_ups.enter_context(SmallDisk(self.folder / name, disk_size))
        return self.network[name]

    @property
    def _addresses(self):
        return [f"https://{self.network[server.name].address}:{API_PORT}" for server in self.servers]

    @cached_property
    def client(self):
        """It follows the leader, and does not wait for a server that is away."""
        return self.clean_ups.enter_context(Client(self._addresses, local_token(self.servers[0].folder)))

    @cached_property
    def routers(self):
        return [(self.network[node.name].address, ROUTER_PORT) for node in self.nodes]

    @cached_property
    def image(self):
        (self.folder / "image").mkdir()
        layout = Layout(self.folder / "image")
        self.clean_ups.callback(remove_from_podman, layout.mark)
        layout.build("soak")
        return layout.reference

    @contextmanager
    def afflicted(self, machine):
        self._faults[machine] += 1
        try:
            yield
        finally:
            if machine in self.servers:
                self._disturbed_at = time.monotonic()
            self._faults[machine] -= 1

    def faults_on(self, *machines):
        return sum(self._faults[machine] for machine in machines)

    @property
    def undisturbed_s(self):
        """How long the servers have been left alone. Their return gives every deadline a fresh period."""
        return 0 if self.faults_on(*self.servers) else time.monotonic() - self._disturbed_at

    def wait_until_whole(self):
        def every_node_is_in_touch():
            ended = {machine.name: machine.process.returncode for machine in self.machines if not machine.running}
            assert not ended, f"daemons have ended by themselves, with these exit codes: {ended}"
            return [node["status"]["state"] for node in self.client.objects("node")] == ["Ready"] * len(self.nodes)

        patiently(every_node_is_in_touch)
        for machine in self.machines:
            machine.wait_until_ready()

    def chunks_left(self):
        """On any disk, or in the object store."""
        left = [*self.folder.glob("*/node/snapshots/.packed/**/pack-*"), *self.folder.glob("snapshots/**/pack-*")]
        if self.store:
            with patch.dict(os.environ, self.store.env):
                left += (each["path"] for each in from_url(self.bucket).list().collect())
        return left

    def require_no_traceback(self):
        assert not [machine.name for machine in self.machines if "Traceback" in machine.output]

    def _print_output(self):
        """There is too much of it. It stays in the folder."""


@contextmanager
def fleet_in(folder, on_postgres, in_folder):
    with ExitStack() as stack:
        network = stack.enter_context(Network())
        database = stack.enter_context(postgres(USER)).new_database() if on_postgres else None
        store = None if in_folder else stack.enter_context(seaweed(USER))
        fleet = stack.enter_context(Fleet(folder, network))
        fleet.store, fleet.bucket = store, store.new_bucket() if store else None
        flags = ("--snapshots", fleet.bucket or folder / "snapshots", *(("--database", database) if database else ()))
        for name in ("s1", "s2") if database else ("server",):
            fleet.add_server(name, *flags, env=store.env if store else {})
        for name in RACKS:
            fleet.add_node(name)
        fleet.wait_until_whole()
        yield fleet
