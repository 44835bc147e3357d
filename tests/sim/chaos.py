"""One seeded run: users and faults at random, then healing, then deleting everything.

python -m tests.sim.chaos 0 10000     runs these seeds on every core, and lists those that fail
python -m tests.sim.chaos 1234        replays one, and prints its trace
"""

import math
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress

from berth.agent.machine.events import LeaveAsked
from berth.core.events import CordonAsked, DeleteAsked, DrainAsked
from berth.kinds.actor.calls import CallArrived
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import (
    AlarmAsked,
    CancelAlarmAsked,
    DeadlineAsked,
    ForkAsked,
    HoldAsked,
    KeepAwakeAsked,
    NameAsked,
    PauseAsked,
    ResumeAsked,
    RollBackAsked,
    SuspendAsked,
    UnnameAsked,
)
from berth.kinds.actor.rollout_requests import RolloutAsked
from berth.kinds.route import record as routes
from berth.kinds.route.requests import Issued
from berth.kinds.route.sites import Claim
from berth.kinds.stream.handlers import ResubmitAsked
from berth.kinds.volume.requests import RecoverAsked
from berth.model.api.status import Reason, State
from berth.model.errors import BerthError
from berth.model.names import HOSTNAME_LABEL, Key, Kind
from berth.model.spec.cluster_objects import CpuPools
from tests.sim.harness.cluster import CONVERGENCE_S, Berth, document, task
from tests.sim.harness.host import Condition, Pull
from tests.sim.harness.tenants import Tenant
from tests.sim.harness.world import Odds

STORM_S = 60

ACTORS = [f"a{n}" for n in range(5)]
JOBS = ["j0", "j1", "j2", "j3"]
SERVICES = ["s0", "s1", "s2"]
STREAMS = ["f0", "f1"]


