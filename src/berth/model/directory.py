"""Names inside the cluster: what is listed, who may call it, and where a name and a port lead.

The server sends every node each **listing**, the part of a Service, a Stream or a ServiceAlias that names depend on. A
node then answers its own tasks with no help. A **full name** is `NAME.NAMESPACE`, or `NAME-INDEX.SUBDOMAIN.NAMESPACE`
for one replica. A gang is not listed: each member's launch says all that it needs to know of the others.
"""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from berth.model.guards import Access, Guard
from berth.model.names import Key, Kind

DOMAIN = "svc.cluster.local"

_SUFFIXES = (f".{DOMAIN}", ".svc")
_MAX_STEM_CHARS = 58  # With a dash and an index, that fills a label of DNS.


class Listing(Struct, frozen=True, kw_only=True, omit_defaults=True):
    key: Key
    allow_from: tuple[str, ...] = ()
    port_names: dict[str, int] = {}

    # Of a Service or a Stream.
    guard: Guard | None = None
    has_subscribers: bool = False
    subscriber_digest: str = ""
    """Of a stream's second token, which only subscribes."""

    # Of a Service.
    labels: dict[str, str] = {}
    replicas: int = 0
    """At most 1 unless they have names, so that scaling changes no listing."""
    subdomain: str | None = None

    # Of a ServiceAlias.
    selector: dict[str, str] = {}
    to: str | None = None
    ports: dict[int, str] = {}
    """Each leads to a number or to a name. With none, every port leads to itself."""
    headless: bool = False
    """Then only Routes go by its `ports`."""


def listing_id(key: Key) -> str:
    return f"{key.kind}/{key.host}"


