"""The network of one sandbox: the host can connect into its namespace, and it can reach only its port forwards.

    host                  │ the sandbox's namespace
    127.x.y.z:4 ── link ──┼── uplink ══ filter ══ downlink ── eth0, 198.19.0.2:$PORT

Nothing routes or bridges between `uplink` and `downlink`. The filter, a few nftables rules that live and die with
the namespace, carries across just the TCP connections that the host opens, and those that the sandbox opens to its
port forwards on the host's loopback. It rewrites their addresses. All else is refused, unless `outbound` allows it.

- No rule on the host confines a sandbox, and with the filter missing nothing passes at all.
- Every sandbox has the same address and routes inside, so a snapshot's sockets suit whichever one it is restored into.
  Only a gang's member has its own, which follows from its index.
- If it calls by name, those packets go up to the namespace's own stack, where its gateway is.
- Outside it has a loopback address, which no other machine can reach and no real network uses. Once the link
  has gone, a late caller is refused at once, and no packet strays out by the default route.
- The namespace has no name. When its last process dies the kernel removes all of this, in the background.
"""

import secrets
import socket
from collections.abc import Collection
from ipaddress import IPv4Network
from pathlib import Path
from typing import Self

from msgspec import Struct

from berth.agent.linux.processes import is_linux
from berth.agent.names import addresses, rules
from berth.agent.names.rules import RESOLVER
from berth.model.attempts import Address

TOOLS = ("ip", "nft", "nsenter", "unshare")
HOST_FROM_INSIDE = "198.19.0.1"
INSIDE = "198.19.0.2"
RELAY_NETWORK = "198.19.1.0/24"
"""Given this network, slirp4netns stands in for the host's resolver at `RESOLVER`, where the agent may answer too."""
GUEST_PORT = 15873
"""Where the guest listens inside: open to any user, and below the ports that gVisor hands out by itself."""

_OUTSIDE = IPv4Network("127.64.0.0/10")
_HOST = "127.0.0.1"
# Unassigned and privileged. With the task's own port, a late caller could reach a service of the host's.
_OUTSIDE_PORT = 4
_OUTSIDE_GUEST_PORT = 6
# With one hardware address at every end, nobody has to ask for another's.
_MAC = "02:62:65:72:74:68"
_REFUSALS = """\
add rule netdev berth outward ip protocol tcp reject with tcp reset
add rule netdev berth outward ip protocol udp reject with icmp type port-unreachable
"""
# Debian's kernels cannot refuse in a netdev table. There the namespace's own stack gets such packets, to refuse them.
_REFUSALS_BY_THE_STACK = f"""\
add rule netdev berth outward ip protocol {{ tcp, udp }} accept
table ip berth {{
    chain refuse {{
        type filter hook prerouting priority 0; policy drop;
        iifname != "downlink" accept
        ip daddr {RESOLVER} accept
        ip protocol tcp reject with tcp reset
        reject
    }}
}}
"""
_SPARE_CALLS = f"insert rule ip berth refuse ip daddr {addresses.ALL} accept\n"


