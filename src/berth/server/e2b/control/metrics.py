"""A sandbox's metrics. A sample is taken only when a client asks, so a sandbox that nobody watches costs nothing."""

import asyncio
from collections import OrderedDict, deque
from datetime import datetime
from typing import Annotated, NamedTuple

from aiohttp import web
from msgspec import Meta, Struct

from berth.model.api.status import moment
from berth.server.api.responses import json_response
from berth.server.auth.grants import Grant
from berth.server.e2b.control import replies
from berth.server.e2b.sandbox import Sandbox, find
from berth.server.e2b.wire import Reply, read_query
from berth.server.operations.actors.usage import Usage, actor_usage
from berth.server.operations.base import Context
from berth.system.clock import uptime

SAMPLES_KEPT = 60
SANDBOXES_KEPT = 256
"""Those that were asked about last."""
CPU_WINDOW_S = 0.2
CPU_WINDOW_MAX_S = 60.0
"""The use of CPU is since the sample before, if that is no older. Otherwise it is watched for a moment."""

_Time = Annotated[int, Meta(ge=0, le=2**62)]


class _Query(Struct):
    start: _Time = 0
    end: _Time = 2**62


class _Metric(Reply, kw_only=True):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_total: int
    mem_cache: int
    disk_used: int
    disk_total: int


class _Reading(NamedTuple):
    at: float
    attempts: list[str]
    usage: Usage


class _History:
    def __init__(self) -> None:
        self.metrics = deque[_Metric](maxlen=SAMPLES_KEPT)
        self.last: _Reading | None = None


_histories = OrderedDict[str, _History]()
"""By the actor's uid."""


async def get(context: Context, grant: Grant, http: web.Request) -> web.Response:
    query, box = read_query(http, _Query), await find(context, grant, http.match_info["id"])
    history = _histories[box.record.uid] = _histories.pop(box.record.uid, _History())
    if len(_histories) > SANDBOXES_KEPT:
        _histories.popitem(last=False)
    now = int(context.control.cluster.time_of_day)
    if box.is_running and not (history.metrics and history.metrics[-1].timestamp_unix == now):
        history.metrics.append(await _sample(box, history, now))
    return json_response([each for each in history.metrics if query.start <= each.timestamp_unix <= query.end])


async def _sample(box: Sandbox, history: _History, now: int) -> _Metric:
    size, before, reading = replies.listed(box), history.last, await _read(box)
    if not (before and before.attempts == reading.attempts and reading.at - before.at <= CPU_WINDOW_MAX_S):
        await asyncio.sleep(CPU_WINDOW_S if reading.usage.awake else 0)
        before, reading = reading, await _read(box)
    history.last, usage = reading, reading.usage
    cores = (usage.cpu_seconds - before.usage.cpu_seconds) / max(reading.at - before.at, CPU_WINDOW_S)
    return _Metric(
        timestamp=moment(now),
        timestamp_unix=now,
        cpu_count=size.cpu_count,
        cpu_used_pct=round(100 * min(max(cores / size.cpu_count, 0), 1), 2),
        mem_used=usage.memory_bytes,
        mem_total=size.memory_mb * replies.MIB,
        mem_cache=usage.memory_cache_bytes,
        disk_used=usage.disk_bytes,
        disk_total=usage.disk_limit_bytes or size.disk_size_mb * replies.MIB,
    )


async def _read(box: Sandbox) -> _Reading:
    usage = await actor_usage(box.context, box.grant, box.key)
    return _Reading(uptime(), [attempt.id for attempt in box.context.control.cluster.live(box.record)], usage)
