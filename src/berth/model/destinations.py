"""What an outbound rule allows: which addresses, and which host names."""

import re
from collections.abc import Iterable, Set
from functools import lru_cache
from ipaddress import IPv4Address, IPv4Network

from msgspec.structs import replace

from berth.model.spec.tasks import PUBLIC, Outbound

NEVER = tuple(map(IPv4Network, ("0.0.0.0/8", "127.0.0.0/8", "169.254.0.0/16", "198.19.0.0/23", "224.0.0.0/3")))
"""No rule opens these: this host, loopback, link-local, a sandbox's own, and multicast with all that lies above it."""
PRIVATE = (
    *map(IPv4Network, ("10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16")),
    IPv4Network("100.64.0.0/10"),  # Carrier-grade NAT, and many overlay networks.
    IPv4Network("168.63.129.16/32"),  # Azure's services for the machine that asks.
    IPv4Network("192.0.0.0/24"),  # Protocol assignments.
    IPv4Network("192.88.99.0/24"),  # 6to4 relays.
    IPv4Network("198.18.0.0/15"),  # Benchmarks.
)
"""Only a CIDR that lists them opens these, and only with an admin's permission."""

MAX_NAME_CHARS = 253
WILDCARD = "*."
_HOST_NAME = re.compile(r"[a-z0-9_-]{1,63}(\.[a-z0-9_-]{1,63})*")


def is_host_name(text: str) -> bool:
    """In lower case, and with no dot at its end."""
    return len(text) <= MAX_NAME_CHARS and bool(_HOST_NAME.fullmatch(text))


def is_public(network: IPv4Network) -> bool:
    """Whether all of it is."""
    return not any(map(network.overlaps, (*NEVER, *PRIVATE)))


def closed_mark(namespace: str) -> str:
    """Among what nodes are told to retain, this says that nothing is to be started with a network for a namespace."""
    return f"closed:{namespace}"


def leave_mark(namespace: str, cidr: str) -> str:
    """Likewise, this says that a namespace's sandboxes may list a private network."""
    return f"private:{namespace}:{cidr}"


def permitted(rule: Outbound, namespace: str, marks: Set[str]) -> Outbound:
    """As much of a rule as its namespace may have, by the marks that a node has been given."""
    if rule.allow and closed_mark(namespace) in marks:
        return Outbound()
    prefix = leave_mark(namespace, "")
    return within_leave(rule, frozenset(each.removeprefix(prefix) for each in marks if each.startswith(prefix)))


@lru_cache(maxsize=1024)
def within_leave(rule: Outbound, leave: frozenset[str]) -> Outbound:
    """Without the private addresses that lie outside these CIDRs."""
    if not (holes := beyond_leave(rule, leave)):
        return rule
    listed = Destinations(rule).listed
    others = (each for each in rule.allow if "/" not in each or each == PUBLIC)
    allow = (*others, *map(str, _without(listed, holes)))
    return replace(rule, allow=allow) if allow else Outbound()


def beyond_leave(rule: Outbound, leave: Iterable[str]) -> list[IPv4Network]:
    """The private networks that a rule lists, less these CIDRs."""
    listed = Destinations(rule).listed
    private = (
        max(one, other, key=lambda each: each.prefixlen) for one in listed for other in PRIVATE if one.overlaps(other)
    )
    return _without(private, map(IPv4Network, leave))


def _without(networks: Iterable[IPv4Network], holes: Iterable[IPv4Network]) -> list[IPv4Network]:
    """Two CIDRs are apart, or one holds the other."""
    left = list(networks)
    for hole in holes:
        outside = (each for each in left if not each.subnet_of(hole))
        left = [part for each in outside for part in (each.address_exclude(hole) if each.overlaps(hole) else [each])]
    return sorted(left)


class Destinations:
    """A rule that has been validated, taken apart."""

    def __init__(self, rule: Outbound) -> None:
        self.public = PUBLIC in rule.allow
        self.listed = [IPv4Network(each) for each in rule.allow if "/" in each and each != PUBLIC]
        self.denied = [IPv4Network(each) for each in rule.deny]
        self.names = frozenset(each for each in rule.allow if "/" not in each)
        self.resolves_any_name = rule.dns and self.public
        self.goes_by_name = bool(self.names) and (bool(self.denied) or not self.public)
        """Some address may be open only because a name has resolved to it."""

    def lists_name(self, name: str) -> bool:
        """`*.example.com` stands for names at any depth below `example.com`, and not for that itself."""
        parents = (name[index + 1 :] for index, char in enumerate(name) if char == ".")
        return is_host_name(name) and not self.names.isdisjoint((name, *(WILDCARD + each for each in parents)))

    def allows(self, address: IPv4Address) -> bool:
        """Without the help of a name."""
        if _within(address, NEVER):
            return False
        return _within(address, self.listed) or (self.public and not _within(address, (*PRIVATE, *self.denied)))

    def covers(self, other: "Destinations") -> bool:
        """True only if it allows all that the other does."""
        all_public = self.public and not self.denied
        same_public = self.public and all(_is_part(each, other.denied) for each in self.denied)
        return (
            (same_public or not other.public)
            and (self.resolves_any_name or not other.resolves_any_name)
            and ((all_public and self.resolves_any_name) or other.names <= self.names)
            and all(_is_part(each, self.listed) or (all_public and is_public(each)) for each in other.listed)
        )


def _within(address: IPv4Address, networks: Iterable[IPv4Network]) -> bool:
    return any(address in each for each in networks)


def _is_part(network: IPv4Network, of: Iterable[IPv4Network]) -> bool:
    return any(map(network.subnet_of, of))
