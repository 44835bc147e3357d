"""Follows a recipe, step by step.

A step that writes files makes a version. Its **cache key** is a digest of the version before it and of all that the
step depends on, so one that is run again misses for all that follow. Other steps only change the stage's settings.
"""

import hashlib
import posixpath
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from typing import assert_never

import msgspec

from berth.core.workloads import images
from berth.model import words
from berth.model.api import builds as steps
from berth.model.api.builds import MAX_STEPS, Recipe, Step
from berth.model.errors import Invalid
from berth.model.images import BuiltImage, ImageReference, ImageSettings
from berth.model.link.calls import ImageDescription
from berth.model.spec.tasks import HOST_IMAGE
from berth.server.operations.builds import copying
from berth.server.operations.builds.capture import Capture
from berth.server.operations.builds.running import Running
from berth.server.operations.builds.workshop import ROOT, Workshop
from berth.validation.tasks import check_environment

MAX_SETTINGS_BYTES = 256 << 10


@dataclass
class _State:
    """Of a stage, after some of its steps."""

    files: BuiltImage
    """Its version is empty while it is the bare base."""
    base: ImageDescription
    settings: ImageSettings
    arguments: dict[str, str] = field(default_factory=dict)
    shell: tuple[str, ...] = ("/bin/sh", "-c")
    has_own_command: bool = False

    @property
    def variables(self) -> dict[str, str]:
        return self.base.env | self.arguments | self.settings.env

    @property
    def folder(self) -> str:
        return self.settings.working_folder or self.base.working_folder

    @property
    def user(self) -> str:
        return self.settings.user or self.base.user

    def expand(self, word: str) -> str:
        return words.expand(word, self.variables)

    def words_of(self, command: str | tuple[str, ...]) -> tuple[str, ...]:
        return (*self.shell, command) if isinstance(command, str) else command

    def set(self, **fields: object) -> None:
        self.settings = msgspec.structs.replace(self.settings, **fields)
        if len(msgspec.json.encode((self.settings, self.arguments))) > MAX_SETTINGS_BYTES:
            raise Invalid(f"An image's variables and commands can have {MAX_SETTINGS_BYTES >> 10} KiB in all.")

    def key_for(self, *facts: object) -> str:
        before = (self.files.version, self.files.base, self.files.digest)
        return hashlib.sha256(msgspec.json.encode((before, facts), order="sorted")).hexdigest()


def check(recipe: Recipe) -> None:
    if sum(len(stage.steps) for stage in recipe.stages) > MAX_STEPS:
        raise Invalid(f"A build can have {MAX_STEPS} steps.")
    for number, stage in enumerate(recipe.stages):
        if not all(0 <= each < number for each in _needs(stage)):
            raise Invalid(f"Stage {number} refers to a stage that does not come before it.")


def _needs(stage: steps.Stage) -> set[int]:
    copied = (step.stage for step in stage.steps if isinstance(step, steps.Copy))
    return {each for each in (stage.base, *copied) if isinstance(each, int)}


