"""The programs of one task: the order in which they start, and how their exits add up to the task's."""

import asyncio
from collections.abc import Awaitable, Sequence
from enum import Enum, auto

from msgspec import Struct
from msgspec.structs import replace

from berth.agent.host import NotStarted
from berth.agent.runtimes.base import Exit
from berth.agent.runtimes.common import oci
from berth.model.api.status import Reason
from berth.model.attempts import Launch
from berth.model.spec.tasks import Companion


class Role(Enum):
    INIT = auto()
    SIDECAR = auto()
    MAIN = auto()
    """The task's own program, or one of its `processes`."""
    COMPANION = auto()


class Program(Struct, frozen=True):
    role: Role
    launch: Launch
    """As if this program were all of the task."""
    command: tuple[str, ...]
    """With its `args`."""
    name: str = ""
    part: int = 0
    """Which part of the launch's pinning it runs on."""


def programs_of(launch: Launch) -> list[Program]:
    """In the order in which they start. What init programs did is in a snapshot, so a restore has none."""
    task = launch.task
    apart = (each.name for each in task.companions if each.pinned_apart)
    parts = {name: part for part, name in enumerate(apart, len(task.commands))}

    def program(role: Role, companion: Companion) -> Program:
        alone = launch.of_companion(companion)
        if oci.registry_of(companion.image or "") == oci.registry_of(task.image or ""):
            alone = replace(alone, secrets=replace(alone.secrets, registry=launch.secrets.registry))
        return Program(role, alone, alone.task.commands[0], companion.name, parts.get(companion.name, 0))

    return [
        *(program(Role.INIT, each) for each in task.init if not launch.restore),
        *(program(Role.SIDECAR, each) for each in task.companions if each.sidecar),
        *(Program(Role.MAIN, launch, command, part=index) for index, command in enumerate(task.commands)),
        *(program(Role.COMPANION, each) for each in task.companions if not each.sidecar),
    ]


def require_success(init: str, ended: Exit) -> None:
    if ended.exceeded is Reason.OUT_OF_MEMORY:
        raise NotStarted(f'The init program "{init}" ran out of memory.')
    if ended.code != 0:
        how = "vanished" if ended.code is None else f"exited with code {ended.code}"
        raise NotStarted(f'The init program "{init}" {how}.')


async def combined_exit(exits: Sequence[tuple[Role, Awaitable[Exit]]], *, long_running: bool) -> Exit:
    """The first failure; or the first exit, if the task is meant to last; or else success once only sidecars run."""
    if len(exits) == 1:
        return await exits[0][1]
    roles = {asyncio.ensure_future(end): role for role, end in exits}
    running = set(roles)
    try:
        while any(roles[each] is not Role.SIDECAR for each in running):
            done, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
            if failures := [each.result() for each in roles if each in done and each.result().code != 0]:
                return failures[0]
            if long_running:
                break
        return Exit(0)
    finally:
        for each in roles:
            each.cancel()
        await asyncio.gather(*roles, return_exceptions=True)
