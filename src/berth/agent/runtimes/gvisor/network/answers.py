"""The addresses that names have resolved to for one sandbox, which are open to it while its rule lists those names.

Time alone closes none, since a program may keep an address through a freeze or a suspend, or for good. One is retired
once its TTL has passed and a later answer for its name lacks it. It then takes no new connection, and keeps those
that it has. The record goes into snapshots, and each TTL begins anew when it is read.
"""

from collections.abc import Collection, Iterable
from ipaddress import IPv4Network
from typing import NamedTuple

from msgspec import Struct

from berth.model.destinations import Destinations, is_public

MAX_ANSWERS = 1024
"""Beyond that, the retired are forgotten first, and then those that were given longest ago."""
MIN_TTL_S = 30
"""Time for one process to use its answer, although another has since had a different one."""


class Answer(Struct, array_like=True):
    name: str
    address: str
    ttl_s: int
    retired: bool = False


class NamedAddresses(NamedTuple):
    current: frozenset[str] = frozenset()
    retired: frozenset[str] = frozenset()


class Answers:
    def __init__(self, recorded: Iterable[Answer] = (), now: float = 0) -> None:
        self._given = {(each.name, each.address): (each, now) for each in recorded}
        """Each with the time at which it was last given, the oldest first."""

    @property
    def record(self) -> list[Answer]:
        return [answer for answer, _ in self._given.values()]

    def add(self, name: str, addresses: Collection[str], ttl_s: int, now: float) -> None:
        """This answer is about to be given to the sandbox."""
        for address in addresses:
            if is_public(IPv4Network(address)):
                self._given.pop((name, address), None)
                self._given[name, address] = Answer(name, address, ttl_s), now
        self.confirm(name, addresses, now)
        if (excess := len(self._given) - MAX_ANSWERS) > 0:
            for key in sorted(self._given, key=lambda key: not self._given[key][0].retired)[:excess]:
                del self._given[key]

    def confirm(self, name: str, addresses: Collection[str], now: float) -> None:
        """The name has these addresses now. That opens none that the sandbox was never given."""
        for key, (answer, given_at) in self._given.items():
            if answer.name != name:
                continue
            if answer.address in addresses:
                answer.retired, self._given[key] = False, (answer, now)
            elif _expiry(answer, given_at) <= now:
                answer.retired = True

    def overdue(self, allowed: Destinations, now: float) -> list[str]:
        """The names that have an open address whose TTL has passed, the longest overdue first."""
        expiries = sorted((_expiry(each, at), each.name) for each, at in self._given.values() if not each.retired)
        return list(dict.fromkeys(name for at, name in expiries if at <= now and allowed.lists_name(name)))

    def open_under(self, allowed: Destinations) -> NamedAddresses:
        listed = [each for each in self.record if allowed.goes_by_name and allowed.lists_name(each.name)]
        current = frozenset(each.address for each in listed if not each.retired)
        return NamedAddresses(current, frozenset(each.address for each in listed) - current)


def _expiry(answer: Answer, given_at: float) -> float:
    return given_at + max(answer.ttl_s, MIN_TTL_S)
