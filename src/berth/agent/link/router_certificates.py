"""The router's own certificates, which the cluster's authority signs when they are first needed.

No wildcard spans two labels, so there is one for each namespace, and for each port in it. Those of the namespaces that
the router has routes to are fetched ahead, and all are kept on disk, for when the server is down.
"""

import asyncio
import logging
import ssl
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from berth.agent.link.uplink import Uplink
from berth.model.errors import BerthError, Forbidden
from berth.net import certificates
from berth.net.router_names import certified_name, domains_of
from berth.router.tls.certificates import context_showing
from berth.system.clock import uptime
from berth.system.files import replace_file

log = logging.getLogger(__name__)

MAX_CERTIFICATES = 1024
"""Past this the oldest go. Any client can ask for a new one."""
PAUSE_S = 0.02
"""Between two requests to the server."""
PERIOD_S = 1.0
RENEW_S = 86400.0
RETRY_S = 10.0

_OWN = "own"
"""Stands for the certificate with the router's own name or address, which is shown if no other fits."""


class RouterCertificates:
    def __init__(self, folder: Path, uplink: Uplink, own_hosts: list[str], linked: Callable[[], bool]) -> None:
        self._folder, self._uplink, self._linked = folder, uplink, linked
        self._domains = domains_of(own_hosts)
        self._contexts: dict[str, ssl.SSLContext] = {}
        """Those that have been shown since they were signed."""
        # An earlier agent's are due at once: the node may have another name by now, or another cluster.
        kept = folder.glob("*.pem")
        self._renew_at = {path.stem.replace("@", "*"): 0.0 for path in kept}
        self._wanted = {_OWN}
        self._asking = asyncio.Lock()

    def find(self, host: str | None) -> ssl.SSLContext | None:
        return self._load(self._name_for(host)) or self._load(_OWN)

    def lacks(self, host: str | None) -> bool:
        return self._linked() and not self._load(self._name_for(host))

    async def obtain(self, host: str | None) -> None:
        async with self._asking:
            if self.lacks(host):
                await self._fetch(self._name_for(host))

    async def run(self, namespaces: Callable[[], Iterable[str]]) -> None:
        refused: set[str] = set()
        while True:
            await asyncio.sleep(PERIOD_S)
            names = (f"*.{namespace}.{domain}" for namespace in namespaces() for domain in self._domains)
            self._wanted = {_OWN, *map(self._name_for, islice(names, MAX_CERTIFICATES // 2))}
            refused &= self._wanted
            due = [name for name in self._wanted.union(self._renew_at) if self._renew_at.get(name, 0) <= uptime()]
            for name in due:
                if not self._linked() or name in refused:
                    continue
                if name not in self._wanted and name not in self._contexts:
                    self._drop(name)
                    continue
                async with self._asking:
                    error = await self._fetch(name)
                if isinstance(error, Forbidden):
                    refused.add(name)
                elif error:
                    log.warning("The router's certificate for %s could not be renewed: %s", name, error)
                    await asyncio.sleep(RETRY_S)

    def _name_for(self, host: str | None) -> str:
        return (host and certified_name(host, self._domains)) or _OWN

    def _path(self, name: str) -> Path:
        return self._folder / f"{name.replace('*', '@')}.pem"

    def _load(self, name: str) -> ssl.SSLContext | None:
        if name in self._renew_at and name not in self._contexts:
            try:
                self._contexts[name] = context_showing(self._path(name).read_bytes())
            except (FileNotFoundError, ssl.SSLError):
                self._drop(name)
            except OSError:  # Out of descriptors, perhaps. The file may be the only one until the server is back.
                return None
        return self._contexts.get(name)

    def _drop(self, name: str) -> None:
        self._contexts.pop(name, None)
        self._renew_at.pop(name, None)
        with suppress(OSError):
            self._path(name).unlink()

    async def _fetch(self, name: str) -> Exception | None:
        """Returns what went wrong, if anything did."""
        await asyncio.sleep(PAUSE_S)
        key = certificates.new_key()
        try:
            certificate = await self._uplink.certify_router(None if name == _OWN else name, key)
        except BerthError as error:
            return error
        self._contexts.pop(name, None)
        self._renew_at.pop(name, None)
        if len(self._renew_at) >= MAX_CERTIFICATES:
            self._drop(next(other for other in self._renew_at if other not in self._wanted))
        self._renew_at[name] = uptime() + RENEW_S
        pem = certificates.as_pem(key, certificate)
        try:
            self._folder.mkdir(mode=0o700, exist_ok=True)
            replace_file(self._path(name), pem)
        except OSError:  # A full disk must not end TLS.
            self._contexts[name] = context_showing(pem)
        return None
