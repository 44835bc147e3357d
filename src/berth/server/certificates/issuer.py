"""Sees that each Route's host has the certificate that it asks for, and tells the core what came of each try.

All that it goes by is in the hosts' rows, so another server carries on where this one stops.
"""

import asyncio
import hashlib
import logging
import math
from collections import defaultdict, deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import NamedTuple

from berth.core.records.objects import DataRecord
from berth.kinds.route import sites
from berth.kinds.route.record import ACME, CLUSTER, Certificate, CertificateRecord, Failure, Source
from berth.kinds.route.requests import Challenged, Issued, NotIssued
from berth.kinds.route.spec import Route
from berth.model.backoff import back_off_s
from berth.model.errors import BerthError, Forbidden, Invalid, Unavailable
from berth.model.link.sites import wildcard_over
from berth.model.names import Kind
from berth.net import certificates
from berth.server.auth.authority import Authority
from berth.server.auth.keyring import Keyring
from berth.server.certificates import pairs
from berth.server.certificates.pairs import Pair
from berth.server.certificates.settings import AcmeSettings
from berth.server.control.feed import wait_and_clear
from berth.server.control.loop import ControlLoop
from berth.system.cancellation import TaskSet
from berth.system.clock import uptime

log = logging.getLogger(__name__)

LOOK_EVERY_S = 5.0
FIRST_RETRY_S, LONGEST_RETRY_S = 60.0, 6 * 3600.0
RENEW_AFTER = {CLUSTER: certificates.RENEW_AFTER, ACME: 2 / 3}
MAX_TRIES_AT_ONCE = 4
"""For ACME and for the other sources, each. A namespace has one of them at a time."""
ORDERS_PER_HOUR = 30
"""Of one namespace, since all share the account and its limits at the ACME server."""
ROUTERS_TIMEOUT_S = 20.0


class _Need(NamedTuple):
    route: Route
    source: Source
    issuer: str
    failures: int

    @property
    def host(self) -> str:
        return self.route.spec.host


class _Postponed(Unavailable):
    """No try was made, so none has failed."""

    def __init__(self, message: str, wait_s: float) -> None:
        super().__init__(message)
        self.wait_s = wait_s


