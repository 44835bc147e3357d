"""A leader that no node and no standby can reach gives way to a server that they can.

Each server notes when a node or another server last called it, and tells the others through the database. Both sides
of a hand-over are judged by that one measure, so the lead never moves to a server that is no better, and never back
and forth. While the leader hears its nodes nobody calls for this purpose. When it does not, the standbys call every
server, and nodes that look for a leader call them all anyway.
"""

import asyncio
import ssl
from contextlib import suppress

from berth.model.errors import Unavailable
from berth.model.link.messages import PROTOCOL
from berth.net.health import LIVE_PATH
from berth.server.control.loop import ControlLoop
from berth.server.ha.election import REACHED_S, Election
from berth.server.ha.standby import answers
from berth.system.clock import uptime

QUIET_SHARE = 0.3
"""Of a node's lease: half as long again as from one heartbeat to the next."""
CALL_EVERY_S = 0.5

_MARK = "protocol="


def is_from_cluster(target: str) -> bool:
    """Nodes and servers name their protocol in a request's query. Anyone could, but only to move the lead."""
    return target.partition("?")[2].startswith(_MARK)


class Reach:
    def __init__(self, election: Election, trusted: ssl.SSLContext, node_lease_s: float) -> None:
        self._election, self._trusted, self._quiet_s = election, trusted, node_lease_s * QUIET_SHARE

    async def call_while_in_doubt(self) -> None:
        """As a standby, until cancelled."""
        while True:
            peers, leader = self._election.peers, None if self._election.term else self._election.other_leader
            calls = []
            if leader and leader.server in peers and peers[leader.server].unreached_s > self._quiet_s:
                target = f"{LIVE_PATH}?{_MARK}{PROTOCOL}"
                calls = [answers(peer.address, target, self._trusted) for peer in peers.values()]
            await asyncio.gather(asyncio.sleep(CALL_EVERY_S), *calls)

    def should_step_down(self, control: ControlLoop, led_since: float) -> bool:
        """As the leader, which must ask all the time."""
        election = self._election
        with suppress(Unavailable):
            cluster = control.cluster
            if cluster.nodes.waiting:  # For a restore to be confirmed, with no heartbeats.
                election.note_reached()
            elif linked := cluster.nodes.connections.values():
                election.note_reached(ago_s=cluster.now - max(node.record.heard_at for node in linked))
        unreached_s = uptime() - max(election.reached_at, led_since)
        return unreached_s > self._quiet_s + REACHED_S and bool(election.others_in_reach)