class Network(Struct, frozen=True):
    installation: str
    number: str
    """Six hex digits. The kernel refuses a second route to an address, so two sandboxes never share one."""
    inside: str = INSIDE
    has_gateway: bool = False

    @classmethod
    def at_random(cls, installation: str) -> Self:
        return cls(installation, f"{1 + secrets.randbelow(_OUTSIDE.num_addresses - 2):06x}")

    @property
    def link(self) -> str:
        return f"b{self.installation}{self.number}"

    @property
    def address(self) -> Address:
        return Address(str(_OUTSIDE[int(self.number, 16)]), _OUTSIDE_PORT)

    @property
    def guest_address(self) -> Address:
        return Address(self.address.host, _OUTSIDE_GUEST_PORT)

    def write_scripts(self, folder: Path, port: int, forwarded_ports: Collection[int], host_namespace: str) -> None:
        """Write `inside.ip` and the filter, to be run in the new namespace, and `outside.ip` for the host."""
        (folder / "inside.ip").write_text(self._inside(host_namespace))
        gate = self._filter(port) + self._forwards(forwarded_ports) + self._gateway()
        by_the_stack = _REFUSALS_BY_THE_STACK + _SPARE_CALLS * self.has_gateway
        (folder / "gate.nft").write_text(gate + _REFUSALS)
        (folder / "fallback-gate.nft").write_text(gate + by_the_stack if is_linux(5, 11) else gate)
        (folder / "outside.ip").write_text(self._outside())

    def _inside(self, host_namespace: str) -> str:
        return f"""\
link add uplink address {_MAC} type veth peer name {self.link} address {_MAC} netns {host_namespace}
link add downlink address {_MAC} type veth peer name eth0 address {_MAC}
link set uplink addrgenmode none
link set downlink addrgenmode none
link set eth0 addrgenmode none
link set lo up
link set uplink up
link set downlink arp off up
link set eth0 up
{self._own_address()}
neighbour add {HOST_FROM_INSIDE} lladdr {_MAC} dev eth0 nud permanent
route add default via {HOST_FROM_INSIDE}
route add {self.inside}/32 dev downlink
route add local {RESOLVER} dev lo
{rules.ROUTE * self.has_gateway}"""

    def _own_address(self) -> str:
        if self.inside == INSIDE:
            return f"address add {INSIDE}/30 dev eth0"
        return f"""\
address add {self.inside}/32 dev eth0
route add {HOST_FROM_INSIDE}/32 dev eth0
route add {self.inside}/32 dev downlink table local metric 1"""

    def _gateway(self) -> str:
        if not self.has_gateway:
            return ""
        to_gateway = f"ip saddr {self.inside} ip daddr {{ {RESOLVER}, {addresses.ALL} }} ip protocol {{ tcp, udp }}"
        return f"{rules.table()}insert rule netdev berth outward {to_gateway} accept\n"

    def _outside(self) -> str:
        return f"""\
link set {self.link} addrgenmode none
link set {self.link} arp off up
route add {self.address.host}/32 dev {self.link} src {_HOST} table local
"""

    def _filter(self, port: int) -> str:
        # A SYN without an ACK is the only way to open a connection, and these let none out.
        return f"""\
table netdev berth {{
    chain beyond {{
    }}
    chain inward {{
        type filter hook ingress device uplink priority 0; policy drop;
        ip saddr {_HOST} ip daddr {self.address.host} tcp dport {_OUTSIDE_PORT} \
            ip saddr set {HOST_FROM_INSIDE} ip daddr set {self.inside} tcp dport set {port} fwd to downlink
        ip saddr {_HOST} ip daddr {self.address.host} tcp dport {_OUTSIDE_GUEST_PORT} \
            ip saddr set {HOST_FROM_INSIDE} ip daddr set {self.inside} tcp dport set {GUEST_PORT} fwd to downlink
    }}
    chain outward {{
        type filter hook ingress device downlink priority 0; policy drop;
        ip saddr {self.inside} ip daddr {HOST_FROM_INSIDE} tcp sport {port} tcp flags & (syn | ack) != syn \
            ip saddr set {self.address.host} ip daddr set {_HOST} tcp sport set {_OUTSIDE_PORT} fwd to uplink
        ip saddr {self.inside} ip daddr {HOST_FROM_INSIDE} tcp sport {GUEST_PORT} tcp flags & (syn | ack) != syn \
            ip saddr set {self.address.host} ip daddr set {_HOST} tcp sport set {_OUTSIDE_GUEST_PORT} fwd to uplink
        jump beyond
    }}
}}
"""

    def _forwards(self, forwarded_ports: Collection[int]) -> str:
        return "".join(
            f"""\
add rule netdev berth outward ip saddr {self.inside} ip daddr {HOST_FROM_INSIDE} tcp dport {port} \
    ip saddr set {self.address.host} ip daddr set {_HOST} fwd to uplink
add rule netdev berth inward ip saddr {_HOST} ip daddr {self.address.host} tcp sport {port} \
    tcp flags & (syn | ack) != syn ip saddr set {HOST_FROM_INSIDE} ip daddr set {self.inside} fwd to downlink
"""
            for port in forwarded_ports
        )


def forwarded_packets(installation: str) -> str:
    """An nftables match for what arrives from its sandboxes, other than answers to the host's own calls."""
    answers = f"{{ {_OUTSIDE_PORT}, {_OUTSIDE_GUEST_PORT} }}"
    return f'iifname "{Network(installation, "").link}*" ip daddr {_HOST} tcp sport != {answers}'


def numbers_in_use(installation: str) -> set[str]:
    """The number of each of an installation's networks that has a link on the host."""
    prefix = Network(installation, "").link
    return {name.removeprefix(prefix) for _, name in socket.if_nameindex() if name.startswith(prefix)}
