"""`berth ui`: opens the dashboard, signed in."""

import html
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import click

from berth.cli import options
from berth.cli.render.output import echo, note
from berth.client import Json
from berth.client.location import Location, default_namespace, locator
from berth.client.transport.io import BlockingIo, run
from berth.client.transport.requests import Transport
from berth.model.errors import Unavailable
from berth.model.names import check_name
from berth.model.quantities import show_seconds
from berth.net.addresses import ServerAddress

OPENER_WAIT_S = 2.0
"""An opener that has not failed by then is taken to be the browser itself."""

_LAUNCHER = "berth-sign-in-"


@click.command()
@click.argument("word", metavar="[KIND]", required=False, shell_complete=options.complete_kinds)
@click.argument("name", required=False, shell_complete=options.complete_names())
@options.namespace_option(None, "Show this namespace only.")
@click.option("--print", "only_print", is_flag=True, help="Print the link, and open no browser.")
def ui(word: str | None, name: str | None, namespace: str | None, only_print: bool) -> None:
    """Open the dashboard in a browser, signed in with your token."""
    page = _page(word, name, namespace)
    address, reply = _ask_for_code(locator(None, None)())
    link = f"{address.url}/ui/#{page}{'&' if '?' in page else '?'}code={quote(reply['code'])}"
    if not only_print and _open_browser(link, reply["expiresInSeconds"]):
        echo(f"Opened {address.url}/ui/ in your browser. If it cannot read the file that leads there, use --print.")
    else:
        echo(link)
        note(f"The link signs in once, within {show_seconds(reply['expiresInSeconds'])}.")
    if address.tls:
        note("Unless the server has --tls-cert, have the browser trust `ca.crt` from its data folder.")


def _page(word: str | None, name: str | None, namespace: str | None) -> str:
    path = "/"
    if word:
        kind, name = options.subject(word, name)
        path += kind.plural
        if name:
            path += f"/{namespace or default_namespace()}" * kind.namespaced + f"/{check_name(name)}"
    return f"{path}?ns={namespace}" if namespace else path


def _ask_for_code(location: Location) -> tuple[ServerAddress, Json]:
    """The browser goes where this went. The server's own idea of its address may be of no use from here."""

    def ask(address: ServerAddress) -> tuple[ServerAddress, Json]:
        transport = Transport(lambda: Location((address,), location.token), BlockingIo(), patience_s=0)
        try:
            return address, run(transport.call("POST", "/v1/sign-in-codes", {}))
        finally:
            run(transport.close())

    *others, last = location.addresses
    for address in others:
        with suppress(Unavailable):
            return ask(address)
    return ask(last)


def _write_launcher(link: str, lifetime_s: float) -> Path:
    """A page that leads to the link, and that only this user can read. Any user can read a browser's arguments."""
    for earlier in Path(tempfile.gettempdir()).glob(f"{_LAUNCHER}*.html"):
        with suppress(OSError):
            if (found := earlier.lstat()).st_uid == os.geteuid() and found.st_mtime < time.time() - lifetime_s:
                earlier.unlink()
    with tempfile.NamedTemporaryFile("w", prefix=_LAUNCHER, suffix=".html", delete=False) as page:
        page.write(f'<!doctype html><meta http-equiv="refresh" content="0; url={html.escape(link)}">\n')
    return Path(page.name)


def _open_browser(link: str, lifetime_s: float) -> bool:
    """`webbrowser` would settle for a text browser, which runs no script, and would let a browser write over ours."""
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    opener = os.environ.get("BROWSER") or ("open" if sys.platform == "darwin" else has_screen and "xdg-open")
    if not opener:
        return False
    quiet = subprocess.DEVNULL
    environment = {name: value for name, value in os.environ.items() if name != "BERTH_TOKEN"}
    try:
        page = _write_launcher(link, lifetime_s).as_uri()
        process = subprocess.Popen(
            [opener, page], stdin=quiet, stdout=quiet, stderr=quiet, env=environment, start_new_session=True
        )
        return process.wait(OPENER_WAIT_S) == 0
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False
