"""Signed URLs. A client makes one from a sandbox's access token, and it names neither the sandbox nor the key.

So its signature is tried against each pair of them: first the sandboxes in memory, and then those in the database.
Anybody can ask for such a search. Each of the two has one searcher at a time, who rests for most of it.
"""

import asyncio
import hashlib
import hmac
import re
from base64 import b64decode
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from itertools import islice

from aiohttp import web

from berth.model.errors import Unauthorized
from berth.model.names import Key, Kind
from berth.server.auth.grants import Grant
from berth.server.e2b import credentials
from berth.server.e2b.envd import transfers
from berth.server.e2b.route import Route, SelfChecked, acting
from berth.server.e2b.sandbox import find_running, is_sandbox
from berth.server.e2b.wire import Refused
from berth.server.operations.base import Context
from berth.system.clock import epoch_now, uptime

PATH = "/files"
MAX_SEARCHES = 32
"""Of each sort, running or waiting."""
MAX_STORED_TRIES = 200_000
"""Pairs of a key and an actor."""
BATCH = 500
REST_PER_WORK = 4
"""So each sort takes at most a fifth of the server's time."""

_SIGNATURE = re.compile(r"v1_([A-Za-z0-9+/]{43})")
_EXPIRY = re.compile(r"-?[0-9]{1,18}")

Found = tuple[Grant, Key]


class Signature:
    def __init__(self, http: web.Request) -> None:
        query, expiry = http.query, http.query.get("signature_expiration")
        if not (given := _SIGNATURE.fullmatch(query.get("signature", "").replace(" ", "+"))):
            raise Unauthorized("The URL's signature is missing or malformed.")
        if expiry is not None and not _EXPIRY.fullmatch(expiry):
            raise Unauthorized("The URL's `signature_expiration` is not a time in seconds.")
        if expiry is not None and int(expiry) < int(epoch_now()):
            raise Unauthorized("signature is already expired")  # Clients match these words.
        signed = f"{query.get('path', '')}:{'read' if http.method == 'GET' else 'write'}:{query.get('username', '')}:"
        self._before = hashlib.sha256(signed.encode(errors="replace"))
        self._after = "" if expiry is None else f":{expiry}"
        self._digest = b64decode(given[1] + "=")

    def is_by(self, access_token: str) -> bool:
        (digest := self._before.copy()).update((access_token + self._after).encode())
        return hmac.compare_digest(digest.digest(), self._digest)


class _Searchers:
    def __init__(self) -> None:
        self._turn, self._count, self._rested_at = asyncio.Lock(), 0, 0.0

    async def run(self, steps: AsyncGenerator[Found | None, None]) -> Found | None:
        if self._count >= MAX_SEARCHES:
            raise Refused(429, "Too many signed URLs are being checked. Try again in a moment.")
        self._count += 1
        try:
            async with self._turn, aclosing(steps):
                await asyncio.sleep(max(0, self._rested_at - uptime()))
                began = uptime()
                async for found in steps:
                    self._rested_at = uptime() + (uptime() - began) * REST_PER_WORK
                    if found:
                        return found
                    await asyncio.sleep(self._rested_at - uptime())
                    began = uptime()
            return None
        finally:
            self._count -= 1


class _SignedUrls:
    def __init__(self) -> None:
        self._in_memory, self._stored = _Searchers(), _Searchers()

    async def serve(self, context: Context, http: web.Request) -> web.StreamResponse:
        grant, key = await self._find(context, Signature(http))
        handler = transfers.download if http.method == "GET" else transfers.upload
        async with acting(context, grant, http):
            return await handler(context, await find_running(context, grant, key.name), http)

    async def _find(self, context: Context, signature: Signature) -> Found:
        found = await self._in_memory.run(_search_memory(context, signature))
        if found := found or await self._stored.run(_search_store(context, signature)):
            return found
        raise Unauthorized("The signature is wrong, its sandbox has ended, or its key has been revoked.")


async def _search_memory(context: Context, signature: Signature) -> AsyncGenerator[Found | None, None]:
    keys = [key for key, record in context.control.cluster.objects.items() if is_sandbox(record)]
    for found in _try(context, signature, keys[::-1], context.tokens.editors_by_namespace()):
        yield found


async def _search_store(context: Context, signature: Signature) -> AsyncGenerator[Found | None, None]:
    """It reads only an index of names. An actor that is no sandbox was never given a token, and so matches nothing."""
    editors, tries = context.tokens.editors_by_namespace(), 0
    for namespace in editors:
        after = None
        while tries < MAX_STORED_TRIES:
            keys = await context.control.store.search(Kind.ACTOR, namespace, after, BATCH)
            for found in _try(context, signature, keys, editors):
                yield found
            tries += 1 + len(keys) * len(editors[namespace])
            if len(keys) < BATCH:
                break
            after = keys[-1]


def _try(
    context: Context, signature: Signature, keys: Sequence[Key], editors: dict[str, list[Grant]]
) -> Iterator[Found | None]:
    """Gives the outcome of each batch, of which there is at least one."""
    pairs = ((grant, key) for key in keys for grant in editors.get(key.namespace or "", ()))
    while True:
        batch = list(islice(pairs, BATCH))
        yield next((it for it in batch if signature.is_by(credentials.issue(context, it[0].id, it[1].name))), None)
        if len(batch) < BATCH:
            return


def routes() -> list[Route]:
    serve = _SignedUrls().serve
    return [SelfChecked("GET", PATH, serve), SelfChecked("POST", PATH, serve), SelfChecked("OPTIONS", PATH, _preflight)]


async def _preflight(context: Context, http: web.Request) -> web.Response:
    allowed = {"Access-Control-Allow-Methods": "GET, POST", "Access-Control-Allow-Headers": "*"}
    return web.Response(status=204, headers=allowed)


async def allow_any_origin(http: web.Request, response: web.StreamResponse) -> None:
    """The URL is all the proof there is, so a page that has it may use it."""
    if http.path == PATH:
        response.headers["Access-Control-Allow-Origin"] = "*"
