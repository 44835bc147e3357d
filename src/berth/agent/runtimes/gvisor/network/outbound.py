"""The rules for a sandbox that may connect out. Its packets leave through its filter, to a relay on the host.

    host                                     │ the sandbox's namespace
    the world ══ host table ══ slirp4netns ──┼── tap ══ filter ══ downlink ── eth0

The relay makes each connection as an ordinary program would, so the host forwards nothing. The filter judges by
address. But only the host knows which addresses are its own at this instant, so those are left to a table on the
host that matches just the relay's sockets, by their group. That table belongs to a process, which `nft flush ruleset`
respects, and goes with it.
"""

import re
from collections.abc import Iterable
from contextlib import suppress
from ipaddress import IPv4Network, collapse_addresses
from pathlib import Path

from berth.agent.runtimes.gvisor.network.namespace import INSIDE, RELAY_NETWORK, RESOLVER, Network
from berth.model.destinations import NEVER, PRIVATE, Destinations
from berth.model.spec.tasks import Outbound

TOOLS = ("setpriv", "slirp4netns")
TUN = Path("/dev/net/tun")
TAP = "outlet"

ADD_TAP = f"""\
tuntap add {TAP} mode tap
link set {TAP} addrgenmode none
link set {TAP} up
"""
HOOK_TAP = f"""\
table netdev berth {{
    chain back {{
    }}
    chain relayed {{
        type filter hook ingress device {TAP} priority 0; policy drop;
        arp operation request fwd to downlink
        ip daddr {INSIDE} jump back
    }}
}}
"""

# Above the ranges that are given to accounts and to containers.
_FIRST_GROUP = 0x7BC00000


def group_of(network: Network) -> int:
    return _FIRST_GROUP + int(network.number, 16)


def host_table_name(network: Network) -> str:
    return f"berth_{network.link}"


def sandbox_rules(rule: Outbound, forbidden: Iterable[str]) -> str:
    """They replace the last in one step, and apply to open connections too."""
    allowed, blocked = Destinations(rule), _set_of([*NEVER, *forbidden])
    out, back, transport = f"fwd to {TAP}", "fwd to downlink", "ip protocol { tcp, udp }"
    rules = [
        f"beyond arp operation reply {out}",
        f"back ip saddr {RELAY_NETWORK} icmp type destination-unreachable {back}",
    ]
    matches = [_set_of(allowed.listed)] if allowed.listed else []
    matches += [f"!= {_set_of([*PRIVATE, *allowed.denied])}"] if allowed.public else []
    for match in matches:
        rules.append(f"beyond ip saddr {INSIDE} ip daddr != {blocked} ip daddr {match} {transport} {out}")
        rules.append(f"back ip saddr != {blocked} ip saddr {match} {back}")
    if allowed.resolves_any_name:
        rules.append(f"beyond ip saddr {INSIDE} ip daddr {RESOLVER} {transport} th dport 53 {out}")
        rules.append(f"back ip saddr {RESOLVER} {back}")
    flushes = [f"flush chain netdev berth {chain}\n" for chain in ("beyond", "back")]
    return "".join([*flushes, *(f"add rule netdev berth {each}\n" for each in rules)])


def host_table(network: Network, rule: Outbound) -> str:
    """On one line, which `nft --interactive` takes as a whole. It comes before any NAT that would hide an address."""
    to_this_host = f"meta skgid {group_of(network)} fib daddr type != unicast"
    # The filter lets nothing through to loopback, so what goes there is a DNS query that the relay has redirected.
    resolvers = _set_of(["127.0.0.0/8", *_resolvers()])
    own = [f"ip daddr {resolvers} ip protocol {{ tcp, udp }} th dport 53 accept"] if rule.dns else []
    own += ["ip protocol tcp reject with tcp reset", "reject"]
    return (
        f"add table ip {host_table_name(network)} {{ flags owner; chain own {{ {'; '.join(own)}; }}; "
        f"chain leaving {{ type filter hook output priority -300; {to_this_host} jump own; }}; }}"
    )


def _resolvers() -> list[str]:
    """The one that the relay asks: the first that has an IPv4 address."""
    with suppress(OSError, ValueError):
        listed = re.findall(r"^nameserver\s+([0-9.]+)\s*$", Path("/etc/resolv.conf").read_text(), re.MULTILINE)
        return [str(IPv4Network(address)) for address in listed[:1]]
    return []


def _set_of(networks: Iterable[str | IPv4Network]) -> str:
    return f"{{ {', '.join(map(str, collapse_addresses(map(IPv4Network, networks))))} }}"
