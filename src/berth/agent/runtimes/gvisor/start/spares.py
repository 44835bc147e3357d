"""Sandboxes created ahead of need, so that a wake pays for the restore alone.

Building one slows whatever runs beside it, so shelves are refilled in a lull between wakes. Only a shelf that has
run empty does not wait for one: wakes that come back to back leave none.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterator, Set
from contextlib import contextmanager
from dataclasses import dataclass, field

from berth.agent.runtimes.base import HostError
from berth.agent.runtimes.gvisor.rootfs.bundle import Recipe
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox

MAX_PER_REVISION = 2
MAX_REVISIONS = 4
REFILL_DELAY_S = 0.12
"""From the end of the last start to a lull: time for its readiness probe, and the request that caused it."""

logger = logging.getLogger(__name__)


@dataclass
class _Shelf:
    recipe: Recipe
    sandboxes: list[Sandbox] = field(default_factory=list)
    """The oldest first. The last may still be under construction."""
    refill: asyncio.Task[None] | None = None


class Spares:
    def __init__(
        self, build: Callable[[Recipe], Awaitable[Sandbox]], destroy: Callable[[Sandbox], Awaitable[None]]
    ) -> None:
        """A `build` that fails or is cancelled must `discard` what it has made."""
        self._build = build
        self._destroy = destroy
        self._shelves: dict[str, _Shelf] = {}
        """By revision, the least recently used first."""
        self._removals: set[asyncio.Task[None]] = set()
        self._starts = 0
        self._coming_lull: asyncio.TimerHandle | None = None

    def take(self, revision: str, recipe: Recipe) -> Sandbox | None:
        shelf = self._shelves.get(revision)
        return shelf.sandboxes.pop(0) if shelf and shelf.sandboxes and shelf.recipe == recipe else None

    def stock(self, revision: str, recipe: Recipe) -> None:
        """Note that a revision is in use, and soon build what its shelf lacks."""
        if revision in self._shelves and self._shelves[revision].recipe != recipe:
            self._drop(revision)
        shelf = self._shelves[revision] = self._shelves.pop(revision, _Shelf(recipe))
        if len(self._shelves) > MAX_REVISIONS:
            self._drop(next(iter(self._shelves)))
        if not (self._starts or self._coming_lull):
            self._begin_refill(shelf)

    @contextmanager
    def starting(self) -> Iterator[None]:
        """Put off the next lull until this start, and its first request, are over."""
        if self._coming_lull:
            self._coming_lull.cancel()
        self._starts, self._coming_lull = self._starts + 1, None
        for shelf in self._shelves.values():
            if not shelf.sandboxes:
                self._begin_refill(shelf)
        try:
            yield
        finally:
            self._starts -= 1
            if not self._starts:
                self._coming_lull = asyncio.get_running_loop().call_later(REFILL_DELAY_S, self._lull)

    def discard(self, sandbox: Sandbox) -> None:
        """Destroy a sandbox that has no attempt, in the background."""
        self._track(asyncio.create_task(self._remove(sandbox)))

    async def retain(self, revisions: Set[str]) -> None:
        for revision in self._shelves.keys() - revisions:
            self._drop(revision)
        while self._removals:  # A refill that is cut short leaves one more.
            await asyncio.wait(self._removals)

    def _lull(self) -> None:
        self._coming_lull = None
        for shelf in self._shelves.values():
            self._begin_refill(shelf)

    def _begin_refill(self, shelf: _Shelf) -> None:
        if not shelf.refill or shelf.refill.done():
            shelf.refill = asyncio.create_task(self._refill(shelf))

    async def _refill(self, shelf: _Shelf) -> None:
        try:
            while len(shelf.sandboxes) < MAX_PER_REVISION:
                shelf.sandboxes.append(await self._build(shelf.recipe))
        except (OSError, HostError) as error:
            logger.warning("No spare sandbox could be built, so the next wake will be slower: %s", error)

    def _drop(self, revision: str) -> None:
        shelf = self._shelves.pop(revision)
        if shelf.refill and shelf.refill.cancel():
            self._track(shelf.refill)
        for sandbox in shelf.sandboxes:
            self.discard(sandbox)

    def _track(self, removal: asyncio.Task[None]) -> None:
        self._removals.add(removal)
        removal.add_done_callback(self._removals.discard)

    async def _remove(self, sandbox: Sandbox) -> None:
        try:
            await self._destroy(sandbox)
        except OSError as error:
            logger.warning("The spare sandbox %s could not be removed: %s", sandbox.number, error)
