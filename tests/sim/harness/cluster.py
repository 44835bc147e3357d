"""A whole simulated Berth, with the small vocabulary that stories and the chaos runs are told in."""

from berth.core.events import ApplyAsked, CordonAsked, DeleteAsked, DrainAsked
from berth.core.nodes.maintenance import left_to_drain
from berth.formats.native import read_documents
from berth.kinds.actor.record import Source
from berth.kinds.actor.requests import PauseAsked, ResumeAsked, SuspendAsked
from berth.kinds.actor.wakes import Operation
from berth.model.api.status import State
from berth.model.cpus import Core
from berth.model.link.messages import CHECKPOINT_TIMEOUT_S, NodeInfo
from berth.model.names import HOSTNAME_LABEL, Key, Kind
from berth.model.quantities import amounts
from berth.model.runtimes import RuntimeName
from tests.sim.harness import checks
from tests.sim.harness.alarms import Courier
from tests.sim.harness.node import Node
from tests.sim.harness.server import STORE_ID, Server
from tests.sim.harness.world import Odds, World

LEASE_S = 5
CONVERGENCE_S = CHECKPOINT_TIMEOUT_S + 120
"""The longest that one hung action is waited for, and time for the retries after it."""
AWAKE = {"freezeAfter": "never", "suspendAfter": "never"}


def document(kind, name, **spec):
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def task(script="serve", **resources):
    return {"command": script.split(), "resources": resources, "stopGrace": "2s"}


class Thing:
    """An object, as a user sees it."""

    def __init__(self, berth, key):
        self._berth, self.key = berth, key

    @property
    def exists(self):
        return self._berth.server.view(self.key) is not None

    @property
    def status(self):
        return self._berth.server.view(self.key).status

    @property
    def state(self):
        return self.status.state

    @property
    def attempt(self):
        return self.status.instances[0].attempt

    @property
    def attempts(self):
        return [instance.attempt for instance in self.status.instances]

    @property
    def nodes(self):
        return sorted(instance.node for instance in self.status.instances)

    @property
    def events(self):
        return [each.reason for each in self._berth.server.events if (each.kind, each.name) == self.key[::2]]

    def becomes(self, state, within_s=60):
        self._berth.until(lambda: self.state is state, within_s)
        return self


