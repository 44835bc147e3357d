"""Puts a worker's parts together, and runs it from its start to its exit.

It begins when its version serves. When its input has finished it flushes its windows, tells the next stage, and exits.
When it is told to stop it does the same, once its senders have ended their links: a version that is stopped all at once
therefore drains from the source down.
"""

import asyncio
from collections.abc import Callable, Coroutine

from berth.model.api.streams import Discovery, Figures, StageWorkers
from berth.model.errors import Invalid
from berth.net.addresses import LOOPBACK
from berth.stream.events.stats import Stats
from berth.stream.pipeline import Pipeline
from berth.stream.processing.processor import Output, Processor
from berth.stream.processing.watermarks import SenderState
from berth.stream.sources import Context, Followed, Pulled, Pushed
from berth.stream.worker import http
from berth.stream.worker.discovery import watch_workers
from berth.stream.worker.endpoints import Endpoints
from berth.stream.worker.identity import WorkerIdentity
from berth.stream.worker.inputs import FollowedSource, InputSource, PulledSource
from berth.stream.worker.notifier import Notifier
from berth.stream.worker.runner import ProcessorRunner
from berth.stream.worker.subscribers.subscribers import Subscribers
from berth.stream.worker.subscribers.subscription import Subscription
from berth.stream.worker.subscribers.taps import Taps
from berth.stream.worker.transport.messages import KEEPALIVE_S, PEER_TIMEOUT_S, AnyRequest, Delivery, Ping
from berth.stream.worker.transport.receiver import Receiver
from berth.stream.worker.transport.sender import Sender
from berth.stream.worker.transport.sockets import CurveContext, Reply

DRAIN_S = (4.0, 7.0)
"""After SIGTERM, how long the first stage and the last go on taking input. Those between are spaced evenly."""
LAST_HEARTBEAT_S = 2.0
"""How long a worker that has finished waits for its node to come for its final counters."""
_RELAY_S = 0.2
"""And then for the node to note them, which it stops doing once the worker has exited."""

Watcher = Callable[[str, str, Callable[[Discovery], None]], Coroutine[None, None, None]]


