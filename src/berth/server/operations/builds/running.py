"""What surrounds any build: its record, its deadline, its ending, and clearing up after a server that died in one."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from berth.core.records.attempts import Attempt
from berth.core.records.images import ImageRecord
from berth.core.state.cluster import Cluster
from berth.core.workloads.images import followers, versions
from berth.core.workloads.routing import DEAD_ENDS
from berth.formats.native import write_document
from berth.kinds.actor.record import TemplateRecord
from berth.kinds.actor.spec import ActorTemplate
from berth.kinds.image import requests
from berth.kinds.image.record import builds
from berth.kinds.image.versions import unused
from berth.model.api.status import State
from berth.model.errors import BerthError, Conflict, NotFound, OverQuota, TimedOut
from berth.model.images import BuiltImage, ImageReference
from berth.model.link.calls import DescribeImage, ImageDescription
from berth.model.names import Key
from berth.model.quantities import show_seconds
from berth.server.auth.grants import Grant
from berth.server.builds.registry import Build
from berth.server.operations.base import Context
from berth.server.operations.builds.capture import Capture
from berth.server.operations.objects import changes, waits
from berth.server.operations.objects.reading import get_object
from berth.system.cancellation import uninterrupted
from berth.system.clock import new_id

log = logging.getLogger(__name__)

TEND_EVERY_S = 1.0
COLLECT_EVERY_S = 5
"""It takes a pass over all that is in memory."""
TELL_EVERY_S = 5.0


class Running:
    """A build that has begun, with the rights of whoever began it."""

    def __init__(self, context: Context, grant: Grant, build: Build) -> None:
        self.context, self.grant, self.build, self.key = context, grant, build, build.image
        self.sandboxes: list[Key] = []

    async def note(self, **fields: Any) -> None:
        await self._submit(requests.BuildAdvanced, **fields)
        self.sandboxes = fields.get("sandboxes", self.sandboxes)

    async def begin_step(self, title: str) -> None:
        if title != self.build.step:
            self.build.step = title
            self.build.say(title)
            await self.note(step=title[:200])

    def reference(self, built: BuiltImage) -> str:
        return str(ImageReference(self.key.name, built.version))

    async def from_cache(self, cache_key: str) -> BuiltImage | None:
        alike = (each for each in versions(self.context.control.cluster).values() if each.cache_key == cache_key)
        own = [each for each in alike if each.image.namespace == self.key.namespace]
        if newest := max(own, key=lambda each: each.made_at, default=None):
            await self.note(takes=newest.id)
        return newest.built if newest else None

    async def describe(self, attempt: Attempt) -> ImageDescription:
        return await self.context.control.ask(attempt.node, DescribeImage(attempt.id), ImageDescription)

    async def capture(
        self, capture: Capture, over: BuiltImage, cache_key: str = "", volumes: Sequence[str] = ()
    ) -> BuiltImage:
        """A version with what a sandbox has written. Only a step has a `cache_key`."""
        await self.note(draft=(layer := new_id()))
        stored = await capture.store(layer, over.layer, volumes=volumes, step=bool(cache_key))
        built = replace(over, version=new_id(), layer=layer)
        await self._submit(requests.VersionMade, built=built, stored=stored, cache_key=cache_key)
        return built

    async def add_version(self, built: BuiltImage, cache_key: str) -> BuiltImage:
        """One with the files of a version that it has, and other settings."""
        await self._submit(requests.VersionMade, built=(built := replace(built, version=new_id())), cache_key=cache_key)
        return built

    async def until(self, key: Key, state: State) -> None:
        """It says in the log what is taking so long, and gives up on what no wait will end."""
        told = None
        while True:
            try:
                await waits.wait(self.context, self.grant, key, goal=state, timeout_s=TELL_EVERY_S)
                return
            except TimedOut as late:
                if (status := (await get_object(self.context, key)).status).reason in DEAD_ENDS:
                    raise OverQuota(f"Its sandbox cannot start ({status.reason}): {status.message}") from None
                if told != (told := late.message.partition(", ")[2]):
                    self.build.output(told)

    async def make_template(self, template: ActorTemplate) -> None:
        """One that does not become ready is taken back."""
        context, grant = self.context, self.grant
        before = record.manifest if (record := context.control.cluster.get(TemplateRecord, template.key)) else None
        if before and (pinned := ImageReference.parse(before.spec.task.image)) and pinned.version:
            await self.note(takes=pinned.version)
        await changes.apply(context, grant, [write_document(template)])
        try:
            await self.until(template.key, State.READY)
        except BaseException:
            undo = changes.apply(context, grant, [write_document(before)]) if before else None
            with suppress(BerthError):
                await uninterrupted(undo or changes.delete(context, grant, template.key))
            raise

    async def _submit(self, request: Callable[..., Any], **fields: Any) -> None:
        event = request(self.key, by=self.grant.who, build=self.build.id, present=tuple(self.sandboxes), **fields)
        await self.context.control.submit(event, partial(self._require_powers, request))
        await self.context.control.committed()

    def _require_powers(self, request: object, cluster: Cluster) -> None:
        """Whoever can change a task's image can do whatever that task can."""
        if request in (requests.BuildBegan, requests.BuildSucceeded):
            for workload in followers(cluster, self.key):
                self.grant.require_powers(workload.manifest)

    async def run(self, work: "Work", timeout_s: float) -> None:
        build, failure = self.build, None
        try:
            with self.context.tokens.in_use(self.grant, partial(build.cancel, "Its token was revoked.")):
                await self._submit(requests.BuildBegan)
                async with asyncio.timeout(timeout_s):
                    built = await work(self)
                await self._submit(requests.BuildSucceeded, version=built.version)
            build.version, build.step = built.version, None
        except TimeoutError:
            failure = f"The build has taken more than {show_seconds(timeout_s)}."
        except asyncio.CancelledError:
            failure = build.message or "The build was stopped."
        except BerthError as error:
            failure = error.message
        except Exception as error:
            log.exception("Build %s failed", build.id)
            failure = f"The server met an internal error: {error!r}"
        if failure:
            failure = f"{build.step}\n{failure}" if build.step else failure
            with suppress(BerthError):  # Then `tend` does it.
                await self._submit(requests.BuildFailed, message=failure)
        build.end(failure)


