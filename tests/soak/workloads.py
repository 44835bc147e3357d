"""Users of every other kind: configs, services, queued and pinned jobs, a schedule and a stream."""

import json
from contextlib import closing, suppress
from http.client import HTTPConnection
from itertools import count

from berth.model.errors import NotFound
from berth.stream.deploy import manifest
from tests.e2e.harness import manifests
from tests.e2e.harness.actors import fetch
from tests.e2e.harness.manifests import document
from tests.e2e.harness.puppets import Puppet
from tests.soak.fleet import PINNING_NODE
from tests.soak.users import RECOVERY, User, patiently

MAX_OPEN_JOBS = 6
PIPELINE = """
from berth.stream import parameter, pushed

edition = parameter("edition", 0)
pipeline = pushed().key_by(int, stage="out").events().map(lambda number: [number, edition]).sink()
"""


def users(fleet, chance):
    return [sort(fleet, chance) for sort in (Writing, Deploying, Submitting, Streaming, Draining)]


class Writing(User):
    """Writes Configs two at a time. Both change or neither does, and a write that was acknowledged stays."""

    pause_s = 0.2

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance)
        self._numbers, self._acknowledged = count(1), {}

    def act(self):
        pair, number = self.chance.randrange(20), next(self._numbers)
        self._require_kept(pair)
        self.fleet.apply(*(document("Config", f"{side}-{pair}", {"data": {"n": str(number)}}) for side in "xy"))
        self._acknowledged[pair] = number
        self.tally["writes"] += 1

    def _require_kept(self, pair):
        if pair in self._acknowledged:
            assert self._read(f"x-{pair}") >= self._acknowledged[pair], f"a write to pair {pair} is lost"

    def _read(self, name):
        try:
            return int(self.client.get("config", name)["spec"]["data"]["n"])
        except NotFound:
            return 0

    def verify(self):
        for pair in self._acknowledged:
            self._require_kept(pair)
            assert self._read(f"x-{pair}") == self._read(f"y-{pair}"), f"half of a write to pair {pair} is lost"


class Deploying(User):
    """Updates and scales a service on each runtime. The plain one depends on the container."""

    pause_s = 2.0

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance)
        self._versions, self._wanted = count(1), {}
        self._tasks = {"container": {}, "plain": {"runtime": "process"}, "boxed": {"runtime": "gvisor"}}
        for name in self._tasks:
            self._deploy(name)

    def _deploy(self, name):
        version = f"v{next(self._versions)}"
        spec = {"recovery": RECOVERY, "update": self.chance.choice(["rolling", "replace"]), "spreadBy": "rack"}
        if name == "container":
            page = json.dumps({"version": version})
            task = {"image": self.fleet.image, "user": "0", "command": ["httpd", "-f", "-p", "$(PORT)", "-h", "/www"]}
            task |= {"files": {"/www/index.html": page}, "stopGrace": "1s"}
            service = document("Service", name, spec | {"task": task})
        else:
            spec |= {"replicas": self.chance.randint(1, 3), "dependsOn": {"container": "running"}}
            task = self._tasks[name] | {"stopGrace": "2s", "live": {"http": "/live", "every": "1s"}}
            service = Puppet(self.fleet, name, task=task, **spec).document(version)
        self._wanted.setdefault(name, set()).add(version)
        self.fleet.apply(service)
        self._wanted[name] = {version}
        self.tally["deploys"] += 1

    def act(self):
        name = self.chance.choice(list(self._tasks))
        if self.chance.random() < 0.15:
            self._deploy(name)
        elif self._version_at(self.chance.choice(self.fleet.routers), name):
            self.tally["service requests"] += 1

    def _version_at(self, router, name):
        reply = fetch(router, "GET", "/", headers={"Host": f"{name}.default.localhost"})
        assert reply.status in (200, 502, 503), reply
        return reply.status == 200 and reply.json["version"]

    def verify(self):
        for name, wanted in self._wanted.items():
            patiently(lambda name=name: self.fleet.status("service", name)["state"] == "Running")
            for router in self.fleet.routers:
                version = patiently(lambda name=name, router=router: self._version_at(router, name))
                assert version in wanted, f"{name} is shown as up to date, and {version} answers in place of {wanted}"


