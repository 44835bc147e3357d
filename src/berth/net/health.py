"""`/livez` and `/readyz`, as servers and agents both answer them. They take no token, and say only yes or no."""

from collections.abc import Awaitable, Callable
from pathlib import Path

import msgspec
from aiohttp import web

from berth.system.process_stats import free_bytes

LIVE_PATH, READY_PATH = "/livez", "/readyz"
MIN_FREE_BYTES = 16 * 2**20

Checks = Callable[[], Awaitable[dict[str, bool]]]


class Health(msgspec.Struct):
    ok: bool
    checks: dict[str, bool]


def has_free_space(*folders: Path) -> bool:
    return all(free_bytes(folder) >= MIN_FREE_BYTES for folder in folders)


def is_probe(path: str) -> bool:
    return path in (LIVE_PATH, READY_PATH) or path.startswith(f"{READY_PATH}/")


def mount(application: web.Application, checks: Checks) -> None:
    async def live(_: web.Request) -> web.Response:
        """To answer at all, the event loop must turn. A restart would mend nothing else."""
        return _response({})

    async def ready(request: web.Request) -> web.Response:
        found = await checks()
        if (only := request.match_info.get("check")) is None:
            return _response(found)
        if only not in found:
            raise web.HTTPNotFound(reason=f"No such check: there are {', '.join(found)}")
        return _response({only: found[only]})

    application.router.add_get(LIVE_PATH, live)
    application.router.add_get(READY_PATH, ready)
    application.router.add_get(READY_PATH + "/{check}", ready)


def _response(checks: dict[str, bool]) -> web.Response:
    health = Health(all(checks.values()), checks)
    return web.Response(
        body=msgspec.json.encode(health),
        status=200 if health.ok else 503,
        content_type="application/json",
        headers={"Cache-Control": "no-store"},
    )
