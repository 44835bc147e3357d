"""The addresses that stand for names. They mean something only to the task that was given them, or to its gang.

They lie in 240.0.0.0/4, which is reserved, so they hide no real network. A gang's members are numbered in order, and so
can pass addresses to one another. Any other name gets an address when it is first asked for. A program may keep that
for good, so the record of them goes into snapshots.
"""

from collections.abc import Iterable
from ipaddress import IPv4Address, IPv4Network
from zlib import crc32

ALL = IPv4Network("240.0.0.0/4")
ANY_CALLER = "240.0.0.1"
"""Where a call seems to come from, unless it is from another member of the gang."""
MAX_NAMES = 4096
"""For one task. Beyond that, those that it asked for longest ago are forgotten."""

_MEMBERS, _NAMED = IPv4Network("240.1.0.0/16"), IPv4Network("248.0.0.0/6")


def member_address(index: int) -> str:
    return str(_MEMBERS[1 + index])


def member_index(address: str) -> int | None:
    offset = int(IPv4Address(address)) - int(_MEMBERS[1])
    return offset if 0 <= offset < _MEMBERS.num_addresses - 1 else None


class AddressBook:
    """No address is ever given to a second name while the first is remembered, whatever names others choose."""

    def __init__(
        self, recorded: Iterable[tuple[str, str]] = (), block: IPv4Network = _NAMED, most: int = MAX_NAMES
    ) -> None:
        self._block, self._most = block, most
        self._addresses = dict(recorded)
        self._names = {address: name for name, address in self._addresses.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._addresses

    @property
    def record(self) -> list[tuple[str, str]]:
        return list(self._addresses.items())

    def name_at(self, address: str) -> str | None:
        return self._names.get(address)

    def address_of(self, name: str) -> str:
        """By a hash if that is free, so that all tasks nearly always agree."""
        offset, address = crc32(name.encode()), self._addresses.pop(name, None)
        while address is None or self._names.get(address, name) != name:
            address, offset = str(self._block[1 + offset % (self._block.num_addresses - 2)]), offset + 1
        self._addresses[name], self._names[address] = address, name
        if len(self._addresses) > self._most:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address
