"""Shares the server's one thread among its callers.

A caller is a namespace, or an address that has shown no token. Its calls begin one at a time, so a turn of the event
loop never holds many of them. Each is charged the CPU time that it takes. While another namespace is active, a caller
that has had more than its share waits: before its next call, and between the pieces of a stream or an upload.

Tokens for all namespaces, and nodes, are charged nothing and never wait.
"""

import asyncio
import math
import types
from collections.abc import AsyncIterator, Awaitable, Generator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from contextvars import ContextVar
from time import monotonic, thread_time
from typing import Any, TypeVar

from berth.model.names import Key

T = TypeVar("T")

SHARE = 0.25
"""Of the time, for each caller."""
BURST_S = 0.1
"""Of CPU time, for one that has been quiet."""
MAX_DEBT_S = 10.0
LONG_WORK_SHARE = 0.02
"""For what cannot be interrupted, and so holds up every wake that meets it."""
LONG_WORK_BURST_S = 0.2
MAX_LONG_WORK_DEBT_S = 30.0
ACTIVE_FOR_S = 10.0
CALL_COST_S = 0.0002
"""What cannot be measured from within a call: parsing its head, and sending its response."""
MAX_IDLE_ACCOUNTS = 1024


class Account:
    def __init__(self, turns: "Turns", namespace: str | None) -> None:
        self._turns, self._namespace = turns, namespace
        self._paid_at = self._long_work_paid_at = -math.inf
        self._line = asyncio.Lock()
        self.large_body, self._long_work = asyncio.Lock(), asyncio.Lock()

    @property
    def in_debt(self) -> bool:
        return self._paid_at > monotonic()

    @property
    def is_idle(self) -> bool:
        is_paid = max(self._paid_at, self._long_work_paid_at) <= monotonic()
        return is_paid and not any(each.locked() for each in (self._line, self.large_body, self._long_work))

    def charge(self, cpu_s: float) -> None:
        if self._turns.is_contended(self._namespace):
            now = monotonic()
            self._paid_at = min(max(self._paid_at, now - BURST_S / SHARE) + cpu_s / SHARE, now + MAX_DEBT_S)

    async def take_turn(self) -> None:
        async with self._line:
            await asyncio.sleep(max(0, self._paid_at - monotonic()))
        self.charge(CALL_COST_S)

    @asynccontextmanager
    async def long_work(self) -> AsyncIterator[None]:
        async with self._long_work:
            await asyncio.sleep(max(0, self._long_work_paid_at - monotonic()))
            began = monotonic()
            try:
                yield
            finally:
                if self._turns.is_contended(self._namespace):
                    now, since = monotonic(), max(self._long_work_paid_at, began - LONG_WORK_BURST_S / LONG_WORK_SHARE)
                    self._long_work_paid_at = min(since + (now - began) / LONG_WORK_SHARE, now + MAX_LONG_WORK_DEBT_S)


_account: ContextVar[Account | None] = ContextVar("account", default=None)


class Turns:
    def __init__(self) -> None:
        self._accounts: dict[tuple[str | None, str], Account] = {}
        self._latest: str | None = None
        self._latest_at = self._other_at = -math.inf
        """When the namespace that was active last was so, and when any other was."""

    async def begin(self, namespace: str) -> None:
        """Wait for a call's turn. From here on the task, and any that it starts, works for that namespace."""
        self._note_active(namespace)
        _account.set(account := self._account_of(namespace, ""))
        await account.take_turn()

    async def after_anonymous(self, address: str) -> None:
        """Only once a call has been answered is it known to have had no good token."""
        await self._account_of(None, address).take_turn()

    def note_changes(self, keys: Iterable[Key]) -> None:
        """A namespace whose actors are woken by the router is active too."""
        for namespace in {key.namespace for key in keys if key.namespace}:
            self._note_active(namespace)

    def is_contended(self, namespace: str | None) -> bool:
        return monotonic() < (self._other_at if namespace == self._latest else self._latest_at) + ACTIVE_FOR_S

    def _note_active(self, namespace: str) -> None:
        if namespace != self._latest:
            self._latest, self._other_at = namespace, self._latest_at
        self._latest_at = monotonic()

    def _account_of(self, namespace: str | None, address: str) -> Account:
        if (key := (namespace, address)) not in self._accounts:
            if len(self._accounts) >= MAX_IDLE_ACCOUNTS:
                self._accounts = {key: each for key, each in self._accounts.items() if not each.is_idle}
            self._accounts[key] = Account(self, namespace)
        return self._accounts[key]


@types.coroutine
def metered(call: Awaitable[T]) -> Generator[Any, None, T]:
    """Await a call, and charge each of its steps to whomever it turns out to work for."""
    steps, thrown = call.__await__(), None
    while True:
        began = thread_time()
        try:
            awaited = steps.throw(thrown) if thrown else next(steps)
        except StopIteration as end:
            return end.value  # type: ignore[no-any-return]
        finally:
            thrown = None
            if account := _account.get():
                account.charge(thread_time() - began)
        try:
            yield awaited
        except BaseException as error:
            thrown = error


async def pace() -> None:
    """For a call that goes on and on, between two of its pieces."""
    if (account := _account.get()) and account.in_debt:
        await account.take_turn()


def large_body() -> AbstractAsyncContextManager[object]:
    """A namespace has one such body in memory at a time."""
    return account.large_body if (account := _account.get()) else nullcontext()


def long_work() -> AbstractAsyncContextManager[object]:
    """For what takes long on another thread, or in the control loop. All the time that passes is charged."""
    return account.long_work() if (account := _account.get()) else nullcontext()