class Issuer:
    def __init__(
        self,
        control: ControlLoop,
        keyring: Keyring,
        authority: Authority,
        acme: AcmeSettings | None,
        servers: Callable[[], Iterable[str]],
    ) -> None:
        """`servers` gives the hosts at which clients reach any server."""
        self._control, self._keyring, self._authority, self._acme = control, keyring, authority, acme
        self._servers = servers
        self._tries = TaskSet(log)
        self._slots = {is_acme: asyncio.Semaphore(MAX_TRIES_AT_ONCE) for is_acme in (False, True)}
        self._busy: set[tuple[str, bool]] = set()
        self._ordered_at: defaultdict[str, deque[float]] = defaultdict(partial(deque, maxlen=ORDERS_PER_HOUR))
        self._sealer = hashlib.sha256(keyring.key_for("certificates")).hexdigest()[:16]

    async def run(self) -> None:
        try:
            with self._control.feed.subscribe(Kind.ROUTE) as changed:
                while True:
                    with suppress(Unavailable):
                        self._start_tries(changed)
                    await wait_and_clear(changed, LOOK_EVERY_S)
        finally:
            self._tries.cancel()

    def _start_tries(self, changed: asyncio.Event) -> None:
        if self._control.cluster.on_hold:
            return
        lanes: dict[tuple[str, bool], list[str]] = {}
        needs = filter(None, map(self._need, self._control.cluster.table(sites.Claim)))
        for need in sorted(needs, key=lambda each: each.failures):  # Or those that keep failing could use every order.
            lanes.setdefault((need.route.key.namespace, need.source.name == ACME), []).append(need.host)
        for lane in lanes.keys() - self._busy:
            self._busy.add(lane)
            self._tries.start(self._work_off(lane, lanes[lane], changed))

    async def _work_off(self, lane: tuple[str, bool], hosts: list[str], changed: asyncio.Event) -> None:
        try:
            for host in hosts:
                async with self._slots[lane[1]]:
                    if need := self._need(host):
                        await self._try(need)
            changed.set()
        except BerthError:
            pass  # The server is recovering, and the next look finds what is left.
        finally:
            self._busy.remove(lane)

    def _need(self, host: str) -> _Need | None:
        cluster = self._control.cluster
        if (claim := cluster.table(sites.Claim).get(host)) is None:
            return None
        source, record = claim.source(cluster), cluster.table(CertificateRecord).get(host)
        held, failure = (record.held, record.failure) if record else (None, None)
        issuer, now = self._issuer_of(source), cluster.time_of_day
        if self._passes_for_server(held, host):
            return _Need(claim.lead, Source(CLUSTER), issuer, 0)
        if failure and (failure.source, failure.issuer) == (source, issuer):
            return _Need(claim.lead, source, issuer, failure.count) if failure.retry_at <= now else None
        has_failed = failure is not None and failure.source == source
        return _Need(claim.lead, source, issuer, 0) if has_failed or not self._is_current(held, source) else None

    def _is_current(self, held: Certificate | None, source: Source) -> bool:
        if held is None or held.source != source or (held.renew_at or math.inf) <= self._control.cluster.time_of_day:
            return False
        # A server that was started without its ACME settings leaves a good certificate alone.
        return held.issuer == self._issuer_of(source) or (source.name == ACME and self._acme is None)

    def _issuer_of(self, source: Source) -> str:
        signers = {CLUSTER: self._authority.pin, ACME: self._acme.directory if self._acme else ""}
        return f"{self._sealer} {signers.get(source.name, '')}"

    def _passes_for_server(self, held: Certificate | None, host: str) -> bool:
        return held is not None and held.source.name == CLUSTER and self._covers_server(host)

    def _covers_server(self, host: str) -> bool:
        names = (name.lower().removesuffix(".") for name in self._servers())
        return any(host in (name, wildcard_over(name)) for name in names)

    async def _try(self, need: _Need) -> None:
        key, control = need.route.key, self._control
        try:
            pair = await self._obtain(need)
        except BerthError as error:
            count, wait_s = need.failures + 1, back_off_s(need.failures + 2, LONGEST_RETRY_S, first_s=FIRST_RETRY_S)
            if isinstance(error, _Postponed):
                count, wait_s = need.failures, error.wait_s
            retry_at = control.cluster.time_of_day + wait_s
            failure = Failure(
                source=need.source, issuer=need.issuer, message=error.message, count=count, retry_at=retry_at
            )
            record = control.cluster.table(CertificateRecord).get(need.host)
            withdraw = self._passes_for_server(record.held if record else None, need.host)
            await control.submit(NotIssued(key, need.host, failure, withdraw))
        else:
            now, share = control.cluster.time_of_day, RENEW_AFTER.get(need.source.name)
            certificate = Certificate(
                source=need.source,
                issuer=need.issuer,
                chain=pair.chain,
                key=self._keyring.encrypt(key, need.host, pair.key),
                expires_at=pair.expires_at,
                renew_at=now + (pair.expires_at - now) * share if share else None,
            )
            await control.submit(Issued(key, need.host, certificate))
        await control.committed()

    async def _obtain(self, need: _Need) -> Pair:
        if need.source.name == CLUSTER:
            return self._from_authority(need.host)
        return await (self._by_acme(need) if need.source.name == ACME else self._from_secret(need))

    def _from_authority(self, host: str) -> Pair:
        if self._covers_server(host):
            cause = "A certificate from the cluster's CA for this host would pass for a server's."
            raise Forbidden(f"{cause} Choose another host, or set `tls`.")
        key = certificates.new_key()
        return pairs.pair_of(self._authority.certify_route(key.public_key(), host), key)

    async def _from_secret(self, need: _Need) -> Pair:
        key = need.route.secret
        assert key
        if (secret := self._control.cluster.get(DataRecord, key)) is None:
            raise Invalid(f"{key} does not exist.")
        sealed = secret.manifest.spec.data
        data = {
            name: self._keyring.decrypt(key.namespace, sealed[name])
            for name in sealed.keys() & {pairs.CHAIN, pairs.KEY}
        }
        try:
            return await asyncio.to_thread(pairs.from_secret, data, need.host)
        except Invalid as error:
            raise Invalid(f"{key} {error.message}") from None

    async def _by_acme(self, need: _Need) -> Pair:
        if self._acme is None:
            raise Unavailable("The server has no --acme-directory. Ask an admin, or use another source.")
        recent = self._ordered_at[need.route.key.namespace]
        if len(recent) == ORDERS_PER_HOUR and (wait_s := recent[0] + 3600 - uptime()) > 0:
            raise _Postponed(f"The namespace has placed its {ORDERS_PER_HOUR} ACME orders of this hour.", wait_s)
        recent.append(uptime())
        await asyncio.to_thread(import_module, "acme.client")  # It takes long, and most servers never need it.
        from berth.server.certificates.acme_orders import order

        pair = await order(self._acme, self._keyring.key_for("acme"), need.host, partial(self._publish, need))
        if pair.expires_at <= self._control.cluster.time_of_day:
            raise Unavailable("The ACME server's certificate has already expired. Check the server's clock.")
        return pair

    async def _publish(self, need: _Need, challenges: dict[str, str]) -> None:
        """The ACME server may ask any router. One that is out of reach is probably not in DNS either."""
        control, deadline = self._control, uptime() + ROUTERS_TIMEOUT_S
        with control.feed.subscribe(need.route.key) as changed:
            await control.submit(Challenged(need.route.key, need.host, challenges))
            await control.committed()
            while need.host in control.cluster.sites and sites.nodes_behind(control.cluster, need.host):
                if uptime() >= deadline:
                    return
                await wait_and_clear(changed, 1)