class Storm:
    def __init__(self, berth):
        self.berth, self.world, self.server = berth, berth.world, berth.server
        self.pick = berth.world.random.choice

    def users(self):
        return {
            self.request: 30,
            self.create_actor: 6,
            self.suspend: 4,
            self.resume: 4,
            self.call: 4,
            self.branch: 5,
            self.set_alarm: 3,
            self.roll_out: 1,
            self.submit_job: 8,
            self.change_template: 1,
            self.change_pool: 1,
            self.delete: 2,
            self.change_service: 4,
            self.call_service: 5,
            self.change_stream: 3,
            self.resubmit: 1,
            self.change_config: 1,
            self.cordon: 1,
            self.change_queue: 2,
            self.change_flavor: 1,
            self.change_cpu_pools: self.pick([0, 2]),
        }

    def faults(self):
        return [
            self.crash_server,
            self.crash_agent,
            self.cut_off,
            self.kill_task,
            self.reboot,
            self.leave,
            self.delete_node,
            self.flap,
            self.damage,
            self.afflict,
            self.slow_down,
        ]

    def blow(self):
        # Each seed has its own mix, with some faults absent: a fault that is always there hides others.
        rates = {name: self.pick([0, 0, 0.002, 0.02]) for name in vars(Odds())}
        self.world.odds = Odds(**rates)
        weights = self.users() | {fault: self.pick([0, 0.2, 1]) for fault in self.faults()}
        end = self.world.now + STORM_S
        while self.world.now < end:
            self.berth.wait(self.pick([0.001, 0.01, 0.1, 0.3, 1]))
            [move] = self.world.random.choices(list(weights), list(weights.values()))
            if self.server.engine:
                with suppress(BerthError):
                    move()

    def end_crash_loops(self):
        """A service that keeps exiting is never at rest, and rightly so."""
        for name in SERVICES:
            service = self.server.cluster.workload(Key.of(Kind.SERVICE, name))
            if service and any(
                version.spec.task.command[0] != "serve" for version in service.revisions if version.resolved
            ):
                self.server.step(DeleteAsked(service.key))

    def _node(self):
        return self.pick(list(self.berth.nodes.values()))

    def _actor(self):
        return Key.of(Kind.ACTOR, self.pick(ACTORS))

    def _recovery(self):
        return {"acceptTimeout": self.pick(["1s", "8s"]), "startTimeout": "10s", "maxFailures": self.pick([2, 5])}

    # Users.

    def request(self):
        self._node().request(self._actor().host, self.pick([0.002, 0.002, 0.2, 3]), self.pick([2, 30, math.inf]))

    def call_service(self):
        self._node().request(Key.of(Kind.SERVICE, self.pick(SERVICES + STREAMS)).host, self.pick([0.002, 3]))

    def change_service(self):
        name = self.pick(SERVICES)
        others = [each for each in (*SERVICES, "j0") if each != name]
        self.berth.service(
            name,
            self.pick(["serve", "serve", "serve v2", "hang", "missing", "exit 0 3", "exit 1 3"]),
            self.pick([{}, {"cpu": "500m"}, {"gpu": "1"}]),
            self.pick([{}, {"MODE": {"config": "settings", "key": "mode"}}]),
            replicas=self.pick([0, 1, 2, 2, 3]),
            update=self.pick(["replace", "rolling", "rolling"]),
            restart=self.pick(["always", "always", "onFailure", "never"]),
            recovery=self._recovery(),
            **self.pick([{}, {}, self._queueing()]),
            **self.pick([{}, {}, {}, {"node": self._node().name}, {"tcpPort": 5432}]),
            **self.pick([{}, {}, {"dependsOn": {self.pick(others): self.pick(["running", "succeeded"])}}]),
        )

    def change_stream(self):
        def stage():
            script = self.pick(["serve"] * 6 + ["serve v2", "hang", "missing", "exit 0 3", "exit 1 3"])
            scaling = {"max": 3, "every": "1s", "coolDown": "2s", "rules": [{"metric": "cpu", "below": "10"}]}
            extra = self.pick([{}, {}, {"onePerNode": True}, {"spreadBy": "rack"}, {"autoscale": scaling}])
            return {"workers": self.pick([1, 1, 2, 3]), "script": script, "cpu": self.pick(["0", "250m"]), **extra}

        spec = {"recovery": self._recovery() | {"resubmit": self.pick([True, True, False])}}
        spec |= self.pick([{}, {}, self._queueing(), {"timeLimit": "9s"}, {"endWhenUnwatched": "9s"}])
        self.berth.stream(self.pick(STREAMS), spec, **{name: stage() for name in self.pick(["a", "ab", "ba"])})

    def resubmit(self):
        self.server.step(ResubmitAsked(Key.of(Kind.STREAM, self.pick(STREAMS)), "a", self.pick([0, 1])))

    def change_config(self):
        self.berth.config(mode=self.pick("abc"))

    def cordon(self):
        key = Key.of(Kind.NODE, self._node().name)
        self.server.step(self.pick([DrainAsked(key), CordonAsked(key, True), *[CordonAsked(key, False)] * 3]))

    def create_actor(self):
        expiry = self.pick([{}, {}, {}, {"lifetime": "3s"}, {"deleteAfterIdle": "1s"}])
        deadline = {"deadline": {"after": self.pick(["2s", "20s"]), "then": self.pick(["delete", "pause", "pause"])}}
        expiry |= self.pick([{}, {}, {}, deadline, deadline | {"autoResume": True, "deleteAfterPause": "9s"}])
        own = self.pick([{}, {}, {"env": {"MODE": {"config": "settings", "key": "mode"}}}, {"resources": {"cpu": "1"}}])
        self.berth.apply(document("Actor", self._actor().name, template=self.pick(["t0", "t1"]), **expiry, **own))

    def set_alarm(self):
        key, name = self._actor(), self.pick("xy")
        setting = AlarmAsked(key, name, self.pick([0, 1, 10, 40]), self.pick([None, "/tick"]))
        self.server.step(self.pick([setting] * 4 + [CancelAlarmAsked(key, name)]))

    def roll_out(self):
        key = Key.of(Kind.ACTOR_TEMPLATE, self.pick(["t0", "t1"]))
        if self.pick([False, True]):
            self.change_template(key.name)
        self.server.step(RolloutAsked(key, undo=self.pick([False, False, True]), wipe=self.pick([False, True, True])))

    def suspend(self):
        key = self._actor()
        self.server.step(self.pick([SuspendAsked(key)] * 4 + [PauseAsked(key), DeadlineAsked(key, 3)]))

    def resume(self):
        key, source = self._actor(), self.pick([Source.LATEST] * 8 + list(Source))
        self.server.step(ResumeAsked(key, source))
        if source is not Source.LATEST:
            self.berth.referee.forgive(key)

    def call(self):
        """As for a command, whose caller may then go away before its node has asked."""
        if (node := self.server.cluster.nodes.get(self._node().name)) and node.link:
            self.server.step(CallArrived(self._actor(), node.name))

    def branch(self):
        key, name = self._actor(), self.pick("xy")
        forks = [ForkAsked(key, self._actor().name, snapshot) for snapshot in (None, name)]
        naming = [NameAsked(key, name), NameAsked(key, name), UnnameAsked(key, name), RollBackAsked(key, name)]
        self.server.step(self.pick([*forks, *naming, SuspendAsked(key, briefly=True), KeepAwakeAsked(key, 8)]))

    def submit_job(self):
        script = self.pick(["exit 0 0", "exit 0 2", "exit 0 9", "exit 0 30", "exit 1 1", "missing"])
        program = task(script, cpu=self.pick(["500m", "1"]))
        if self.server.cluster.settings(CpuPools):
            pools = self.pick(
                [{}, {"exclusive": 1}, {"exclusive": 2}, {"shared": "500m"}, {"exclusive": 1, "shared": 1}]
            )
            program |= {"cpuPools": pools, "numa": self.pick(["preferred", "strict"]) if pools else "preferred"}
        shape = self.pick(
            [
                {"task": program},
                {"task": program, "count": 3},
                {"task": program, "count": 3, "minCount": 1},
                {"task": program, "count": 2, "completions": 4},
                {"task": program | {"runtime": "gvisor"}, "count": self.pick([1, 2]), "onPreemption": "checkpoint"},
                {
                    "groups": [
                        {"name": "leader", "task": program},
                        {"name": "workers", "count": 2, "task": task(script)},
                    ]
                },
            ]
        )
        extra = self.pick(
            [
                {},
                {},
                {"topology": {"required": "rack"}},
                {"topology": {"preferred": "rack"}},
                {"repair": "gang"},
                {"timeLimit": "5s"},
                {"deleteAfter": "3s"},
                {"suspend": True},
            ]
        )
        recovery = self._recovery() | {"resubmit": self.pick([True, True, False])}
        self.berth.apply(document("Job", self.pick(JOBS), recovery=recovery, **shape, **extra, **self._queueing()))

    def _queueing(self):
        return {"queue": self.pick([None, "qa", "qb"]), "priority": self.pick([0, 0, 1, 2])}

    def change_queue(self, name=None):
        limits = self.pick([{}, {}, {"borrowingLimit": "1"}, {"lendingLimit": "1"}])
        flavors = self.pick([[None], [None], ["f"], ["f", None]])
        quota = [{"flavor": each, "resources": {"cpu": {"nominal": self.pick("123"), **limits}}} for each in flavors]
        self.berth.queue(
            name or self.pick(["qa", "qb"]),
            "root",
            self.pick(["never", "lowerPriority", "lowerOrNewerEqualPriority"]),
            self.pick(["never", "lowerPriority", "any", "fairShare"]),
            {
                "quota": quota,
                "order": self.pick(["bestEffort", "strict"]),
                "stop": self.pick(["none"] * 8 + ["hold", "drain"]),
            },
        )

    def change_cpu_pools(self):
        pools = {}
        for core in "0123":
            pools.setdefault(self.pick(["exclusive", "exclusive", "shared", "default"]), []).append(core)
        self.berth.cpu_pools(**{pool: ",".join(cores) for pool, cores in pools.items()})

    def change_flavor(self):
        self.berth.apply(
            document("Topology", self.pick(["default", "t"]), levels=self.pick([["rack"], ["rack", HOSTNAME_LABEL]])),
            document("Flavor", "f", nodeLabels=self.pick([{}, {"rack": "r0"}]), topology=self.pick([None, "t"])),
        )

    def change_template(self, name=None):
        self.berth.template(
            name or self.pick(["t0", "t1"]),
            self.pick(["serve"] * 8 + ["serve v2", "hang", "missing", "exit 1 4"]),
            {"memory": self.pick(["256Mi", "1Gi"]), "cpu": "250m"},
            {"freezeAfter": self.pick(["0s", "1s", "never"]), "suspendAfter": self.pick(["2s", "20s", "never"])},
            pool=self.pick(["default", "p"]),
            start=self.pick(["boot", "clone"]),
            saveEvery=self.pick(["5s", "5s", "1m", "never"]),
            **self.pick([{}, {}, self._queueing()]),
            recovery=self._recovery(),
        )

    def change_pool(self):
        self.berth.pool("p", workers=self.pick([1, 2, 2, 3]))

    def delete(self):
        others = [(Kind.JOB, "j0"), (Kind.JOB, "j1"), (Kind.ACTOR_TEMPLATE, "t0"), (Kind.WORKER_POOL, "p")]
        others += [(Kind.QUEUE, "qa"), (Kind.FLAVOR, "f"), (Kind.TOPOLOGY, "t"), (Kind.CPU_POOLS, "pools")]
        others += [(Kind.SERVICE, name) for name in SERVICES] + [(Kind.STREAM, "f0")]
        self.server.step(DeleteAsked(self.pick([self._actor(), self._actor(), Key.of(*self.pick(others))])))

    # Faults.

    def _outage_s(self):
        return self.pick([0.1, 2, 7, 15])

    def crash_server(self):
        self.server.crash(self._outage_s())

    def crash_agent(self):
        self._node().crash(self._outage_s())

    def cut_off(self):
        node = self._node()
        node.cut_off = True
        self.world.later(self._outage_s(), setattr, node, "cut_off", False)

    def kill_task(self):
        host = self._node().host
        host.kill(self.pick([*host.processes, None]))

    def reboot(self):
        node = self._node()
        node.crash(self._outage_s())
        node.host.reboot()

    def leave(self):
        node = self._node()
        node.tell(LeaveAsked())
        self.world.later(self._outage_s(), node.start)

    def delete_node(self):
        self.berth.delete_node(self._node(), force=self.pick([False, True]))

    def flap(self):
        node = self._node()
        node.set_ready(attempt := self.pick([*node.host.processes, None]), False)
        self.world.later(self._outage_s(), node.set_ready, attempt, True)

    def afflict(self):
        """An actor blocks for a while, or for longer than the run, or is saved on its way out."""
        processes = (each for node in self.berth.nodes.values() for each in node.host.processes.values())
        if process := self.pick([*(each for each in processes if each.launch.actor and each.launch.routed), None]):
            stuck = [Condition(stuck_until=self.world.now + span_s) for span_s in (8, 25, math.inf)]
            process.condition = self.pick([*stuck, Condition(exits_after_s=1)])

    def slow_down(self):
        host = self._node().host
        host.pull = Pull(self.pick([2, 25]), stalls=self.pick([False, False, True]))
        self.world.later(self._outage_s(), setattr, host, "pull", None)

    def damage(self):
        node = self._node()
        node.crash(self._outage_s())
        node.journal.pop(attempt := self.pick([*node.journal, None]), None)
        if attempt in node.host.starts and attempt not in node.host.processes:
            node.host.starts.remove(attempt)  # No trace of its run is left, so the node may be asked for it again.


