"""The routes and nftables rules that bring a task's calls and queries to its gateway, inside its network namespace.

They hold no state and outlast the agent. Without an agent a call is refused, and a query goes to the chain
`unanswered`, from which a runtime may send it to the node's own resolver.
"""

from berth.agent.names.addresses import ALL

RESOLVER = "198.19.1.3"
DNS_PORT = 53
TABLE = "ip berth_names"
# Unassigned and privileged, since a container shares its ports with its gateway, and may well want port 53.
QUERIES_PORT, CALLS_PORT = 4, 6

ROUTE = f"route add local {ALL} dev lo\n"


def table(own_address: str | None = None) -> str:
    """`own_address` is that of a gang's member, whose connections to itself are none of the gateway's business."""
    others = f"ip daddr {ALL}" + (f" ip daddr != {own_address}" if own_address else "")
    opening = "tcp flags & (syn | ack) == syn"
    return f"""\
table {TABLE} {{
    chain unanswered {{
    }}
    chain arriving {{
        type filter hook prerouting priority -10;
        ip daddr {RESOLVER} udp dport {DNS_PORT} tproxy to {RESOLVER}:{QUERIES_PORT} accept
        ip daddr {RESOLVER} udp dport {DNS_PORT} jump unanswered
        ip daddr {RESOLVER} tcp dport {DNS_PORT} {opening} tproxy to {RESOLVER}:{QUERIES_PORT} accept
        {others} {opening} tproxy to {RESOLVER}:{CALLS_PORT} accept
        {others} {opening} reject with tcp reset
        {others} ip protocol udp reject
    }}
    chain leaving {{
        type filter hook output priority 0;
        ip saddr {RESOLVER} udp sport {QUERIES_PORT} udp sport set {DNS_PORT}
    }}
}}
"""
