"""Following a stream's worker: its heartbeats, the figures that they carry, and what it uses."""

import asyncio
import math
from collections.abc import AsyncIterator, Callable, Set
from contextlib import suppress

import msgspec

from berth.agent.linux.processes import usage_of
from berth.agent.monitoring import probes
from berth.model.api.streams import MAX_FIGURES_BYTES, Figures, Sample
from berth.model.attempts import Address, Launch
from berth.model.quantities import seconds
from berth.model.spec.workloads import Heartbeat
from berth.net.addresses import LOOPBACK
from berth.system.clock import uptime

PERIOD_S = 1.0
"""For a worker that has no heartbeat."""
MAX_METRIC = 1e100
MAX_ASK_S = 5.0


async def samples(launch: Launch, address: Address, pids: Callable[[], Set[int]]) -> AsyncIterator[Sample]:
    """One for each heartbeat. They end when the worker is hung."""
    heartbeat = launch.heartbeat
    port = address.port if address.host == LOOPBACK else 0  # A sandbox's port is not one of its node's.
    before: tuple[float, float, Figures] | None = None
    while figures := await _next_heartbeat(heartbeat, address) if heartbeat else Figures():
        now, (cpu_s, memory_bytes) = uptime(), await asyncio.to_thread(usage_of, pids())
        sample = Sample(attempt=launch.attempt, port=port, figures=figures, memory_bytes=memory_bytes)
        if before:
            span_s, old, new = now - before[0], before[2].counters, figures.counters
            sample = msgspec.structs.replace(
                sample,
                cpu_millis=max(0, cpu_s - before[1]) * 1000 / span_s,
                rate=max(0, new.received - old.received) / span_s if heartbeat else None,
                drop_rate=max(0, new.dropped - old.dropped) / span_s if heartbeat else None,
            )
        before = now, cpu_s, figures
        yield sample
        await asyncio.sleep(seconds(heartbeat.every) if heartbeat else PERIOD_S)


async def _next_heartbeat(heartbeat: Heartbeat, address: Address) -> Figures | None:
    """The worker gets a last try after its time is up, in case it was the agent that was paused."""
    every_s, timeout_s = seconds(heartbeat.every), seconds(heartbeat.timeout)
    deadline = uptime() + timeout_s - every_s
    while True:
        left_s = deadline - uptime()
        with suppress(OSError, ValueError):  # A timeout is an OSError too.
            async with asyncio.timeout(max(left_s, min(every_s, MAX_ASK_S))):
                if (body := await probes.fetch(address, heartbeat.http, MAX_FIGURES_BYTES)) is not None:
                    return _figures(body)
        if left_s <= 0:
            return None
        await asyncio.sleep(min(every_s, max(0, deadline - uptime())))


def _figures(body: bytes) -> Figures:
    """Any good answer is a heartbeat. One that looks like JSON and is not `Figures` is reported as an error."""
    try:
        figures = msgspec.json.decode(body, type=Figures) if body.lstrip().startswith(b"{") else Figures()
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        return Figures(last_error=f"Its heartbeat's figures cannot be read: {error}")
    metrics = {name: value for name, value in figures.metrics.items() if math.fabs(value) < MAX_METRIC}
    return msgspec.structs.replace(figures, metrics=metrics)
