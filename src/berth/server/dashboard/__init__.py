"""The dashboard's pages, which need no token: all that they show comes from the API, which does.

The page keeps its token in the tab's session storage and sends it as any client does. A cookie would not do: cookies
ignore ports, so the browser would send it to actors too, which are served on the same host.
"""

import hashlib
from collections.abc import Iterator
from functools import cache
from importlib.resources import files
from importlib.resources.abc import Traversable
from typing import NamedTuple

from aiohttp import web

from berth.model.errors import NotFound
from berth.server.api.table import Services, json_response
from berth.server.dashboard.codes import CODES, Codes

HOME = "/ui/"

_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; "
    "form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-cache",  # So that an upgraded server is never driven by the page of the one before.
}


class Asset(NamedTuple):
    body: bytes
    content_type: str
    etag: str


def mount(application: web.Application, services: Services) -> None:
    """Add the pages to the server's routes."""
    codes = application[CODES] = Codes()

    async def sign_in(request: web.Request) -> web.Response:
        """Whoever calls this has no token yet, so it reads no body."""
        token = codes.redeem(request.headers.get("Berth-Code", ""))
        services.tokens.check(f"Bearer {token}")
        response = json_response({"token": token})
        response.headers["Cache-Control"] = "no-store"
        return response

    for path in ("/", HOME.rstrip("/")):
        application.router.add_get(path, _lead_home)
    application.router.add_post(f"{HOME}sign-in", sign_in)
    application.router.add_get(f"{HOME}{{path:.*}}", _serve)


async def _lead_home(_: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": HOME})


async def _serve(request: web.Request) -> web.Response:
    if (asset := _assets().get(request.match_info["path"] or "index.html")) is None:
        raise NotFound(f"The dashboard has no such file. It is at {HOME}.")
    headers = _HEADERS | {"ETag": asset.etag}
    if request.headers.get("If-None-Match") == asset.etag:
        return web.Response(status=304, headers=headers)
    return web.Response(body=asset.body, content_type=asset.content_type, charset="utf-8", headers=headers)


@cache
def _assets() -> dict[str, Asset]:
    """Read whole and once, so that no request's path ever reaches the file system."""
    return dict(_read(files(__name__) / "static", ""))


def _read(folder: Traversable, prefix: str) -> Iterator[tuple[str, Asset]]:
    for entry in folder.iterdir():
        if entry.is_dir():
            yield from _read(entry, f"{prefix}{entry.name}/")
        elif content_type := _TYPES.get(entry.name.rpartition(".")[2]):
            body = entry.read_bytes()
            yield prefix + entry.name, Asset(body, content_type, f'"{hashlib.sha256(body).hexdigest()[:32]}"')
