"""Makes an image and a template of an actor's present files."""

import os
import posixpath
from collections.abc import Mapping
from typing import TypeVar

from msgspec.structs import replace

from berth.kinds.actor.revisions import revisions
from berth.kinds.actor.spec import ActorTemplate
from berth.model.errors import Conflict
from berth.model.images import BuiltImage, ImageSettings
from berth.model.names import Key
from berth.model.spec.manifests import Metadata
from berth.model.spec.tasks import HOST_IMAGE
from berth.server.operations.actors import commands
from berth.server.operations.builds.capture import Capture
from berth.server.operations.builds.running import Running, live_attempt

T = TypeVar("T")


async def save(actor: Key, running: Running) -> BuiltImage:
    context, grant = running.context, running.grant
    await running.begin_step(f"Saving the files of {actor}")
    await commands.list_commands(context, grant, actor)  # It wakes the actor.
    attempt = live_attempt(context, actor)
    assert attempt.launch.actor
    task, spec = attempt.launch.task, revisions(context.control.cluster)[attempt.launch.actor.revision].spec
    if over := task.built_image:
        await running.note(takes=over.version)
    image = await running.describe(attempt)
    settings = ImageSettings(entrypoint=image.entrypoint, command=image.command)
    over = over or BuiltImage(version="", base=task.image or HOST_IMAGE, digest=image.digest, settings=settings)

    def absolute(path: str) -> str:
        return posixpath.normpath(posixpath.join(task.working_folder or image.working_folder, path))

    placed = {name: os.fsencode(absolute(name)) for name in (*spec.task.files, *spec.task.binary_files)}
    capture = Capture(context, grant, attempt, placed.values())
    built = await running.capture(capture, over, volumes=[absolute(it.path) for it in task.volumes if not it.volume])
    if live_attempt(context, actor).id != attempt.id:
        raise Conflict(f"{actor} was stopped while its files were being read. Save it again.")

    def untouched(files: Mapping[str, T]) -> dict[str, T]:
        """Any other would hide what the actor has made of it."""
        return {name: each for name, each in files.items() if placed[name] in capture.untouched}

    files, binary_files = untouched(spec.task.files), untouched(spec.task.binary_files)
    saved = replace(spec.task, image=running.reference(built), files=files, binary_files=binary_files)
    metadata = Metadata(name=running.key.name, namespace=running.key.namespace)
    await running.begin_step(f'Starting the template "{metadata.name}"')
    await running.make_template(ActorTemplate(metadata=metadata, spec=replace(spec, task=saved)))
    return built
