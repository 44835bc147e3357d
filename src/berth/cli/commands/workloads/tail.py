"""`berth tail`: subscribes to a stream at a router, and subscribes again for as long as the stream lives.

The API is asked how the stream is, where the routers are, and for the authority by which they are known over TLS.
If a router demands a token, it gets the one that only subscribes to this stream, and never the API's.
"""

import json
import socket
import ssl
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

import click

from berth.cli import options
from berth.cli.commands.workloads.streams import stream_key
from berth.cli.render.columns import condition
from berth.cli.render.output import note, printable
from berth.client import Client, Json, connect
from berth.client.transport.requests import CONNECT_TIMEOUT_S
from berth.client.watch import MAX_OUTAGE_S
from berth.model.errors import BerthError, Invalid, NotFound, Unauthorized, Unavailable
from berth.model.names import Key, Kind
from berth.net.addresses import host_and_port, is_loopback
from berth.net.router_tls import router_context, secured

_PAUSES_S = (0.05, 0.1, 0.25, 0.5, 1.0)
_CHUNK_BYTES = 64 * 1024
_MAX_EVENT_BYTES = 32 * 2**20


class Address(NamedTuple):
    host: str
    port: int
    tls: bool


class Message(NamedTuple):
    event: str
    data: str


def _address(text: str) -> Address:
    with suppress(ValueError):
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.hostname and not url.path.strip("/"):
            tls = url.scheme == "https"
            return Address(url.hostname, url.port or (443 if tls else 80), tls)
    raise Invalid(f'"{text[:80]}" is not a router\'s address. Write https://HOST:7401.')


@click.command()
@options.name_argument(Kind.STREAM)
@click.option("-q", "--query", metavar="MQL", help="Such as 'select path where status >= 500'.")
@click.option("--router", metavar="URL", help="Ask this router.  [default: a ready node's]")
@click.option("--count", type=click.IntRange(min=1), metavar="N", help="End after N events.")
@options.namespace_option()
def tail(name: str, query: str | None, router: str | None, count: int | None, namespace: str) -> None:
    """Print a stream's events as they come, one a line, until it ends."""
    address = None if router is None else _address(router)
    printed = 0
    for messages in _Subscription(stream_key(name, namespace), query, address):
        lines = [_one_line(each.data) for each in messages if each.event == "message"]
        if lines := lines[: count and count - printed]:
            click.echo("\n".join(lines))
            printed += len(lines)
        for message in messages:
            if message.event == "lost":
                cause = "this subscriber was too slow" + (", or its query too costly" if query else "")
                note(f"{_fields(message.data).get('count', 'Some')} events were lost: {cause}.")
        if printed == count:
            return


def _one_line(data: str) -> str:
    """What a terminal would obey is escaped as JSON would, so an event that is JSON stays so."""
    return data if data.isprintable() else "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in data)


def _fields(text: str | bytes) -> Json:
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    return {}


