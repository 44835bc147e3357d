"""The hosts that no task in a network of its own may call, and their addresses.

The list is kept on disk, since an agent may start sandboxes before it has heard from the server. Names are looked
up only while some sandbox may call out. An address that a name has had stays forbidden while the name is listed:
a resolver may give a different few each time, or none.
"""

import asyncio
import logging
import socket
from collections.abc import Set
from contextlib import suppress
from ipaddress import IPv6Address, ip_address
from pathlib import Path

from berth.agent.linux.disk import read_record, write_record
from berth.model.timeouts import stretched

REFRESH_S = 30
_LOOKUP_TIMEOUT_S = stretched(5)
_MAX_ADDRESSES_PER_NAME = 64

logger = logging.getLogger(__name__)


class ForbiddenHosts:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._known = read_record(path, dict[str, list[str]]) or {}
        self._changed = asyncio.Event()
        self._lookups: dict[str, asyncio.Task[None]] = {}
        """The last for each name."""
        self._awaited: set[str] = set()
        """The names whose first lookup is under way."""
        self._refresh_at = 0.0

    def replace(self, hosts: Set[str]) -> None:
        if hosts != self._known.keys():
            self._known = {host: self._known.get(host) or _literal(host) or [] for host in hosts}
            self._lookups = {name: lookup for name, lookup in self._lookups.items() if name in hosts}
            self._publish()

    async def addresses(self) -> frozenset[str]:
        """This waits for the resolver only if it has yet to answer about a name for the first time."""
        now = asyncio.get_running_loop().time()
        if due := now >= self._refresh_at:
            self._refresh_at = now + REFRESH_S
        for name, known in self._known.items():
            if (name not in self._lookups or (due and self._lookups[name].done())) and _literal(name) is None:
                if name not in self._lookups and not known:
                    self._awaited.add(name)
                self._lookups[name] = asyncio.create_task(self._look_up(name))
        if first := [lookup for name, lookup in self._lookups.items() if name in self._awaited]:
            await asyncio.wait(first)
        return frozenset().union(*self._known.values())

    async def wait_for_change(self, addresses: Set[str]) -> None:
        while True:
            changed = self._changed
            if await self.addresses() != addresses:
                return
            with suppress(TimeoutError):
                async with asyncio.timeout(REFRESH_S):
                    await changed.wait()

    async def _look_up(self, name: str) -> None:
        lookup = asyncio.get_running_loop().getaddrinfo(name, None, family=socket.AF_INET, type=socket.SOCK_STREAM)
        try:
            found = [str(answer[4][0]) for answer in await asyncio.wait_for(lookup, _LOOKUP_TIMEOUT_S)]
        except (OSError, UnicodeError) as error:
            if name in self._awaited:
                logger.warning("%s has no address, so sandboxes cannot be kept from it yet: %s", name, error)
            return
        finally:
            self._awaited.discard(name)
        if name in self._known and (new := sorted({*found} - {*self._known[name]})):
            self._known[name] = [*self._known[name], *new][-_MAX_ADDRESSES_PER_NAME:]
            self._publish()

    def _publish(self) -> None:
        self._changed.set()
        self._changed = asyncio.Event()
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            write_record(self._path, self._known)
        except OSError as error:
            logger.warning("The hosts that sandboxes may not call could not be written down: %s", error)


def _literal(host: str) -> list[str] | None:
    """None for a name. A sandbox has no IPv6, so such an address needs no rule."""
    try:
        address = ip_address(host.strip("[]"))
    except ValueError:
        return None
    if isinstance(address, IPv6Address):
        return [str(address.ipv4_mapped)] if address.ipv4_mapped else []
    return [str(address)]
