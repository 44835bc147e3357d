"""Where jobs would go: the real engine, run in memory against nodes that exist only on paper.

The clock all but stands still, so nothing finishes, times out or comes due. The nodes start nothing, and stop at
once whatever they are told to stop, so a preemption is played to its end.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import count

from msgspec import Struct
from msgspec.structs import replace

from berth.core.admission.review import Review
from berth.core.engine import Engine
from berth.core.events import ApplyAsked, FrameArrived, Input, ServerResumed, TimePassed
from berth.core.state.outcome import Send
from berth.core.status.views import view_record
from berth.kinds.catalog import policies
from berth.kinds.job.spec import Job
from berth.kinds.node.validation import Node
from berth.model.api.status import Reason
from berth.model.attempts import Ending, Phase
from berth.model.cpus import MAX_CPUS, Core
from berth.model.errors import Invalid
from berth.model.link.messages import FromNode, Hello, NodeFrame, NodeInfo, Orders, Report, Reports, Want
from berth.model.names import DEPENDABLE, HOSTNAME_LABEL
from berth.model.quantities import CPU, DEFAULT_TASKS, TASKS, amounts
from berth.model.runtimes import RuntimeName
from berth.model.spec.manifests import Manifest

MAX_ROUNDS = 10_000
"""Of stopping victims and scheduling again, after one apply."""

_LEASE_S = 3600.0
_TICK_S = 1e-9  # Enough to tell which of two jobs came first.
_STOPPED = Ending(Reason.STOPPED, "It was stopped.")


class Forecast(Struct, frozen=True, kw_only=True):
    name: str
    fits: bool
    nodes: dict[str, int]
    """How many members go on each."""
    message: str | None
    """Why it does not fit."""


def simulate(documents: Sequence[Manifest]) -> list[Forecast]:
    """Submit the Jobs in order, after all else, and say where each stands once the last is in."""
    cluster = _PaperCluster()
    cluster.review(documents)
    for node in documents:
        if isinstance(node, Node) and node.spec.ready:
            cluster.join(node)
    cluster.apply([_unhindered(each) for each in documents if not isinstance(each, Job | Node)])
    jobs = [each for each in documents if isinstance(each, Job)]
    at_first = []
    for job in jobs:
        cluster.apply([_unhindered(job)])
        at_first.append(cluster.forecast(job))
    # A later job may evict an earlier one. A job that never fitted keeps the reason that it met on arrival.
    at_last = map(cluster.forecast, jobs)
    return [last if first.fits or last.fits else first for first, last in zip(at_first, at_last, strict=True)]


def _unhindered(manifest: Manifest) -> Manifest:
    """The question is whether there is room, so a workload waits for nothing else."""
    if isinstance(manifest, Job):
        return replace(manifest, spec=replace(manifest.spec, depends_on={}, suspend=False))
    if manifest.kind in DEPENDABLE:
        return replace(manifest, spec=replace(manifest.spec, depends_on={}))
    return manifest


class _PaperCluster:
    """An engine, and the nodes' ends of its links."""

    def __init__(self) -> None:
        ids = (f"{number:026}" for number in count())
        self._engine = Engine((), policies(), lease_s=_LEASE_S, new_id=ids.__next__, store_id="paper")
        self._now = 0.0
        self._frame_numbers: list[Iterator[int]] = []
        self._to_stop: dict[int, list[str]] = {}
        self._step(ServerResumed())

    def review(self, documents: Sequence[Manifest]) -> None:
        """Refuse what one apply of them all would refuse, and count the Nodes in saying which is at fault."""
        manifests = {index: each for index, each in enumerate(documents) if not isinstance(each, Node)}
        try:
            Review(self._engine.cluster, list(manifests.values()))
        except Invalid as error:
            index = None if error.document is None else list(manifests)[error.document]
            raise Invalid(error.message, document=index, path=error.path) from None

    def join(self, node: Node) -> None:
        name, capacity = node.metadata.name, amounts(node.spec.capacity)
        info = NodeInfo(
            name=name,
            installation=name,
            labels={HOSTNAME_LABEL: name} | node.metadata.labels,
            capacity={TASKS: DEFAULT_TASKS} | capacity,
            cores=tuple(Core((cpu,)) for cpu in range(min(capacity.get(CPU, 0) // 1000, MAX_CPUS))),
            runtimes=frozenset(RuntimeName),
            taints=node.spec.taints,
        )
        self._frame_numbers.append(count(1))
        self._say(len(self._frame_numbers) - 1, Hello(info, cluster=None, era="", revision=0, stamp=0, reports=[]))

    def apply(self, manifests: Sequence[Manifest]) -> None:
        self._step(ApplyAsked(manifests))
        for _ in range(MAX_ROUNDS):
            self._step(TimePassed())
            alarm = self._engine.next_alarm()
            if not self._to_stop and (alarm is None or alarm > self._now):
                return
            to_stop, self._to_stop = self._to_stop, {}
            for link, attempts in to_stop.items():
                self._say(link, Reports([Report(attempt, Phase.ENDED, ending=_STOPPED) for attempt in attempts]))
        raise AssertionError(f"scheduling did not come to rest in {MAX_ROUNDS} rounds")

    def forecast(self, job: Job) -> Forecast:
        cluster = self._engine.cluster
        status = view_record(cluster, cluster.objects[job.key]).status
        nodes = dict(Counter(instance.node for instance in status.instances))
        why_not = None if nodes else status.message
        return Forecast(name=job.metadata.name, fits=bool(nodes), nodes=nodes, message=why_not)

    def _say(self, link: int, message: FromNode) -> None:
        self._step(FrameArrived(link, NodeFrame(next(self._frame_numbers[link]), message)))

    def _step(self, event: Input) -> None:
        self._now += _TICK_S
        for effect in self._engine.step(event, self._now).effects:
            if isinstance(effect, Send) and isinstance(orders := effect.frame.message, Orders):
                for order in orders.orders:
                    if order.want is not Want.RUN:
                        self._to_stop.setdefault(effect.connection, []).append(order.attempt)
