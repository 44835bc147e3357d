"""What an actor uses. Its node measures that from outside, so asking neither wakes it nor keeps it awake."""

from contextlib import suppress

from berth.core.state.cluster import Cluster
from berth.core.volumes import holders
from berth.kinds.actor.requests import require_actor
from berth.model.api.status import View
from berth.model.attempts import Launch
from berth.model.errors import NotFound
from berth.model.link.calls import MeasureTask, TaskUsage
from berth.model.names import Key, Kind
from berth.model.quantities import CPU, MEMORY, amount
from berth.model.runtimes import CAPABILITIES
from berth.model.spec.tasks import DEFAULT_DISK
from berth.server.auth.grants import Grant
from berth.server.operations.base import Context, reads


class Usage(View, kw_only=True):
    """A limit is missing if there is none, or the actor is asleep."""

    awake: bool
    cpu_seconds: float = 0
    """Since it woke."""
    cpus: float | None = None
    memory_bytes: int = 0
    memory_cache_bytes: int = 0
    """Pages of files, which do not count against its limit."""
    memory_limit_bytes: int | None = None
    disk_bytes: int = 0
    """Its files, volumes included. While it is asleep: its snapshot, and its own volumes as they were last copied."""
    disk_limit_bytes: int | None = None


@reads(Kind.ACTOR)
async def actor_usage(context: Context, grant: Grant, key: Key) -> Usage:
    """The CPU, memory and disk that an actor uses now. It is not woken."""

    def read(cluster: Cluster) -> tuple[list[tuple[str, Launch]], int]:
        actor = require_actor(cluster, key)
        stored_bytes = sum(volume.used_bytes for _, volume in holders.own(cluster, actor))
        stored_bytes += actor.latest.snapshot.size_bytes if actor.latest else 0
        return [(attempt.node, attempt.launch) for attempt in cluster.live(actor)], stored_bytes

    live, stored_bytes = await context.control.read([key], read)
    for node, launch in live:
        with suppress(NotFound):  # It has not started yet, or has just stopped.
            return _awake(await context.control.ask(node, MeasureTask(launch.attempt), TaskUsage), launch)
    return Usage(awake=False, disk_bytes=stored_bytes)


def _awake(used: TaskUsage, launch: Launch) -> Usage:
    task, sizes = launch.task, [volume.size_bytes or 0 for volume in launch.volumes]
    sizes.append(amount(MEMORY, task.limits.disk or DEFAULT_DISK) if CAPABILITIES[launch.runtime].isolated else 0)
    return Usage(
        awake=True,
        cpu_seconds=used.cpu_s,
        cpus=amount(CPU, task.resources[CPU]) / 1000 if CPU in task.resources else None,
        memory_bytes=used.memory_bytes,
        memory_cache_bytes=used.cache_bytes,
        memory_limit_bytes=task.memory_limit_bytes,
        disk_bytes=used.disk_bytes,
        disk_limit_bytes=sum(sizes) if all(sizes) else None,
    )
