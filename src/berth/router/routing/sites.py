"""The hosts that Routes have claimed, and where a request for one of them goes."""

import re
from collections import Counter
from collections.abc import Sequence
from http import HTTPStatus

from berth.model.directory import Backend, Directory
from berth.model.link.sites import Site, SitePath, wildcard_over
from berth.net.e2b import INTERPRETER_PORT, SANDBOX_PATH
from berth.net.shares import namespace_of
from berth.router.errors import HttpError
from berth.router.http.heads import RequestHead
from berth.router.routing.paths import Prefixes

INTERPRETER = "the interpreter"
"""Stands for the server, as a host and as a name in any namespace. No workload's name has a space in it."""

_CHALLENGES = b"/.well-known/acme-challenge/"
_AUTHORITY = re.compile(rb"([\w.-]{1,253}?)\.?(?::\d{0,5})?")
_LABEL = re.compile(r"(?:(\d{1,5})-)?([\w-]{1,63})")
_INTERPRETER_CALL = re.compile(rb"/execute|/contexts(?:/[\w-]{1,64}(?:/restart)?)?")


class Answer(HttpError):
    """A response of the router's own that is no refusal."""

    def __init__(self, status: HTTPStatus, fields: bytes, body: bytes = b"") -> None:
        super().__init__(status, status.name, status.phrase)
        self._fields, self._body = fields, body

    def response(self, *, connection: bytes, head_only: bool = False) -> bytes:
        start = b"HTTP/1.1 %d %b\r\nContent-Length: %d" % (self.status, self.message.encode(), len(self._body))
        return b"%b\r\n%b%b\r\n%b" % (start, self._fields, connection, b"" if head_only else self._body)


class Sites(dict[str, tuple[Site, Prefixes]]):
    def __init__(self) -> None:
        self.directory = Directory()
        self.namespaces = Counter[str]()
        """Those that have any, with how many."""

    def put(self, host: str, site: Site) -> None:
        self.remove(host)
        self[host] = site, Prefixes(site.paths)
        self.namespaces[site.namespace] += 1

    def remove(self, host: str) -> None:
        if found := self.pop(host, None):
            self.namespaces[namespace := found[0].namespace] -= 1
            if not self.namespaces[namespace]:
                del self.namespaces[namespace]

    def direct(self, head: RequestHead) -> Sequence[Backend]:
        """Turn a request towards its Route's target, if its host has a Route. Raises the answer if it goes nowhere.

        If the target is an alias or a service, the request is for one of the backends that this returns.
        """
        if not (authority := _AUTHORITY.fullmatch(head.authority)):
            return ()
        host = authority[1].decode().lower()
        if not (found := self.get(host) or self.get(wildcard_over(host))):
            return ()
        site, prefixes = found
        if head.actor_only and namespace_of(head.host) != site.namespace:
            # Such a client's host is the router's own name, and a Route for that name must not get its request.
            raise HttpError(421, "MisdirectedRequest", "This host has a Route, so ate-target-actor cannot be used.")
        head.route_to("")
        if site.challenges and head.target.startswith(_CHALLENGES):
            _answer_challenge(site, head.target.removeprefix(_CHALLENGES).decode("latin-1"))
        path = prefixes.match(head.target)
        if not (head.is_confidential() or (path and path.allow_http)):
            target = head.target if head.target.startswith(b"/") else b"/"
            raise Answer(HTTPStatus.PERMANENT_REDIRECT, b"Location: https://%b%b\r\n" % (head.authority, target))
        if path is None:
            raise HttpError(404, "NotFound", f"No Route of {host} has a prefix of this path.")
        if path.to:
            return self._follow(head, path, site.namespace)
        _route_by_label(head, host.partition(".")[0], site.namespace)
        return ()

    def _follow(self, head: RequestHead, path: SitePath, namespace: str) -> Sequence[Backend]:
        backends = self.directory.backends(host := f"{path.to}.{namespace}", path.port)
        if backends is None and (path.port is None or path.port.isdecimal()):
            head.route_to(host, int(path.port) if path.port else None)
        elif not backends:
            raise HttpError(404, "NotFound", "The Route of this path leads to nothing. Ask `berth why route`.")
        return backends or ()


def _answer_challenge(site: Site, token: str) -> None:
    if answer := site.challenges.get(token):
        raise Answer(HTTPStatus.OK, b"Content-Type: application/octet-stream\r\n", answer.encode())


def _route_by_label(head: RequestHead, label: str, namespace: str) -> None:
    named = _LABEL.fullmatch(label)
    port = int(named[1]) if named and named[1] else None
    if not named or (port is not None and not 0 < port < 2**16):
        raise HttpError(404, "NotFound", "The host's first label is neither NAME nor PORT-NAME.")
    if port == INTERPRETER_PORT and _INTERPRETER_CALL.fullmatch(head.target) and head.is_confidential():
        # E2B has a program at this port. In Berth the server does its work, and checks the sandbox's access token.
        head.route_to(f"{INTERPRETER}.{namespace}")
        line = b"%b %b%b HTTP/1.1\r\nE2b-Sandbox-Id: %b\r\n"
        start = line % (head.method, SANDBOX_PATH.encode(), head.target, named[2].encode())
        head.forwarded = start + head.forwarded.partition(b"\r\n")[2]
    else:
        head.route_to(f"{named[2]}.{namespace}", port, port_first=port is not None)
        head.actor_only = True  # A wildcard must not publish the namespace's internal services.
