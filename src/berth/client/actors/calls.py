"""Requests to one actor's routes, each with the retries that it allows."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from berth.client.api import object_path
from berth.client.transport.connection import Body
from berth.client.transport.requests import RESPONSE_TIMEOUT_S, Query, Transport
from berth.client.transport.response import Response, Unsent
from berth.model.errors import BerthError
from berth.model.names import Kind

WAKE_TIMEOUT_S = 3 * RESPONSE_TIMEOUT_S
"""A call may have to wait for a template, a worker and a restore. The server gives up first, with the reason."""

_MAX_JSON_BYTES = 16 * 2**20


class ActorCalls:
    def __init__(
        self, transport: Transport, name: str, namespace: str | None, path: str = "", query: Query | None = None
    ) -> None:
        """`path` and `query` are for a volume, which has some of the same routes."""
        self.transport, self.name, self.namespace = transport, name, transport.namespace(namespace)
        self._path, self._query = path or object_path(Kind.ACTOR, name), {"namespace": self.namespace, **(query or {})}

    async def open(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Response:
        """One try."""
        return await self.transport.open(method, self._path + route, {**self._query, **query}, body, timeout_s)

    async def json(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Any:
        """One try."""
        async with await self.open(method, route, query, body, timeout_s) as response:
            return await response.json(_MAX_JSON_BYTES)

    async def once(
        self, method: str, route: str, query: Query, body: Body = None, timeout_s: float | None = WAKE_TIMEOUT_S
    ) -> Any:
        """For what must not be done twice."""
        return await self.transport.retry(lambda: self.json(method, route, query, body, timeout_s), Unsent)

    async def repeatable(self, method: str, route: str, query: Query) -> Any:
        return await self.transport.retry(lambda: self.json(method, route, query))

    @contextmanager
    def parsing(self) -> Iterator[None]:
        """For parsing what a sandbox has sent, which is untrusted and may have any shape."""
        try:
            yield
        except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
            mend = "Something in it may have broken Berth's guest: roll it back."
            raise BerthError(f'Actor "{self.name}" gave an answer that makes no sense. {mend}') from error