class WorkStorm(Storm):
    """Actors stay awake while they are at work, and requests leave some behind."""

    def change_template(self, name=None):
        idle = {"freezeAfter": self.pick(["0s", "1s"]), "suspendAfter": "2s", "awakeWhileAtWork": True}
        self.berth.template(name or self.pick(["t0", "t1"]), self.pick(["serve", "serve v2"]), {"memory": "1Gi"}, idle)

    def request(self):
        for node in self.berth.nodes.values():
            for process in filter(node.host.answers, node.host.processes.values()):
                if process.launch.actor and self.world.chance(0.1):
                    process.condition = process.condition._replace(works_until=self.world.now + self.pick([1, 20]))
        super().request()


class TenantStorm(Storm):
    """A second namespace competes for the pools and the nodes, and Quotas come and go."""

    def users(self):
        return super().users() | {self.compete: 15, self.change_quota: 3, self.branch: 10}

    def compete(self):
        tenant, name = Tenant(self.berth, "other"), self.pick(ACTORS)
        if not self.server.view(Key.of(Kind.ACTOR_TEMPLATE, "counter", "other")):
            tenant.template(fields={"resources": {"memory": "256Mi"}}, pool=self.pick(["default", "p"]))
        actor = tenant.apply("Actor", name, template="counter")
        self.server.step(KeepAwakeAsked(actor.key, self.pick([0, 30])))
        self._node().request(actor.key.host, self.pick([0.002, 20]), 30)

    def change_quota(self):
        spec = {"queue": self.pick([None, "qa", "qb"]), "actors": self.pick([None, 3])}
        quota = Tenant(self.berth, self.pick(["default", "other"])).quota(**spec, storage=self.pick([None, "1", "1Gi"]))
        if self.world.chance(0.3):
            self.server.step(DeleteAsked(quota.key))


