"""The rules for a sandbox that may connect out. Its packets leave through its filter, to a relay on the host.

    host                                     │ the sandbox's namespace
    the world ══ host table ══ slirp4netns ──┼── tap ══ filter ══ downlink ── eth0

The relay makes each connection as an ordinary program would, so the host forwards nothing. The filter judges by
address, and a host name counts for those that `resolver` has found for it. But only the host knows which addresses are
its own at this instant, so those are left to a table on the host that matches just the relay's sockets, by their group.
That table belongs to a process, which `nft flush ruleset` respects, and goes with it.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from ipaddress import IPv4Address, IPv4Network, collapse_addresses
from pathlib import Path

from berth.agent.linux.processes import is_linux
from berth.agent.linux.sockets import is_own_address
from berth.agent.linux.spawn import missing_tools
from berth.agent.names import rules as gateway_rules
from berth.agent.names.rules import DNS_PORT, RESOLVER
from berth.agent.runtimes.gvisor.network.answers import NamedAddresses
from berth.agent.runtimes.gvisor.network.namespace import RELAY_NETWORK, Network
from berth.agent.runtimes.gvisor.releases.runsc import SETUP
from berth.model.destinations import NEVER, PRIVATE, Destinations

TOOLS = ("setpriv", "slirp4netns")
TUN = Path("/dev/net/tun")
TAP = "outlet"

ADD_TAP = f"""\
tuntap add {TAP} mode tap
link set {TAP} addrgenmode none
link set {TAP} arp off up
"""
HOOK_TAP = f"""\
table netdev berth {{
    chain back {{
    }}
    chain relayed {{
        type filter hook ingress device {TAP} priority 0; policy drop;
        arp operation request fwd to downlink
        meta protocol ip jump back
    }}
}}
"""

_OUT, _BACK, _TRANSPORT = f"fwd to {TAP}", "fwd to downlink", "ip protocol { tcp, udp }"
_RELAY = IPv4Network(RELAY_NETWORK)[2]
# Above the ranges that are given to accounts and to containers.
_FIRST_GROUP = 0x7BC00000


def group_of(network: Network) -> int:
    return _FIRST_GROUP + int(network.number, 16)


def host_table_name(network: Network) -> str:
    return f"berth_{network.link}"


def obstacle() -> tuple[str, str] | None:
    """Why no sandbox on this node can call out, and the mend."""
    user = "a sandbox that may call out"
    if not is_linux(5, 13):
        return f"This kernel is too old for {user}.", "Use Linux 5.13 or newer."
    if not TUN.exists():
        return f"There is no {TUN}, which {user} needs.", "Run `modprobe tun`."
    if missing := missing_tools(TOOLS):
        return f"There is no {' or '.join(missing)}, which {user} needs.", SETUP
    return None


def sandbox_rules(network: Network, allowed: Destinations, forbidden: Iterable[str], named: NamedAddresses) -> str:
    """They replace the last in one step, and apply to open connections too."""
    blocked = _set_of([*NEVER, *forbidden])
    rules = [
        f"beyond arp operation reply {_OUT}",
        f"back ip saddr {RELAY_NETWORK} icmp type destination-unreachable {_BACK}",
        f"back tcp flags & rst == rst {_BACK}",
        *_dns_rules(network, allowed),
    ]
    for addresses, packets in _openings(allowed, named):
        rules.append(f"beyond ip saddr {network.inside} ip daddr != {blocked} ip daddr {addresses} {packets} {_OUT}")
        rules.append(f"back ip saddr != {blocked} ip saddr {addresses} {_BACK}")
    flushes = [f"flush chain netdev berth {chain}\n" for chain in ("beyond", "back")]
    return "".join([*flushes, *(f"add rule netdev berth {each}\n" for each in rules), *_unanswered(network, allowed)])


def _openings(allowed: Destinations, named: NamedAddresses) -> Iterator[tuple[str, str]]:
    """Matches for addresses, each with one for the packets that may go there."""
    if allowed.public:
        yield f"!= {_set_of([*PRIVATE, *allowed.denied])}", _TRANSPORT
    if allowed.listed or named.current:
        yield _set_of([*allowed.listed, *named.current]), _TRANSPORT
    if named.retired:
        yield _set_of(named.retired), "tcp flags & syn != syn"


def _dns_rules(network: Network, allowed: Destinations) -> list[str]:
    queries = f"{_TRANSPORT} th dport {DNS_PORT}"
    to_resolver, rules = f"beyond ip saddr {network.inside} ip daddr {RESOLVER} {queries}", []
    if allowed.goes_by_name:
        rules.append(f"{to_resolver} accept")  # To the namespace's own stack, where the agent listens.
    elif allowed.resolves_any_name:
        return [f"{to_resolver} {_OUT}", f"back ip saddr {RESOLVER} {_BACK}"]
    # The host's table lets the relay reach this one port of the node, whatever the sandbox's rule.
    return rules + [f"beyond ip daddr {each} {queries} return" for each in _resolvers() if is_own_address(each)]


def _unanswered(network: Network, allowed: Destinations) -> Iterator[str]:
    """While no agent is at a gateway, its queries go to the relay, as they always do where there is none."""
    if network.has_gateway:
        yield f"flush chain {gateway_rules.TABLE} unanswered\n"
        if allowed.resolves_any_name and not allowed.goes_by_name:
            yield f"add rule {gateway_rules.TABLE} unanswered dup to {_RELAY} device {TAP} drop\n"


def host_table(network: Network) -> str:
    """On one line, which `nft --interactive` takes as a whole. It comes before any NAT that would hide an address."""
    to_this_host = f"meta skgid {group_of(network)} fib daddr type != unicast"
    # The filter lets nothing through to loopback, so what goes there is a DNS query that the relay has redirected.
    queries = f"ip daddr {_set_of(['127.0.0.0/8', *_resolvers()])} {_TRANSPORT} th dport {DNS_PORT}"
    own = f"{queries} accept; ip protocol tcp reject with tcp reset; reject"
    return (
        f"add table ip {host_table_name(network)} {{ flags owner; chain own {{ {own}; }}; "
        f"chain leaving {{ type filter hook output priority -300; {to_this_host} jump own; }}; }}"
    )


def _resolvers() -> list[str]:
    """The one that the relay asks: the first that has an IPv4 address."""
    with suppress(OSError, ValueError):
        listed = re.findall(r"^nameserver\s+([0-9.]+)\s*$", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
        return [str(IPv4Address(address)) for address in listed[:1]]
    return []


def _set_of(networks: Iterable[str | IPv4Network]) -> str:
    return f"{{ {', '.join(map(str, collapse_addresses(map(IPv4Network, networks))))} }}"
