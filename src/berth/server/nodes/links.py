"""The open node links: a bounded queue of frames for each, and the calls that await a reply."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from typing import TypeVar

import msgspec
from msgspec.structs import replace

from berth.model.attempts import Launch
from berth.model.errors import ERRORS_BY_CODE, BerthError, Unavailable
from berth.model.link.calls import Call, Question, Reply
from berth.model.link.messages import Order, Orders, Revocation, Revocations, ServerFrame, Welcome
from berth.model.link.metrics import NodeMetrics
from berth.model.link.sites import Site
from berth.model.timeouts import stretched
from berth.net.outbox import Outbox
from berth.system.logs import about

T = TypeVar("T")
log = logging.getLogger(__name__)

CALL_TIMEOUT_S = stretched(60.0)


class NodeLink:
    def __init__(self, connection: int) -> None:
        self.connection = connection
        self.outbox = Outbox()
        self.takes_revocations = False
        self.calls: dict[int, asyncio.Future[Reply]] = {}

    def resolve(self, reply: Reply) -> None:
        if (call := self.calls.get(reply.id)) and not call.done():
            call.set_result(reply)


class NodeLinks:
    def __init__(
        self,
        add_secrets: Callable[[Launch], Launch] = lambda launch: launch,
        unseal: Callable[[str, str], str] = lambda namespace, sealed: sealed,
    ) -> None:
        """These two fill in what only a node may see. Their results go on the wire, and nowhere else."""
        self._add_secrets, self._unseal = add_secrets, unseal
        self._open: dict[int, NodeLink] = {}
        self._ids = count(1)
        self.node_metrics: dict[int, NodeMetrics] = {}
        """The latest that came on each open link."""

    @contextmanager
    def open(self) -> Iterator[NodeLink]:
        link = NodeLink(next(self._ids))
        self._open[link.connection] = link
        try:
            yield link
        finally:
            del self._open[link.connection]
            self.node_metrics.pop(link.connection, None)
            for call_id in list(link.calls):
                link.resolve(Reply(call_id, error="its link closed"))

    def send(self, connection: int, frame: ServerFrame) -> None:
        if link := self._open.get(connection):
            match frame.message:
                case Orders() as orders:
                    frame = replace(frame, message=self._with_secrets(orders))
                case Welcome() as welcome:
                    frame = replace(frame, message=replace(welcome, everything=self._with_secrets(welcome.everything)))
            link.outbox.put(frame)

    def _with_secrets(self, orders: Orders) -> Orders:
        def filled(order: Order) -> Order:
            try:
                return replace(order, launch=self._add_secrets(order.launch)) if order.launch else order
            except BerthError as error:
                # The attempt is never accepted, and the node's other orders go through.
                fields = about(order.launch.workload if order.launch else None, attempt=order.attempt)
                log.error("Attempt %s cannot be sent to its node: %s", order.attempt, error, extra=fields)
                return replace(order, launch=None)

        if changes := orders.sites:
            changes = replace(
                changes, sites={host: site and self._with_key(site) for host, site in changes.sites.items()}
            )
        return replace(orders, orders=[filled(order) for order in orders.orders], sites=changes)

    def _with_key(self, site: Site) -> Site:
        try:
            return replace(site, key=self._unseal(site.namespace, site.key)) if site.key else site
        except BerthError:  # The sealing key has been replaced, and another certificate is on its way.
            return replace(site, chain="", key="")

    def revoke(self, revocations: list[Revocation]) -> None:
        for link in self._open.values():
            if link.takes_revocations:
                link.outbox.put(Revocations(revocations))

    def close(self, connection: int) -> None:
        if link := self._open.get(connection):
            link.outbox.close()

    def close_all(self) -> None:
        for link in self._open.values():
            link.outbox.close()

    async def ask(
        self, node: str, connection: int | None, question: Question, answer: type[T], extra_s: float = 0
    ) -> T:
        """`extra_s` is for a question that takes time by its nature."""
        if (link := self._open.get(connection or 0)) is None:
            raise Unavailable(f'Node "{node}" is not connected.')
        call = Call(next(self._ids), question)
        link.calls[call.id] = asyncio.Future()
        link.outbox.put(call)
        try:
            async with asyncio.timeout(CALL_TIMEOUT_S + extra_s):
                reply = await link.calls[call.id]
        except TimeoutError:
            reply = Reply(call.id, error="it took too long")
        finally:
            del link.calls[call.id]
        if reply.code:
            raise ERRORS_BY_CODE.get(reply.code, BerthError)(reply.error)
        if reply.error:
            raise Unavailable(f'Node "{node}" did not answer: {reply.error}.')
        return msgspec.msgpack.decode(reply.answer, type=answer)
