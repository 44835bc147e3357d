"""Puts a worker's parts together, and takes it from its start to one of its ends.

It begins when its version serves. When its input has finished it flushes its windows, tells the next stage, and exits.
When it is told to stop it does the same, once its senders have ended their links: a version that is stopped all at once
therefore drains from the source down.
"""

import asyncio
from collections.abc import Callable

from berth.model.api.streams import Discovery, Figures, StageWorkers
from berth.model.errors import Invalid
from berth.net.addresses import LOOPBACK
from berth.stream.pipeline import Pipeline
from berth.stream.processing.ledger import Ledger
from berth.stream.processing.processor import Output, Processor
from berth.stream.processing.watermarks import Flowing
from berth.stream.sources import Context, Followed, Pulled, Pushed
from berth.stream.worker import http
from berth.stream.worker.discovery import Watch
from berth.stream.worker.engine import Engine
from berth.stream.worker.front import Front
from berth.stream.worker.identity import Identity
from berth.stream.worker.intakes import FollowedIntake, Intake, PulledIntake
from berth.stream.worker.pulse import Pulse
from berth.stream.worker.subscribers.subscribers import Audience
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.subscribers.taps import Taps
from berth.stream.worker.transport.messages import BEAT_S, SILENCE_S, AnyRequest, Delivery, Ping
from berth.stream.worker.transport.receiver import Inlet
from berth.stream.worker.transport.sender import Outlet
from berth.stream.worker.transport.sockets import Reply, Wire

DRAIN_S = (4.0, 7.0)
"""After SIGTERM, how long the first stage and the last go on taking input. Those between are spaced evenly."""
LAST_HEARTBEAT_S = 2.0
"""How long a worker that has finished waits for its node to come for its final counters."""
_RELAY_S = 0.2
"""And then for the node to note them, which it stops doing once the worker has exited."""

Watcher = Callable[[str, str, Callable[[Discovery], None]], object]