class Berth:
    def __init__(self, seed=0):
        self.world = World(seed)
        self.server = Server(self.world, LEASE_S)
        self.nodes = {}
        self.referee = checks.Referee(self)
        self.server.on_commit = self.referee.committed
        self.courier = Courier(self)
        self.world.after_each_step = self.referee.after_step

    def wait(self, duration_s):
        self.world.run(duration_s)

    def until(self, condition, within_s=60):
        assert self.world.run(within_s, lambda: self.server.engine and self.server.is_durable() and condition())

    def settle(self, within_s=60):
        """Let time pass until the cluster is at rest and its records are true."""
        deadline = self.world.now + within_s
        while checks.unsettled(self) and self.world.now < deadline:
            self.wait(max(0.05, (self.world.now - deadline + within_s) / 10))
        assert not (left := checks.unsettled(self)), left

    # Building.

    def add_node(
        self,
        name,
        labels=(),
        taints=(),
        runtimes=RuntimeName,
        shares_store=False,
        cores=None,
        no_volumes=None,
        router_domains=(),
        **capacity,
    ):
        info = NodeInfo(
            name=name,
            installation=self.world.new_id(),
            labels={HOSTNAME_LABEL: name, **dict(labels)},
            capacity=amounts({"cpu": "4", "memory": "4Gi", "tasks": "20"} | capacity),
            runtimes=frozenset(runtimes),
            taints=dict(taints),
            gpus=tuple(map(str, range(int(capacity.get("gpu", 0))))),
            snapshot_folder=STORE_ID if shares_store else name,
            cores=cores or tuple(Core((cpu, cpu + 4), numa=cpu // 2) for cpu in range(4)),
            has_cpusets=True,
            no_volumes=no_volumes,
            fires_alarms=True,
            serves_sites=True,
            router_domains=router_domains,
            changes_outbound=True,
        )
        node = self.nodes[name] = Node(self.world, self.server, info, self.nodes, self.referee.auditor)
        node.on_served = self.referee.served
        self.until(lambda: node.machine.joined)
        return node

    def apply(self, *documents):
        manifests = read_documents(list(documents))
        self.server.step(ApplyAsked(manifests))
        return Thing(self, manifests[-1].key)

    def pool(self, name="default", **spec):
        return self.apply(document("WorkerPool", name, **spec))

    def template(self, name="counter", script="serve", resources=(), idle=AWAKE, **spec):
        return self.apply(document("ActorTemplate", name, task=task(script, **dict(resources)), idle=idle, **spec))

    def actor(self, name="a", template="counter", **spec):
        if not self.thing(Kind.ACTOR_TEMPLATE, template).exists:
            self.template(template).becomes(State.READY)
        return self.apply(document("Actor", name, template=template, **spec))

    def job(self, name="job", script="exit 0 1", resources=(), **spec):
        return self.apply(document("Job", name, task=task(script, **dict(resources)), **spec))

    def service(self, name="web", script="serve", resources=(), env=(), **spec):
        return self.apply(document("Service", name, task=task(script, **dict(resources)) | {"env": dict(env)}, **spec))

    def queue(self, name="q", parent=None, within="never", reclaim="never", spec=(), **nominal):
        quota = [{"resources": {resource: {"nominal": text} for resource, text in nominal.items()}}] if nominal else []
        preemption = {"withinQueue": within, "reclaim": reclaim}
        return self.apply(
            document("Queue", name, parent=parent, **{"quota": quota, "preemption": preemption, **dict(spec)})
        )

    def cpu_pools(self, name="pools", selector=(), **cpus):
        """Each pool's type is the beginning of its name."""
        pools = {pool: {"type": pool.partition("_")[0], "cpus": text} for pool, text in cpus.items()}
        return self.apply(document("CpuPools", name, nodeSelector=dict(selector), pools=pools))

    def pinned(self, name="pinned", script="serve", numa="preferred", spec=(), **pools):
        return self.apply(document("Job", name, task=task(script) | {"cpuPools": pools, "numa": numa}, **dict(spec)))

    def stream(self, name="flow", spec=(), **stages):
        """Each stage is a number of workers, or its fields with a `script` and a `cpu`."""

        def stage(name, workers=1, script="serve", cpu="0", **fields):
            return {"name": name, "workers": workers, "task": task(script, cpu=cpu), **fields}

        listed = [stage(each, its) if isinstance(its, int) else stage(each, **its) for each, its in stages.items()]
        return self.apply(document("Stream", name, stages=listed, **dict(spec)))

    def config(self, name="settings", kind="Config", **data):
        return self.apply(document(kind, name, data=data))

    def thing(self, kind, name):
        return Thing(self, Key.of(kind, name))

    # Using.

    def send(self, thing, takes_s=0.002, via=None):
        return (via or next(iter(self.nodes.values()))).request(thing.key.host, takes_s)

    def call(self, thing, via=None):
        request = self.send(thing, via=via)
        self.until(lambda: request.status)
        return request

    def count_to(self, actor, count):
        while self.call(actor).count < count:
            pass

    def suspend(self, actor):
        """None, or the error that the user is given."""
        return self._operate(SuspendAsked(actor.key), Operation.SUSPEND)

    def pause(self, actor):
        return self._operate(PauseAsked(actor.key), Operation.SUSPEND)

    def resume(self, actor, source=Source.LATEST, run_for_s=None):
        if source is not Source.LATEST:
            self.referee.forgive(actor.key)
        return self._operate(ResumeAsked(actor.key, source, run_for_s), Operation.RESUME)

    def _operate(self, event, operation):
        self.until(lambda: True)
        self.wait(0.02)
        self.server.conclusions = []
        self.server.step(event)

        def answers():
            return [each for each in self.server.conclusions if (each.key, each.operation) == (event.key, operation)]

        self.until(answers, within_s=400)
        return answers()[0].error

    def delete(self, thing):
        self.server.step(DeleteAsked(thing.key))
        self.until(lambda: not thing.exists)

    def drain(self, node):
        key = Key.of(Kind.NODE, node.name)
        self.server.step(DrainAsked(key))
        self.until(lambda: not left_to_drain(self.server.cluster, key))

    def uncordon(self, node):
        self.server.step(CordonAsked(Key.of(Kind.NODE, node.name), False))

    def delete_node(self, node, force=False):
        self.server.step(DeleteAsked(Key.of(Kind.NODE, node.name), force))
        self.referee.disowned_nodes.add(node.name)

    def heal(self):
        """End every fault, and from now on restart whatever agent goes down."""
        self.world.odds = Odds()
        self.server.start()
        for node in self.nodes.values():
            node.cut_off = False
            node.start()
        self.world.later(5, self.heal)

    def clear_away(self):
        """Delete everything, and require that nothing is left anywhere."""
        self.heal()
        self.until(lambda: True)
        keys = [key for key in self.server.rows if isinstance(key, Key)]
        for key in sorted(keys, key=lambda key: key.kind in (Kind.CONFIG, Kind.SECRET)):
            if key != Key.of(Kind.WORKER_POOL, "default") and key.kind is not Kind.VOLUME and self.server.view(key):
                self.server.step(DeleteAsked(key))
        self.settle(CONVERGENCE_S)
        for key in [key for key in self.server.cluster.objects if key.kind is Kind.VOLUME]:
            self.server.step(DeleteAsked(key))
        self.settle(CONVERGENCE_S)
        self.wait(1)
        assert not (left := checks.remains(self)), left

    def busy_workers(self, pool="default"):
        return self.thing(Kind.WORKER_POOL, pool).status.busy
