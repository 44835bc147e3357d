"""The dashboard's pages, which need no token: all that they show comes from the API, which does.

The page keeps its token in the tab's session storage and sends it as any client does. A cookie would not do: cookies
ignore ports, so the browser would send it to actors too, which are served on the same host.
"""

import hashlib
from functools import cache
from pathlib import Path

from aiohttp import web

from berth.model.errors import NotFound
from berth.server.operations.base import Context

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


def mount(application: web.Application, context: Context) -> None:
    """Add the pages to the server's routes."""

    async def sign_in(request: web.Request) -> web.Response:
        """Whoever calls this has no token yet, so it reads no body."""
        token = context.sign_in_codes.redeem(request.headers.get("Berth-Code", ""))
        context.tokens.authenticate(token)
        return web.json_response({"token": token}, headers={"Cache-Control": "no-store"})

    for path in ("/", HOME.rstrip("/")):
        application.router.add_get(path, _redirect_home)
    application.router.add_post(f"{HOME}sign-in", sign_in)
    application.router.add_get(f"{HOME}{{path:.*}}", _serve)


async def _redirect_home(_: web.Request) -> web.Response:
    return web.Response(status=302, headers={"Location": HOME})


async def _serve(request: web.Request) -> web.Response:
    name = request.match_info["path"] or "index.html"
    if (body := _files().get(name)) is None:
        raise NotFound(f"The dashboard has no such file. It is at {HOME}.")
    headers = _HEADERS | {"ETag": f'"{hashlib.sha256(body).hexdigest()[:32]}"'}
    if request.headers.get("If-None-Match") == headers["ETag"]:
        return web.Response(status=304, headers=headers)
    return web.Response(body=body, content_type=_TYPES[name.rpartition(".")[2]], charset="utf-8", headers=headers)


@cache
def _files() -> dict[str, bytes]:
    """Read whole and once, so that no request's path ever reaches the file system."""
    static = Path(__file__).parent / "static"
    return {str(path.relative_to(static)): path.read_bytes() for path in static.rglob("*") if path.suffix[1:] in _TYPES}