class Worker:
    def __init__(self, pipeline: Pipeline, me: WorkerIdentity, watch: Watcher = watch_workers) -> None:
        names = [stage.name for stage in pipeline.stages]
        if me.stage not in names:
            raise Invalid(f'The pipeline has no stage "{me.stage}". Its stages are {", ".join(names)}.')
        self.stats = Stats()
        self._pipeline, self._me, self._watch = pipeline, me, watch
        self._position, last = names.index(me.stage), me.stage == names[-1]
        self._context = CurveContext(me.key)
        self._runner = ProcessorRunner(Processor(pipeline, self._position, self.stats), self._emit, self.stats)
        self._receiver, self._taps = Receiver(), Taps(self.stats)
        self._input: InputSource = self._receiver
        self._sender = None if last else Sender(self._context, me.index, self.stats)
        self._subscribers = Subscribers(self._context) if last else None
        pushed_to = last and isinstance(pipeline.source, Pushed)
        self._to_source = Sender(self._context, None, self.stats) if pushed_to else None
        self._data_port = self._context.listen(me.host, self._handle)
        self._stages: list[StageWorkers] = []
        """Empty until this worker's version serves."""
        self._stopping = self._reported = False
        self._changed = Notifier()
        self._background: list[asyncio.Task[None]] = []

    async def run(self) -> None:
        endpoints = Endpoints(self._figures, self._serving, self._subscribers, self._to_source, self.stats)
        server = await http.listen(LOOPBACK, self._me.port, endpoints.handle)
        try:
            async with asyncio.TaskGroup() as self._tasks:
                self._spawn(self._watch(self._me.stream, self._me.namespace, self._on_discovery))
                self._spawn(self._tick())
                self._spawn(self._drain())
                await self._work()
                for task in self._background:
                    task.cancel()
        finally:
            server.close()
            self.close()
        if isinstance(self._input, PulledSource) and self._input.error:
            raise self._input.error

    @property
    def stuck(self) -> bool:
        return self._runner.stuck

    def stop(self) -> None:
        self._stopping = True
        self._changed.notify()

    def close(self) -> None:
        for sender in filter(None, (self._sender, self._to_source)):
            sender.close()
        self._context.close()

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._background.append(self._tasks.create_task(work))

    async def _work(self) -> None:
        await self._changed.until(lambda: self._stages or self._stopping)
        if not self._stages:
            return
        if self._position == 0:
            self._input = self._open_source()
        if self._stopping:
            self._input.stop()
        await self._runner.run(self._input)
        # A worker that was told to stop will have a successor, and one whose source failed too.
        if not (finished := self._input.finished and not self._stopping):
            self.stop()
            self._taps.stop()
        if self._sender:
            await self._sender.end(SenderState.FINISHED if finished else SenderState.LEAVING)
        if self._to_source:
            await self._to_source.end(SenderState.LEAVING)
        if self._subscribers:
            await self._taps.end()
            await self._subscribers.wait_until_empty()
        self._reported = False
        await self._changed.until(lambda: self._reported or self._stopping, LAST_HEARTBEAT_S)
        if self._reported:
            await asyncio.sleep(_RELAY_S)

    async def _drain(self) -> None:
        await self._changed.until(lambda: self._stopping)
        first_s, last_s = DRAIN_S
        drain_s = first_s + (last_s - first_s) * self._position / max(1, len(self._pipeline.stages) - 1)
        asyncio.get_running_loop().call_later(drain_s, self._runner.stop_input)
        self._input.stop()
        self._taps.stop()
        for sender in filter(None, (self._sender, self._to_source)):
            sender.drain()
        if self._subscribers:
            await self._subscribers.leave()
        if self._to_source:
            await self._to_source.end(SenderState.LEAVING)

    def _open_source(self) -> InputSource:
        me, stage = self._me, self._stages[0]
        match source := self._pipeline.source:
            case Pulled():
                context = Context(me.index, stage.size, self._pipeline.parameters, self.stats.set_metric)
                return PulledSource(source, context)
            case Followed():
                followed = FollowedSource(Subscription(self._context, source.query), me.index, stage, self.stats)
                self._spawn(self._watch(source.stream, me.namespace, followed.on_discovery))
                return followed
            case Pushed():
                return self._receiver

    def _on_discovery(self, view: Discovery) -> None:
        """A view that leaves this worker out is ignored: the peers it knows are those with whom it will drain."""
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
            self._receiver.set_workers(stages[position - 1])
        if isinstance(self._input, FollowedSource):
            self._input.set_workers(stages[0])
        if self._sender:
            self._sender.set_workers(stages[position + 1])
            self._runner.processor.receivers = self._sender.size
        if self._to_source:
            self._to_source.set_workers(stages[0])
        if self._subscribers:
            self._subscribers.set_workers(stages[position])
        self._changed.notify()

    def _handle(self, request: AnyRequest, reply: Reply) -> None:
        if request.to != self._me.attempt:
            return
        if isinstance(request, Delivery | Ping):
            self._receiver.handle(request, reply)
        else:
            self._taps.handle(request, reply)

    async def _emit(self, output: Output) -> None:
        if self._sender:
            await self._sender.send(output.batches, output.progress)
        else:
            for _, batch in output.batches:
                self._taps.publish(batch)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(KEEPALIVE_S)
            for part in (self._runner, self._input, self._sender, self._to_source, self._taps, self._subscribers):
                if part:
                    part.tick()

    async def _serving(self) -> bool:
        """A router may learn that the version serves a moment before this worker does."""
        return await self._changed.until(lambda: self._stages or self._stopping, PEER_TIMEOUT_S) and not self._stopping

    def _figures(self) -> Figures | None:
        if self.stuck:
            return None
        self._reported = True
        return Figures(
            counters=self.stats.counters,
            metrics=dict(self.stats.metrics),
            subscribers=(self._subscribers.count if self._subscribers else 0) + self._taps.subscribers,
            data_port=self._data_port,
            last_error=self.stats.last_error,
        )