class Submitting(User):
    """Submits more jobs than two queues have quota for. Each member leaves a mark, by which success is checked."""

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance)
        self._marks = fleet.folder / "marks"
        self._marks.mkdir()
        self._numbers, self._open, self._doubtful = count(), {}, set()
        quota = [{"resources": {"cpu": {"nominal": "300m"}}}]
        team = {"parent": "all", "quota": quota, "preemption": {"withinQueue": "lowerPriority", "reclaim": "any"}}
        pools = {"fast": {"type": "exclusive", "cpus": "1"}, "common": {"type": "shared", "cpus": "0"}}
        tick = {"schedule": "* * * * *", "keep": 2, "job": manifests.job("tick", "true")["spec"]}
        fleet.apply(
            document("Queue", "all", {}),
            *(document("Queue", name, team) for name in ("red", "blue")),
            document("CpuPools", "cores", {"pools": pools, **manifests.on_node(PINNING_NODE)}),
            document("CronJob", "tick", tick),
        )

    def act(self):
        self._collect()
        if len(self._open) < MAX_OPEN_JOBS:
            name = f"job-{next(self._numbers)}"
            job = self._job(name)
            self._open[name] = job["spec"]["count"]
            self._doubtful.add(name)
            self.fleet.apply(job)
            self._doubtful.remove(name)

    def _job(self, name):
        queued = {"queue": self.chance.choice(["red", "blue"]), "priority": self.chance.randrange(3)}
        small = {"resources": {"cpu": "100m"}}
        members, spec, task = self.chance.choice(
            [
                (3, queued | {"topology": {"required": "rack"}}, small),
                (2, queued, small),
                (1, queued | {"onPreemption": "checkpoint"}, small | {"runtime": "gvisor"}),
                (1, queued, small | {"runtime": "podman", "image": self.fleet.image, "user": "0"}),
                (1, {}, {"cpuPools": {"fast": "1"}}),
            ]
        )
        folder = "/marks" if "runtime" in task else "marks"
        script = f"sleep {self.chance.randrange(6)}; : >{folder}/{name}.$BERTH_INDEX"
        mounts = [{"host": str(self._marks), "path": folder}]
        return manifests.job(name, script, count=members, spec=spec | {"recovery": RECOVERY}, mounts=mounts, **task)

    def _collect(self):
        """Delete those that have ended. Returns whether none is left."""
        states = {job["metadata"]["name"]: job["status"]["state"] for job in self.client.objects("job")}
        for name, members in list(self._open.items()):
            assert name in states or name in self._doubtful, f"{name} was acknowledged, and is gone"
            assert states.get(name) != "Failed", self.client.why("job", name)
            if states.get(name) == "Succeeded":
                assert len(list(self._marks.glob(f"{name}.*"))) == members, f"{name} succeeded without doing its work"
                self._doubtful.add(name)
                self.client.delete("job", name)
                self.tally["jobs done"] += 1
            if states.get(name) in (None, "Succeeded"):
                del self._open[name]
        return not self._open

    def verify(self):
        patiently(self._collect)


class Streaming(User):
    """Feeds a pipeline, and scales, resubmits and upgrades it."""

    def __init__(self, fleet, chance):
        super().__init__(fleet, chance)
        self._host, self._editions, self._numbers = {"Host": "flow.default.localhost"}, count(), count()
        self._file = fleet.folder / "flow.py"
        self._file.write_text(PIPELINE)
        self._wanted = set()
        self.upgrade()

    def act(self):
        self.chance.choices([self.push, self.scale, self.resubmit, self.upgrade], [60, 1, 1, 1])[0]()

    def push(self):
        numbers = [next(self._numbers) for _ in range(50)]
        reply = fetch(self.chance.choice(self.fleet.routers), "POST", "/events", json.dumps(numbers), self._host)
        assert reply.status in (202, 429, 502, 503), reply
        self.tally["events pushed"] += reply.json["accepted"] if reply.status == 202 else 0
        return reply.status == 202 and numbers

    def scale(self):
        self.client.scale_stage("flow", self.chance.randint(1, 3), stage="out")

    def resubmit(self):
        self.client.resubmit("flow", 0, stage=self.chance.choice(["source", "out"]))

    def upgrade(self):
        edition = next(self._editions)
        stream = manifest(
            self._file, name="flow", namespace="default", parameters={"edition": str(edition)}, workers={}
        )
        stream["spec"]["recovery"] = RECOVERY
        for stage in stream["spec"]["stages"]:
            stage["task"]["stopGrace"] = "2s"
        self._wanted.add(edition)
        self.fleet.apply(stream)
        self._wanted = {edition}
        self.tally["deploys"] += 1

    def verify(self):
        patiently(lambda: self.fleet.status("stream", "flow")["state"] == "Running" and self._carries_everything())

    def _carries_everything(self):
        with closing(HTTPConnection(*self.chance.choice(self.fleet.routers), timeout=5)) as connection:
            connection.request("GET", "/", headers=self._host)
            response = connection.getresponse()
            if response.status != 200 or not response.readline() or not (pushed := self.push()):
                return False
            awaited, seen = set(pushed), set()
            for number, edition in (json.loads(line[5:]) for line in response if line.startswith(b"data:")):
                assert number not in seen, f"event {number} came twice"
                seen.add(number)
                if edition in self._wanted and seen >= awaited:
                    return True
        return False


class Draining(User):
    """Drains a node now and then, and takes it back into use. As often as not, that node has the service's volume."""

    pause_s = 3.0
    """Before its first drain, so that a short storm has one."""

    def act(self):
        holders = [each["status"]["node"] for each in self.client.objects("volume") if each["status"]["node"]]
        any_node = self.tally["drains begun"] % 2 or not holders
        node = self.chance.choice([each.name for each in self.fleet.nodes] if any_node else holders)
        self.pause_s = 40.0
        self.tally["drains begun"] += 1
        try:
            self.client.drain(node, timeout_s=15)
            self.tally["drains"] += 1
        finally:
            patiently(lambda: self.client.uncordon(node))

    def verify(self):
        """A drain whose caller gave up may reach a paused server after the uncordon."""
        for node in self.fleet.nodes:
            with suppress(NotFound):
                if self.fleet.status("node", node.name)["cordoned"]:
                    self.client.uncordon(node.name)