class Worker:
    def __init__(self, pipeline: Pipeline, me: Identity, watch: Watcher = Watch) -> None:
        names = [stage.name for stage in pipeline.stages]
        if me.stage not in names:
            raise Invalid(f'The pipeline has no stage "{me.stage}". Its stages are {", ".join(names)}.')
        self.ledger = Ledger()
        self._pipeline, self._me, self._watch = pipeline, me, watch
        self._position, last = names.index(me.stage), me.stage == names[-1]
        self._wire = Wire(me.key)
        self._engine = Engine(Processor(pipeline, self._position, self.ledger), self._emit, self.ledger)
        self._inlet, self._taps = Inlet(), Taps(self.ledger)
        self._intake: Intake = self._inlet
        self._outlet = None if last else Outlet(self._wire, me.index, self.ledger)
        self._audience = Audience(self._wire) if last else None
        pushed_to = last and isinstance(pipeline.source, Pushed)
        self._to_source = Outlet(self._wire, None, self.ledger) if pushed_to else None
        self._data_port = self._wire.listen(me.host, self._handle)
        self._stages: list[StageWorkers] = []
        """Empty until this worker's version serves."""
        self._stopping = self._reported = False
        self._changed = Pulse()

    async def run(self) -> None:
        front = Front(
            figures=self._figures,
            serving=self._serving,
            audience=self._audience,
            to_source=self._to_source,
            ledger=self.ledger,
        )
        server = await http.Server(front.handle).listen(LOOPBACK, self._me.port)
        self._watch(self._me.stream, self._me.namespace, self._see)
        try:
            async with asyncio.TaskGroup() as tasks:
                chores = [tasks.create_task(self._beat()), tasks.create_task(self._wind_down())]
                await self._work()
                for chore in chores:
                    chore.cancel()
        finally:
            server.close()
            self.close()
        if isinstance(self._intake, PulledIntake) and self._intake.error:
            raise self._intake.error

    @property
    def stuck(self) -> bool:
        return self._engine.stuck

    def stop(self) -> None:
        self._stopping = True
        self._changed.fire()

    def close(self) -> None:
        for outlet in filter(None, (self._outlet, self._to_source)):
            outlet.close()
        self._wire.close()

    async def _work(self) -> None:
        await self._changed.until(lambda: self._stages or self._stopping)
        if not self._stages:
            return
        if self._position == 0:
            self._intake = self._open_source()
        if self._stopping:
            self._intake.stop()
        await self._engine.run(self._intake)
        # A worker that was told to stop will have a successor, and one whose source failed too.
        if not (finished := self._intake.finished and not self._stopping):
            self.stop()
            self._taps.stop()
        if self._outlet:
            await self._outlet.end(Flowing.FINISHED if finished else Flowing.LEAVING)
        if self._to_source:
            await self._to_source.end(Flowing.LEAVING)
        if self._audience is not None:
            await self._taps.end()
            await self._audience.gone()
        self._reported = False
        await self._changed.until(lambda: self._reported or self._stopping, LAST_HEARTBEAT_S)
        if self._reported:
            await asyncio.sleep(_RELAY_S)

    async def _wind_down(self) -> None:
        await self._changed.until(lambda: self._stopping)
        first_s, last_s = DRAIN_S
        drain_s = first_s + (last_s - first_s) * self._position / max(1, len(self._pipeline.stages) - 1)
        asyncio.get_running_loop().call_later(drain_s, self._engine.cut)
        self._intake.stop()
        self._taps.stop()
        for outlet in filter(None, (self._outlet, self._to_source)):
            outlet.hurry()
        if self._audience is not None:
            await self._audience.leave()
        if self._to_source:
            await self._to_source.end(Flowing.LEAVING)

    def _open_source(self) -> Intake:
        me, stage = self._me, self._stages[0]
        match source := self._pipeline.source:
            case Pulled():
                context = Context(me.index, stage.size, self._pipeline.parameters, self.ledger.set_metric)
                return PulledIntake(source, context)
            case Followed():
                intake = FollowedIntake(Subscription(self._wire, source.query), me.index, stage, self.ledger)
                self._watch(source.stream, me.namespace, intake.see)
                return intake
            case Pushed():
                return self._inlet

    def _see(self, view: Discovery) -> None:
        """A view that leaves this worker out is not followed: the peers it knows are those with whom it will drain."""
        me, position = self._me, self._position
        for version in view.versions:
            peers = (peer for stage in version.stages for peer in stage.workers)
            if version.generation == me.generation and version.serving and any(p.attempt == me.attempt for p in peers):
                break
        else:
            return
        by_name = {stage.name: stage for stage in version.stages}
        self._stages = stages = [by_name[stage.name] for stage in self._pipeline.stages]
        if position > 0:
            self._inlet.follow(stages[position - 1])
        if isinstance(self._intake, FollowedIntake):
            self._intake.follow(stages[0])
        if self._outlet:
            self._outlet.follow(stages[position + 1])
            self._engine.processor.receivers = self._outlet.size
        if self._to_source:
            self._to_source.follow(stages[0])
        if self._audience is not None:
            self._audience.follow(stages[position])
        self._changed.fire()

    def _handle(self, request: AnyRequest, reply: Reply) -> None:
        if request.to != self._me.attempt:
            return
        if isinstance(request, Delivery | Ping):
            self._inlet.handle(request, reply)
        else:
            self._taps.handle(request, reply)

    async def _emit(self, output: Output) -> None:
        if self._outlet:
            await self._outlet.send(output.parcels, output.mark)
        else:
            for _, parcel in output.parcels:
                self._taps.publish(parcel)

    async def _beat(self) -> None:
        while True:
            await asyncio.sleep(BEAT_S)
            for part in (self._engine, self._intake, self._outlet, self._to_source, self._taps, self._audience):
                if part is not None:
                    part.beat()

    async def _serving(self) -> bool:
        """A router may hear that the version serves a moment before this worker does."""
        return await self._changed.until(lambda: self._stages or self._stopping, SILENCE_S) and not self._stopping

    def _figures(self) -> Figures | None:
        if self.stuck:
            return None
        self._reported = True
        return Figures(
            counters=self.ledger.counters,
            metrics=dict(self.ledger.metrics),
            subscribers=len(self._audience or ()) + self._taps.subscribers,
            data_port=self._data_port,
            last_error=self.ledger.last_error,
        )
