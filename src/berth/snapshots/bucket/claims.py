"""Which uploads hold which packs in an object store, so that a pack goes with the last snapshot that needs it.

    _packs/<pack>/<copy>/data          a copy of the pack; `<copy>` is random, so a name is never used twice
    _packs/<pack>/<copy>/<id>@<salt>   a claim on that copy, by one upload of one snapshot
    <id>/<salt>-claims                 all the claims that the upload may make, written before any of them
    <id>/<salt>-held                   the same list, written once every claim is known to hold

There is no lock, since a server that has lost the lead may still be at work. Two rules do instead, given a store whose
reads see all earlier writes. To release a copy, delete your claim, *then* list the others, and delete the data if there
is none. To share a copy, write your claim, *then* see that a claim that holds is still there. Whoever deletes that one
will find yours. Failing that, the copy may be on its way out, so the pack is uploaded again under a new name.
"""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, Self, TypeVar

from berth.snapshots.audit import Audit
from berth.snapshots.bucket.objects import Objects
from berth.snapshots.local import Missing
from berth.snapshots.transfer_format import PackGone

T = TypeVar("T")
R = TypeVar("R")

PACKS = "_packs"
DATA = "data"
LISTS = ("held", "claims")
"""In the order of their deletion."""
REQUESTS_AT_ONCE = 8
MAX_CLAIMS_LOOKED_AT = 32
MAX_DAMAGED = 1000


class Upload(NamedTuple):
    snapshot: str
    salt: str

    def list_path(self, which: str) -> str:
        return f"{self.snapshot}/{self.salt}-{which}"


class Claim(NamedTuple):
    copy: str
    """Its folder."""
    upload: Upload

    @property
    def path(self) -> str:
        return f"{self.copy}/{self.upload.snapshot}@{self.upload.salt}"

    @classmethod
    def at(cls, path: str) -> Self | None:
        copy, _, name = path.rpartition("/")
        snapshot, found, salt = name.partition("@")
        return cls(copy, Upload(snapshot, salt)) if found else None


def new_copy(pack: str) -> str:
    return f"{PACKS}/{pack}/{secrets.token_hex(8)}"


class Claims:
    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._damaged: deque[str] = deque(maxlen=MAX_DAMAGED)

    def avoid(self, copy: str) -> None:
        """It was found damaged, so the next snapshot that needs its pack uploads that again."""
        self._damaged.append(copy)

    async def find(self, packs: Iterable[str]) -> dict[str, Claim]:
        """For each of these packs that can be shared, a claim that holds."""
        holding: dict[Upload, bool] = {}

        async def find(pack: str) -> Claim | None:
            for claim in filter(
                None, map(Claim.at, await self._objects.paths(f"{PACKS}/{pack}", MAX_CLAIMS_LOOKED_AT))
            ):
                if claim.upload not in holding:
                    holding[claim.upload] = await self._objects.exists(claim.upload.list_path("held"))
                if (
                    holding[claim.upload]
                    and claim.copy not in self._damaged
                    and await self._objects.exists(f"{claim.copy}/{DATA}")
                ):
                    return claim
            return None

        found = await _each(find, packs := list(packs))
        return {pack: claim for pack, claim in zip(packs, found, strict=True) if claim}

    async def make(self, upload: Upload, copies: Iterable[str], shared: Mapping[str, Claim]) -> None:
        """`shared` has a claim that holds, for each of the copies that exist already. The others are to be written."""

        async def claim(copy: str) -> None:
            await self._objects.write(Claim(copy, upload).path, b"")
            if copy in shared and not await self._objects.exists(shared[copy].path):
                raise PackGone

        await self._objects.write(upload.list_path("claims"), _encode(copies := list(copies)))
        await _each(claim, copies)

    async def confirm(self, upload: Upload, copies: Iterable[str]) -> None:
        await self._objects.write(upload.list_path("held"), _encode(copies))

    async def release(self, upload: Upload) -> None:
        """It can be cut short at any point, and called again."""
        lists, copies = [upload.list_path(each) for each in LISTS], set[str]()
        for path in lists:
            with suppress(Missing):
                copies.update(str(await self._objects.read(path), "ascii", "replace").split())

        async def release(copy: str) -> None:
            await self._objects.delete([Claim(copy, upload).path])
            await self._delete_if_unclaimed(copy)

        await _each(release, sorted(copy for copy in copies if copy.startswith(f"{PACKS}/")))
        await self._objects.delete(lists)

    async def sweep(self, copy: str) -> None:
        """Delete what was written after its upload's release, by a request that had been given up on.

        An upload's list comes before its claims and goes after them, so a claim without one is nobody's.
        """
        for claim in filter(None, map(Claim.at, await self._objects.paths(copy))):
            if not any([await self._objects.exists(claim.upload.list_path(each)) for each in LISTS]):
                await self._objects.delete([claim.path])
        await self._delete_if_unclaimed(copy)

    async def _delete_if_unclaimed(self, copy: str) -> None:
        if await self._objects.paths(copy, limit=2) == [f"{copy}/{DATA}"]:
            await self._objects.delete([f"{copy}/{DATA}"])


def audit(paths: set[str]) -> Audit:
    """Of a listing of the whole store."""
    claims: defaultdict[str, list[Upload]] = defaultdict(list)
    for path in filter(lambda path: path.startswith(f"{PACKS}/"), paths):
        claims[path.rpartition("/")[0]] += [claim.upload] if (claim := Claim.at(path)) else []
    unused, incomplete = [], set[str]()
    for copy, uploads in claims.items():
        if not any(upload.list_path(each) in paths for upload in uploads for each in LISTS):
            unused.append(copy)
        if f"{copy}/{DATA}" not in paths:
            incomplete.update(upload.snapshot for upload in uploads if upload.list_path("held") in paths)
    return Audit(sorted(unused), sorted(incomplete))


def _encode(copies: Iterable[str]) -> bytes:
    return "\n".join(copies).encode()


async def _each(work: Callable[[T], Awaitable[R]], items: list[T]) -> list[R]:
    """A few at a time. None is still running when this raises."""
    results: list[R] = []
    for first in range(0, len(items), REQUESTS_AT_ONCE):
        for result in await asyncio.gather(*map(work, items[first : first + REQUESTS_AT_ONCE]), return_exceptions=True):
            if isinstance(result, BaseException):
                raise result
            results.append(result)
    return results
