"""Making a build, giving it its files and its recipe, and following it. It goes on if its client goes away."""

from collections.abc import AsyncIterable, Awaitable, Callable
from functools import partial

from berth.kinds.actor.requests import require_actor
from berth.kinds.actor.revisions import revision_to_run
from berth.model.api.builds import MAX_STEPS, BuildView, Recipe
from berth.model.errors import Conflict, Invalid
from berth.model.images import BuiltImage
from berth.model.names import Key, Kind, check_name
from berth.server.auth.grants import Grant
from berth.server.builds.registry import Build
from berth.server.control.feed import wait_and_clear
from berth.server.operations.base import Chunks, Context, Count, Seconds, reads, writes
from berth.server.operations.builds import running, saving, stages
from berth.system.clock import uptime

MAX_WAIT_S = 30.0
SAVE_TIMEOUT_S = 3600.0

Finish = Callable[[running.Running, BuiltImage], Awaitable[None]]
"""What else must succeed before the image has its name."""


@writes(Kind.IMAGE)
async def create_build(context: Context, grant: Grant, key: Key) -> BuildView:
    """Make a build of an image. It waits for its files, and then for its recipe."""
    return context.builds.create(key).view()


@writes(Kind.IMAGE)
async def upload_files(
    context: Context, grant: Grant, key: Key, build_id: str, data: AsyncIterable[bytes], *, name: str
) -> None:
    """Give a build a tar archive, which may be compressed. Its steps copy from that by `name`."""
    (build := context.builds.find(key, build_id)).require_pending()
    if len(name) > 128 or len(build.uploads.named) >= MAX_STEPS:
        raise Invalid(f"A build can have {MAX_STEPS} uploads, with names of up to 128 characters.")

    async def arriving() -> Chunks:
        async for chunk in data:
            build.require_pending()
            build.touched_at = uptime()
            yield chunk

    build.uploads.named[name] = await build.uploads.add(arriving())


@writes(Kind.IMAGE)
async def start_build(context: Context, grant: Grant, key: Key, build_id: str, recipe: Recipe) -> BuildView:
    """Give a build its recipe, which starts it."""
    begin(context, grant, build := context.builds.find(key, build_id), recipe)
    return build.view()


def begin(context: Context, grant: Grant, build: Build, recipe: Recipe, finish: Finish | None = None) -> None:
    async def work(run: running.Running) -> BuiltImage:
        built = await stages.Stages(run, recipe).build()
        if finish:
            await finish(run, built)
        return built

    grant.require_write(build.image)
    stages.check(recipe)
    running.start(context, grant, build, work, recipe.timeout_s)


@reads(Kind.IMAGE)
async def get_build(
    context: Context, grant: Grant, key: Key, build_id: str, *, offset: Count = 0, wait_s: Seconds = 0
) -> BuildView:
    """A build's state, and a page of its log from `offset` on. It waits so long for a line, or for the end."""
    build, deadline = context.builds.find(key, build_id), uptime() + min(wait_s, MAX_WAIT_S)
    while build.is_open and not build.view(offset).lines and uptime() < deadline:
        await wait_and_clear(build.changed, deadline - uptime())
    return build.view(offset)


@writes(Kind.IMAGE)
async def cancel_build(context: Context, grant: Grant, key: Key, build_id: str) -> None:
    """Stop a build. The steps that have succeeded stay cached."""
    context.builds.find(key, build_id).cancel(f"The build was cancelled by {grant.who}.")


@writes(Kind.ACTOR)
async def save_actor(context: Context, grant: Grant, key: Key, *, template: str) -> BuildView:
    """Start a build that makes an image and a template, both of this name, of an actor's present files."""
    spec = await context.control.read([key], lambda cluster: revision_to_run(cluster, require_actor(cluster, key)).spec)
    if not spec.task.runtime_can.host_image:
        raise Conflict(f"{key} is on the {spec.task.runtime} runtime, which has no image. Only a sandbox can be saved.")
    build = context.builds.create(Key.of(Kind.IMAGE, check_name(template), key.namespace))
    running.start(context, grant, build, partial(saving.save, key), SAVE_TIMEOUT_S)
    return build.view()