class Member(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A slot that has a name of its own: a gang's member, or a replica of a service that has a subdomain."""

    workload: Key
    index: int = 0
    gang_size: int = 0
    subdomain: str | None = None

    @property
    def name(self) -> str:
        return f"{self.workload.name[:_MAX_STEM_CHARS]}-{self.index}"

    @property
    def full_name(self) -> str:
        return f"{self.name}.{self.subdomain or self.workload.name}.{self.workload.namespace}"

    @property
    def host(self) -> str:
        """As routers know it. No request from outside can name it."""
        return f"{self.workload.kind.lower()}/{self.index}/{self.workload.host}"

    def sibling(self, name: str, count: int) -> "Member | None":
        """The one of its workload's first `count` that has this name."""
        index = name.rpartition("-")[2]
        other = replace(self, index=int(index)) if index.isascii() and index.isdecimal() else None
        return other if other and other.name == name and other.index < count else None


def is_member_host(host: str) -> bool:
    return "/" in host


def member_route(attempt: str) -> str:
    """What routers take for a member's attempt. Calls to it are counted apart from its workload's requests."""
    return f"{attempt}/member"


class Caller(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """All that decides what a task may call."""

    namespace: str
    calls: tuple[str, ...] = ()
    only_listed: bool = False
    """It may call nothing but `calls`."""
    member: Member | None = None

    @property
    def gang(self) -> Member | None:
        return self.member if self.member and self.member.gang_size else None

    def lists(self, host: str) -> bool:
        return host in self.calls or host.removesuffix(f".{self.namespace}") in self.calls


class Target(NamedTuple):
    host: str
    port: int


class Call(Struct, frozen=True, array_like=True):
    """What the last hop needs to know of a connection that a task has made by name."""

    port: int
    source: str = ""
    """Between a gang's members, the address from which it is to come."""
    from_host: bool = False
    """The caller is on its node's own network, which takes a privilege."""


Backend = tuple[str, Call | None]
"""A host that may take a Route's request. With no call, that goes to the host's `$PORT`."""


class CallFault(StrEnum):
    REFUSED = "refused"
    """Nothing listened."""
    NO_SUCH_PORT = "no such port"
    NOT_OPEN = "not open"
    """To the caller's namespace."""
    NOT_LISTED = "not listed"
    """In the caller's `calls`."""


class FailedCall(Struct, frozen=True):
    """It is told to the callee's namespace and never to the caller's, which must not learn what others have."""

    host: str
    fault: CallFault
    port: int = 0


def is_cluster_name(name: str) -> bool:
    """Whether nothing outside could have it."""
    return name.endswith((".cluster.local", ".svc"))


def spellings(full_name: str, caller: Caller) -> list[str]:
    """For a hosts file, which cannot let the world's `NAME.NAMESPACE` outrank that of another namespace."""
    short, _, namespace = full_name.rpartition(".")
    plain = [full_name, short] if namespace == caller.namespace else [full_name] * caller.lists(full_name)
    return [*(full_name + suffix for suffix in _SUFFIXES), *plain]


class Directory:
    def __init__(self) -> None:
        self.listings: dict[str, Listing] = {}
        self.guarded: dict[str, Listing] = {}
        """Those of services and streams, by host."""
        self.locked: set[str] = set()
        """The hosts among them that have `access: token`."""
        self._services: dict[str, dict[str, Listing]] = {}
        """By namespace and name."""
        self.backends = lru_cache(4096)(self._backends)

    def update(self, changes: Mapping[str, Listing | None]) -> None:
        self.backends.cache_clear()
        for its_id, listing in changes.items():
            self._note_guard(old := self.listings.pop(its_id, None), listing)
            if old and old.key.kind is Kind.SERVICE:
                del self._services[old.key.namespace][old.key.name]
                if not self._services[old.key.namespace]:
                    del self._services[old.key.namespace]
            if listing:
                self.listings[its_id] = listing
                if listing.key.kind is Kind.SERVICE:
                    self._services.setdefault(listing.key.namespace, {})[listing.key.name] = listing

    def _note_guard(self, old: Listing | None, new: Listing | None) -> None:
        # A stream may have taken a service's name, or the other way round, and that news may have come first.
        if old and self.guarded.get(old.key.host) is old:
            del self.guarded[old.key.host]
            self.locked.discard(old.key.host)
        if new and new.guard:
            self.guarded[new.key.host] = new
            (self.locked.add if new.guard.access is Access.TOKEN else self.locked.discard)(new.key.host)

    def selected_by(self, alias: Listing) -> list[Listing]:
        services = self._services.get(alias.key.namespace, {})
        if not alias.selector:
            return [services[alias.to]] if alias.to in services else []
        return [each for _, each in sorted(services.items()) if alias.selector.items() <= each.labels.items()]

    # What a name stands for.

    def find(self, caller: Caller, name: str) -> str | None:
        """The full name for which a lower-case name stands, if the caller may call that."""
        for full_name in _full_names(caller, name):
            if fellow := self.fellow(caller, full_name):
                return fellow.full_name
            if self._replica(caller, full_name) or self._may_call(caller, full_name):
                return full_name
        return None

    def behind(self, caller: Caller, full_name: str) -> list[str]:
        """The full names whose addresses it has. That is itself, unless it is a headless alias."""
        alias = self._alias(full_name)
        services = self.selected_by(alias) if alias and alias.headless else ()
        replicas = (each.full_name for service in services for each in _replicas_of(service))
        return [each for each in replicas if self._replica(caller, each)] or [full_name]

    def all_names(self, caller: Caller) -> Iterator[str]:
        """The full name of all that it may call. Some may come twice."""
        listed = (each if "." in each else f"{each}.{caller.namespace}" for each in caller.calls)
        hosts = (*listed, *(each.key.host for each in self.listings.values()))
        yield from (each for each in hosts if self._may_call(caller, each))
        replicas = (each.full_name for listing in self.listings.values() for each in _replicas_of(listing))
        yield from (each for each in replicas if self._replica(caller, each))
        if gang := caller.gang:
            yield from (replace(gang, index=index).full_name for index in range(gang.gang_size))

    def fellow(self, caller: Caller, full_name: str) -> Member | None:
        """A member of the caller's own gang: `JOB-INDEX`, alone or under the job's name or that of any alias."""
        name, *subdomain, namespace = full_name.split(".") if "." in full_name else ("", "")
        if not (gang := caller.gang) or namespace != caller.namespace:
            return None
        is_under = subdomain in ([], [gang.workload.name]) or self._alias(full_name.partition(".")[2])
        return gang.sibling(name, gang.gang_size) if is_under else None

    # Where a connection goes.

    def targets(self, caller: Caller, full_name: str, port: int) -> list[Target]:
        """Any of them will do. There are none if the caller may not make this call."""
        if member := self.fellow(caller, full_name) or self._replica(caller, full_name):
            return [Target(member.host, port)]
        if not self._may_call(caller, full_name):
            return []
        if not (alias := self._alias(full_name)):
            return [Target(full_name, port)]
        if not (wanted := alias.ports.get(port) if alias.ports and not alias.headless else str(port)):
            return []
        return self._at_port(alias, wanted)

    def _backends(self, host: str, port: str | None) -> list[Backend] | None:
        """Where a Route's path leads: only where a call by name could. None if the host is not listed."""
        if not (listing := self._alias(host) or self.listings.get(f"{Kind.SERVICE}/{host}")):
            return None
        if listing.ports:
            port = listing.ports.get(_number_of(port, listing))
        elif port is None:
            return [(each, None) for each in self._hosts_behind(listing)]
        return [(each.host, Call(each.port)) for each in self._at_port(listing, port)] if port else []

    def _at_port(self, listing: Listing, port: str) -> list[Target]:
        """That is the callees' own, as a number or as one of their names for it."""
        if port.isdecimal():
            return [Target(host, int(port)) for host in self._hosts_behind(listing)]
        services = self._services_behind(listing)
        return [Target(each.key.host, each.port_names[port]) for each in services if port in each.port_names]

    def _hosts_behind(self, listing: Listing) -> list[str]:
        if listing.to:
            return [f"{listing.to}.{listing.key.namespace}"]
        return [each.key.host for each in self._services_behind(listing)]

    def _services_behind(self, listing: Listing) -> list[Listing]:
        if listing.key.kind is Kind.SERVICE:
            return [listing]
        return sorted(self.selected_by(listing), key=lambda each: not each.replicas)

    def fault_in(self, caller: Caller, name: str, port: int = 0) -> FailedCall | None:
        """Why a name was not found, or led nowhere at a port. None if nothing of that name is listed."""
        for host in _full_names(caller, name):
            if listing := self._alias(host) or self.listings.get(f"{Kind.SERVICE}/{host}"):
                if _admits(listing, caller):
                    return FailedCall(host, CallFault.NO_SUCH_PORT, port)
                return FailedCall(host, CallFault.NOT_LISTED if _is_open(listing, caller) else CallFault.NOT_OPEN)
        return None

    def _alias(self, host: str) -> Listing | None:
        return self.listings.get(f"{Kind.SERVICE_ALIAS}/{host}")

    def _may_call(self, caller: Caller, host: str) -> bool:
        """An alias hides the service of its name. What is not listed, such as an actor, has to be in `calls`."""
        if listing := self._alias(host) or self.listings.get(f"{Kind.SERVICE}/{host}"):
            return _admits(listing, caller)
        return host.partition(".")[2] == caller.namespace and caller.lists(host)

    def _replica(self, caller: Caller, full_name: str) -> Member | None:
        """Whoever may call its service may call it, and so may whoever may call an alias that selects that."""
        name, _, parent = full_name.partition(".")
        subdomain, _, namespace = parent.partition(".")
        for service in self._services.get(namespace, {}).values():
            if service.subdomain != subdomain:
                continue
            if replica := Member(workload=service.key, subdomain=subdomain).sibling(name, service.replicas):
                alias = self._alias(parent)
                by_alias = alias and _admits(alias, caller) and service in self.selected_by(alias)
                return replica if by_alias or _admits(service, caller) else None
        return None


def _number_of(port: str | None, alias: Listing) -> int:
    """Zero if it means none. An alias's only port need not be named."""
    if port is None:
        return min(alias.ports) if len(alias.ports) == 1 else 0
    return int(port) if port.isdecimal() else alias.port_names.get(port, 0)


def _full_names(caller: Caller, name: str) -> list[str]:
    qualified = [name.removesuffix(suffix) for suffix in _SUFFIXES if name.endswith(suffix)]
    return qualified or [f"{name}.{caller.namespace}", name]


def _is_open(listing: Listing, caller: Caller) -> bool:
    return caller.namespace == listing.key.namespace or caller.namespace in listing.allow_from


def _admits(listing: Listing, caller: Caller) -> bool:
    return _is_open(listing, caller) and (caller.lists(listing.key.host) or not caller.only_listed)


def _replicas_of(service: Listing) -> Iterator[Member]:
    for index in range(service.replicas if service.subdomain else 0):
        yield Member(workload=service.key, index=index, subdomain=service.subdomain)