Work = Callable[[Running], Awaitable[BuiltImage]]


def start(context: Context, grant: Grant, build: Build, work: Work, timeout_s: float) -> None:
    build.require_pending()
    context.builds.start(build, Running(context, grant, build).run(work, timeout_s))


def live_attempt(context: Context, key: Key) -> Attempt:
    cluster = context.control.cluster
    if (actor := cluster.workload(key)) and (live := cluster.live(actor)):
        return live[0]
    raise Conflict(f"{key} has stopped.") if actor else NotFound(f"{key} does not exist.")


async def tend(context: Context) -> None:
    """End the builds that nothing is running, and delete the versions that nothing has, until cancelled."""
    collect_in_s = 0.0
    while True:
        context.builds.expire()
        with suppress(BerthError):  # The server is recovering, or its restored database is not yet in force.
            await _end_orphans(context)
            if (collect_in_s := collect_in_s - TEND_EVERY_S) <= 0:
                collect_in_s = COLLECT_EVERY_S
                if garbage := unused(context.control.cluster):
                    await context.control.submit(requests.CollectAsked(garbage[0].image))
        await asyncio.sleep(TEND_EVERY_S)


async def _end_orphans(context: Context) -> None:
    for record in list(builds(context.control.cluster).values()):
        build = next((each for each in context.builds.open() if each.id == record.id), None)
        if build is None:
            words = f"{record.step}\nThe server stopped during the build.".strip()
            event = requests.BuildFailed(record.image, build=record.id, present=tuple(record.sandboxes), message=words)
            await context.control.submit(event)
        elif context.control.cluster.get(ImageRecord, record.image) is None:
            build.cancel(f"{record.image} was deleted while it was being built.")