class SaveStorm(Storm):
    """Actors have the cluster to themselves, and their programs work, so that they live to be saved."""

    def users(self):
        seldom = dict.fromkeys(
            (self.suspend, self.resume, self.branch, self.change_pool, self.delete, self.cordon), 0.5
        )
        return seldom | {
            self.request: self.pick([8, 40]),
            self.create_actor: 6,
            self.call_out: 1,
            self.set_alarm: 2,
            self.roll_out: 0.5,
        }

    def create_actor(self):
        self.berth.apply(document("Actor", self._actor().name, template=self.pick(["t0", "t1"])))

    def change_template(self, name=None):
        idle = {"freezeAfter": self.pick(["0s", "4s", "never"]), "suspendAfter": self.pick(["5s", "never"])}
        every = self.pick(["2s", "5s", "never"])
        self.berth.template(name, "serve", {"memory": "256Mi"}, idle, pool="p", saveEvery=every)

    def call_out(self):
        if process := self.pick([*self._node().host.processes.values(), None]):
            process.calls_out = not process.calls_out


class VolumeStorm(Storm):
    """Every kind has volumes or host folders. Operators drain nodes, and give up on some that are away."""

    def users(self):
        changes = dict.fromkeys((self.change_service, self.submit_job, self.cordon), 3)
        seldom = (self.change_stream, self.suspend, self.resume, self.branch, self.delete, self.delete_data, self.grow)
        changes |= {self.create_actor: 4, self.capture: 2, self.roll_out: 0.5, self.set_alarm: 1}
        often = {self.request: 12, self.write: 15, self.recover: self.pick([0, 6])}
        return often | changes | dict.fromkeys(seldom, 1)

    def faults(self):
        return [*(fault for fault in super().faults() if fault != self.afflict), self.lose_disk]

    def _task(self, script, *, alone, folders=False):
        own, named = {"path": "/data", "size": "1Gi"}, {"path": "/shared", "volume": "v"}
        choices = [{"volumes": [own]}] * 3 + [{"volumes": [named | {"readOnly": True}]}]
        choices += [{"volumes": [named]}, {"volumes": [own, named]}] if alone else []
        choices += [{"mounts": [{"host": "/srv", "path": "/data"}]}] * 2 if folders else []
        return task(script, cpu=self.pick(["100m", "500m"])) | {"runtime": "gvisor"} | self.pick(choices)

    def change_service(self):
        replicas, script = self.pick([0, 1, 1, 1, 2]), self.pick(["serve"] * 3 + ["serve v2", "hang", "exit 1 3"])
        spec = {"replicas": replicas, "update": self.pick(["replace", "rolling"]), "recovery": self._recovery()}
        spec |= self.pick([{}, {}, {}, self._queueing(), {"node": self._node().name}])
        program = self._task(script, alone=replicas < 2, folders=True)
        self.berth.apply(document("Service", self.pick(SERVICES), task=program, **spec))

    def change_stream(self):
        script = self.pick(["serve", "serve", "serve v2", "hang"])
        stage = {"name": "a", "workers": self.pick([1, 2]), "task": self._task(script, alone=False, folders=True)}
        self.berth.apply(document("Stream", "f0", stages=[stage], recovery=self._recovery()))

    def submit_job(self):
        count, script = self.pick([1, 1, 2]), self.pick(["exit 0 0", "exit 0 9", "exit 0 30", "exit 1 1"])
        extra = [{}, {"onPreemption": "checkpoint"}, {"topology": {"required": "rack"}}, {"minCount": 1}]
        spec = {"count": count, "recovery": self._recovery(), **self.pick(extra), **self._queueing()}
        self.berth.apply(document("Job", self.pick(JOBS[:2]), task=self._task(script, alone=count == 1), **spec))

    def change_template(self, name=None):
        idle = {"freezeAfter": self.pick(["0s", "never"]), "suspendAfter": self.pick(["2s", "20s"])}
        program = self._task(self.pick(["serve", "serve", "serve v2", "exit 1 4"]), alone=True)
        if not self.berth.thing(Kind.VOLUME, "v").exists:
            self.grow()
        self.berth.apply(document("ActorTemplate", name, task=program, idle=idle, pool="p", saveEvery="5s"))

    def create_actor(self):
        self.berth.apply(document("Actor", self._actor().name, template=self.pick(["t0", "t1"])))

    def capture(self):
        """As the server makes a fork or a named snapshot, but that it tries once, and may not end its hold."""
        key, name = self._actor(), self.pick("xy")
        self.server.step(HoldAsked(key, name, 3))
        self.server.step(SuspendAsked(key, briefly=True))
        self.berth.wait(1)
        if self.server.engine:
            self.server.step(
                self.pick([ForkAsked(key, self._actor().name), NameAsked(key, name), NameAsked(key, name)])
            )
            self.server.step(HoldAsked(key, name))

    def grow(self):
        self.berth.apply(document("Volume", "v", size=self.pick(["1Gi", "2Gi"])))

    def write(self):
        host = self._node().host
        if process := self.pick([*(each for each in host.processes.values() if not each.launch.actor), None]):
            host.write(process)

    def recover(self):
        keys = [self._actor(), Key.of(Kind.SERVICE, self.pick(SERVICES)), Key.of(Kind.STREAM, "f0")]
        keys += [Key.of(Kind.JOB, "j0"), Key.of(Kind.VOLUME, "v"), Key.of(Kind.NODE, self._node().name)]
        self.server.step(RecoverAsked(self.pick(keys)))

    def delete_data(self):
        keys = [Key.of(Kind.SERVICE, self.pick(SERVICES)), Key.of(Kind.VOLUME, self.pick(["v", "s0-0-data"]))]
        self.server.step(DeleteAsked(self.pick(keys), volumes=True))

    def lose_disk(self):
        """One that is at rest, and that the server knows to exist or has a current copy of."""
        node, cluster = self._node(), self.server.cluster
        in_use = {each.disk for process in node.host.processes.values() for each in process.launch.volumes}
        known = (volume for record in cluster.objects.values() for volume in record.volumes)
        disks = [each.disk for each in known if (each.required or each.current) and each.disk not in in_use]
        node.host.disks.pop(self.pick([*disks, None]), None)