class Stages:
    def __init__(self, running: Running, recipe: Recipe) -> None:
        self._running, self._recipe, self._uploads = running, recipe, running.build.uploads
        self._done: dict[int, _State] = {}
        self._workshop: Workshop | None = None
        """It has the files of the stage that is being built, as they are by now."""
        self._uses_cache = not recipe.no_cache

    async def build(self) -> BuiltImage:
        stages = self._recipe.stages
        needed = {last := len(stages) - 1}
        for number in reversed(range(len(stages))):
            needed |= _needs(stages[number]) if number in needed else set()
        for number in sorted(needed):
            await self._running.begin_step(stages[number].title or f"FROM {stages[number].base}")
            state = self._done[number] = await self._begin(stages[number].base)
            for step in stages[number].steps:
                await self._running.begin_step(step.title or type(step).__name__.upper())
                self._uses_cache &= not step.fresh
                await self._take(state, step)
            await self._leave_workshop()
        key, built = (state := self._done[last]).key_for(state.settings), state.files
        built = msgspec.structs.replace(built, settings=state.settings)
        return await self._running.from_cache(key) or await self._running.add_version(built, key)

    async def _begin(self, base: str | int) -> _State:
        if isinstance(base, int):
            return replace(self._done[base], arguments={}, has_own_command=False)
        files = BuiltImage(version="", base=base)
        if reference := ImageReference.parse(base):
            namespace = self._running.key.namespace
            if (version := images.find(self._running.context.control.cluster, namespace, reference)) is None:
                raise Invalid(f'The namespace "{namespace}" has no image {reference}.')
            await self._running.note(takes=version.id)
            files = version.built
        self._workshop = await self._open(files)
        described = await self._running.describe(self._workshop.attempt)
        settings = msgspec.structs.replace(files.settings, entrypoint=described.entrypoint, command=described.command)
        return _State(msgspec.structs.replace(files, digest=described.digest), described, settings)

    async def _take(self, state: _State, step: Step) -> None:
        match step:
            case steps.Run():
                await self._run(state, step)
            case steps.Copy():
                await self._copy(state, step)
            case steps.Workdir():
                folder = posixpath.normpath(posixpath.join(state.folder, state.expand(step.path)))
                state.set(working_folder="/" + folder.lstrip("/"))
                nothing = copying.Selection([], is_one_file=False)
                await self._write(
                    state,
                    state.key_for("folder", state.folder, state.user),
                    lambda workshop: copying.place(self._uploads, workshop, nothing, state.folder, state.user, None),
                )
            case steps.Env() | steps.Arg():
                check_environment(values := {name: state.expand(word) for name, word in step.values.items()})
                state.arguments |= values if isinstance(step, steps.Arg) else {}
                state.set(env=state.settings.env | (values if isinstance(step, steps.Env) else {}))
            case steps.User():
                state.set(user=state.expand(step.user))
            case steps.Shell():
                state.shell = step.command
            case steps.Entrypoint():
                kept = state.settings.command if state.has_own_command else ()
                state.set(entrypoint=state.words_of(step.command), command=kept)
            case steps.Cmd():
                state.set(command=state.words_of(step.command))
                state.has_own_command = True
            case _:
                assert_never(step)

    async def _run(self, state: _State, step: steps.Run) -> None:
        facts = (
            state.words_of(step.command),
            step.user or state.user,
            state.folder,
            state.arguments | state.settings.env,
        )
        await self._write(
            state, state.key_for("run", facts, self._recipe.command_user), lambda workshop: workshop.run(*facts)
        )

    async def _copy(self, state: _State, step: steps.Copy) -> None:
        sources, owner = [state.expand(each) for each in step.sources], step.owner and state.expand(step.owner)
        destination = posixpath.join(state.folder, state.expand(step.destination))
        selection = None
        if step.stage is None:
            selection = await copying.from_upload(self._uploads, step.upload, sources, unpack=step.unpack)
            origin, owner = selection.digest, owner or ROOT
        else:
            origin = self._done[step.stage].key_for(sources)

        async def copy(workshop: Workshop) -> None:
            chosen = selection or await self._fetch(self._done[step.stage or 0], sources)
            await copying.place(self._uploads, workshop, chosen, destination, owner, step.mode)

        await self._write(state, state.key_for("copy", origin, destination, owner, step.mode), copy)

    async def _fetch(self, stage: _State, sources: list[str]) -> copying.Selection:
        workshop = await self._open(stage.files)
        selection = await copying.from_stage(self._uploads, workshop, sources)
        await workshop.close()
        return selection

    async def _write(self, state: _State, key: str, act: Callable[[Workshop], Awaitable[None]]) -> None:
        running = self._running
        if self._uses_cache and (cached := await running.from_cache(key)):
            running.build.output("Cached.")
            state.files = cached
            await self._leave_workshop()
            return
        workshop = self._workshop = self._workshop or await self._open(state.files)
        await act(workshop)
        workshop.require_unbroken()
        capture = Capture(running.context, running.grant, workshop.attempt)
        state.files = await running.capture(
            capture, msgspec.structs.replace(state.files, settings=ImageSettings()), key
        )

    async def _open(self, files: BuiltImage) -> Workshop:
        image = self._running.reference(files) if files.version else files.base
        return await Workshop.open(self._running, self._recipe, image, from_registry=files.base != HOST_IMAGE)

    async def _leave_workshop(self) -> None:
        if workshop := self._workshop:
            self._workshop = None
            await workshop.close()