class _Subscription:
    """Yields messages in batches, and ends when the stream has."""

    def __init__(self, key: Key, query: str | None, router: Address | None) -> None:
        self._key = key
        self._query = query
        self._given = router
        self._routers = [router] if router else []
        self._tls: ssl.SSLContext | None = None
        """With no token there is none, and the system's authorities are used."""
        self._token: str | None = None
        self._refusal: str | None = None
        """Why a router wants a token, until one has been fetched."""
        self._found = False
        self._reported: str | None = None

    def __iter__(self) -> Iterator[list[Message]]:
        misses, reached_at = 0, time.monotonic()
        while self._is_alive():
            try:
                for messages in self._listen():
                    misses, self._reported = 0, None
                    yield messages
                reached_at = time.monotonic()
            except (OSError, HTTPException) as error:
                self._routers.append(router := self._routers.pop(0))
                cause = f"The router at {host_and_port(router.host, router.port)} does not answer ({error})."
                if time.monotonic() - reached_at > MAX_OUTAGE_S or (self._given and not self._found):
                    raise Unavailable(f"{cause} Name another with --router.") from None
                self._report(f"{cause} Trying again.")
            time.sleep(_PAUSES_S[min(misses, len(_PAUSES_S) - 1)])
            misses += 1

    def _is_alive(self) -> bool:
        """A router goes on without the server, and so does a subscription that knows of one."""
        try:
            with connect() as client:
                status = client.get(Kind.STREAM, self._key.name, namespace=self._key.namespace)["status"]
                if not self._given:
                    self._learn_routers([node["status"] for node in client.objects(Kind.NODE)])
                if self._refusal:
                    self._fetch_token(client, self._refusal)
                if self._tls is None and any(router.tls for router in self._routers):
                    self._tls = router_context(client.authority())
        except NotFound:
            if not self._found:
                raise
            note(f"{self._key} was deleted.")
            return False
        except (Unavailable, Unauthorized) as error:
            if not self._routers:
                raise
            if self._refusal and not self._found:
                raise type(error)(f"The router demands the stream's token, which only the API gives. {error}") from None
            if self._refusal:
                self._report(f"{self._refusal} Trying again.")
            return True
        self._found |= not self._given
        if status["state"] == "Failed" and status.get("servingGeneration") is None:
            raise BerthError(f"{self._key} is {condition(status)}")
        if status["state"] == "Succeeded":
            note(f"{self._key} has ended.")
            return False
        if status.get("servingGeneration") is None:
            self._report(f"{self._key} is {condition(status).rstrip('.')}. Waiting for it.")
        return True

    def _fetch_token(self, client: Client, refusal: str) -> None:
        """A stream that has been deleted and applied again has a new one."""
        token = client.router_token(Kind.STREAM, self._key.name, namespace=self._key.namespace, subscribe=True)
        if token == self._token:
            raise BerthError(refusal)
        self._token, self._refusal = token, None
        self._routers = [each._replace(tls=each.tls or not is_loopback(each.host)) for each in self._routers]

    def _learn_routers(self, nodes: list[Json]) -> None:
        """Those that are known keep their turn. One on loopback may be another machine's, so it comes last."""
        ready = {_address(secured(node["router"])) for node in nodes if node["state"] == "Ready" and node.get("router")}
        new = sorted(ready.difference(self._routers), key=lambda router: (is_loopback(router.host), router))
        self._routers = new + [router for router in self._routers if router in ready]

    def _listen(self) -> Iterator[list[Message]]:
        if not self._routers:
            self._report("No node is ready, so there is no router. Waiting for one.")
            return
        target = "/" if self._query is None else f"/?{urlencode({'query': self._query}, errors='replace')}"
        with closing(self._connection_to(self._routers[0])) as connection:
            connection.connect()
            _enable_keepalive(connection.sock)
            token = {"X-Berth-Token": self._token} if self._token else {}
            connection.request("GET", target, headers={"Host": self._key.host, "Accept": "text/event-stream"} | token)
            with connection.getresponse() as response:
                if response.status != 200:
                    self._handle_error(response.status, _fields(response.read(_CHUNK_BYTES)))
                    return
                if response.headers.get_content_type() != "text/event-stream":
                    raise BerthError(f"The last stage of {self._key} does not answer with events. See `berth logs`.")
                self._found = True
                with suppress(OSError, HTTPException):  # The router resets a response whose worker has died.
                    yield from _messages(response)
        self._report("The connection ended. Events are missed until there is a new one.")

    def _connection_to(self, router: Address) -> HTTPConnection:
        if router.tls:
            return HTTPSConnection(router.host, router.port, timeout=CONNECT_TIMEOUT_S, context=self._tls)
        return HTTPConnection(router.host, router.port, timeout=CONNECT_TIMEOUT_S)

    def _handle_error(self, status: int, refusal: Json) -> None:
        message = str(refusal.get("message", f"{self._key} answers with HTTP {status}."))
        if status == 400:
            raise Invalid(message + _pointer(self._query or "", refusal.get("position")))
        if status == 401 and refusal.get("reason") == "Unauthorized":
            self._refusal = message
            return
        # A router may hear of a stream a moment after the server has.
        if status < 500 and not (status == 404 and refusal.get("reason") == "NotFound" and not self._given):
            raise BerthError(message)
        self._found = True
        self._report(f"{message} Trying again.")

    def _report(self, text: str) -> None:
        """Once for each time that events stop coming."""
        if self._reported is None:
            note(text)
        self._reported = text


def _enable_keepalive(connection: socket.socket) -> None:
    """A stream may be silent for any length of time, so only TCP can find that a router's machine has gone."""
    connection.settimeout(None)
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}.items():
        if hasattr(socket, option):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)


def _pointer(query: str, position: object) -> str:
    """The line of the query that is at fault, with a caret below the place."""
    if not (isinstance(position, int) and 0 <= position <= len(query)):
        return ""
    before, after = query[:position].rpartition("\n")[2], query[position:].partition("\n")[0]
    return f"\n{before}{after}\n{' ' * len(printable(before))}^"


def _messages(response: HTTPResponse) -> Iterator[list[Message]]:
    """Server-sent events. One that the connection cuts short is left out."""
    rest, event, held_bytes = b"", "", 0
    data: list[str] = []
    while chunk := response.read1(_CHUNK_BYTES):
        *lines, rest = (rest + chunk).split(b"\n")
        batch = []
        for line in lines:
            field, colon, value = line.removesuffix(b"\r").decode(errors="replace").partition(":")
            if field == "data":
                data.append(value.removeprefix(" "))
                held_bytes += len(line)
            elif field == "event":
                event = value.strip()
            elif not (field or colon):
                batch += [Message(event or "message", " ".join(data))] if data else []
                event, data, held_bytes = "", [], 0
        if batch:
            yield batch
        if held_bytes + len(rest) > _MAX_EVENT_BYTES:
            raise BerthError(f"An event is over {_MAX_EVENT_BYTES >> 20} MiB. Select fewer fields with --query.")