class RouteStorm(Storm):
    """Routes of several namespaces come and go, and get certificates."""

    def users(self):
        return super().users() | {self.change_route: 15, self.certify: 5, self.give_hosts: 3}

    def change_route(self):
        namespace, name = self.pick(["default", "default", "x", "y"]), self.pick(["r0", "r1"])
        if self.world.chance(0.3):
            self.server.step(DeleteAsked(Key.of(Kind.ROUTE, name, namespace)))
            return
        host = self.pick(["a.example.com", "*.example.com", "a.x.localhost", "*.y.localhost"])
        route = document("Route", name, host=host, paths=[{"prefix": f"/{name}", "to": self.pick(ACTORS + SERVICES)}])
        route["metadata"]["namespace"] = namespace
        self.berth.apply(route)

    def give_hosts(self):
        quota = document("Quota", "hosts", hosts=self.pick([[], [], ["a.example.com"], ["*.y.localhost"]]))
        quota["metadata"]["namespace"] = self.pick(["default", "x", "y"])
        self.berth.apply(quota)

    def certify(self):
        if claim := self.pick([*self.server.cluster.table(Claim).values(), None]):
            made = routes.Certificate(
                source=routes.Source(routes.CLUSTER), issuer="", chain=self.world.new_id(), key="", expires_at=2**32
            )
            self.server.step(Issued(claim.lead.key, claim.lead.spec.host, made))


VOLUME_SEEDS = range(5, 10**6, 8)


def run(seed, berth=None):
    berth = berth or Berth(seed)
    usual = {14: WorkStorm, 10: RouteStorm, 6: TenantStorm}.get(seed % 16, Storm)
    storm = (SaveStorm if seed % 4 == 3 else VolumeStorm if seed in VOLUME_SEEDS else usual)(berth)
    berth.server.lazy = storm.pick([False, True, True])
    for n in range(storm.pick([1, 2, 3])):
        node = berth.add_node(
            f"n{n}",
            {"rack": f"r{n // 2}"},
            cpu="2",
            memory=storm.pick(["1Gi", "2Gi"]),
            tasks="8",
            gpu="2",
            shares_store=n == 0 and storm.pick([False, True]),
        )
        node.host.cuts_connections, node.host.save_takes_s = storm.pick([False, True]), storm.pick([0.01, 0.05, 1])
    storm.change_config()
    storm.change_pool()
    storm.change_flavor()
    for name in ("qa", "qb"):
        storm.change_queue(name)
    for name in ("t0", "t1"):
        storm.change_template(name)
    storm.blow()

    berth.heal()
    berth.until(lambda: True)
    storm.end_crash_loops()
    berth.settle(CONVERGENCE_S)
    assert not [node.refusal for node in berth.nodes.values() if node.refusal]
    for name in ACTORS:
        _must_answer(berth, berth.thing(Kind.ACTOR, name))

    berth.clear_away()


def _must_answer(berth, actor):
    """An actor that is well wakes, unless it has a reason that the user is shown, or its program exits in mid-call."""
    if not actor.exists or actor.state is State.PENDING:
        return
    if (record := berth.server.stored(actor.key)).expires_at or record.idle_life_s:
        return
    for node in berth.nodes.values():
        request = node.request(actor.key.host, patience_s=30)
        berth.until(lambda request=request: request.status, within_s=90)
        if request.process and request.process.condition.stuck_until > request.delivered_at and request.status != 200:
            berth.until(lambda: actor.status.reason is Reason.NOT_ANSWERING or not actor.status.instances)
            continue
        if request.status == 502 and request.process and request.process.exited_unasked:
            continue
        assert request.status == 200 or request.reason in set(Reason), f"{actor.key} does not answer: {request}"


def replay(seed):
    berth = Berth(seed)
    try:
        run(seed, berth)
    finally:
        for at, who, what in berth.world.trace:
            print(f"{at - berth.world.trace[0][0]:8.3f} {who:6} {what}")


def run_seeds(seeds):
    for seed in seeds:
        try:
            run(seed)
        except Exception as error:
            error.add_note(f"Replay it with: python -m tests.sim.chaos {seed}")
            raise


def _failure_of(seed):
    try:
        run(seed)
    except Exception as error:
        return f"Seed {seed} fails: {error!r:.200}"
    return None


def survey(seeds):
    failures = 0
    with ProcessPoolExecutor() as processes:
        for failure in filter(None, processes.map(_failure_of, seeds, chunksize=10)):
            print(failure, flush=True)
            failures += 1
    print(f"{len(seeds) - failures} passed, {failures} failed")
    return bool(failures)


if __name__ == "__main__":
    match [int(argument) for argument in sys.argv[1:]]:
        case [seed]:
            replay(seed)
        case [first, end]:
            sys.exit(survey(range(first, end)))
        case _:
            sys.exit(__doc__)
