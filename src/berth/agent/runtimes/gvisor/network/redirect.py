"""Turns sandboxes' connections to port forwards into loopback traffic, so that the host's firewall lets them in.

They reach 127.0.0.1 over a sandbox's link, where ufw, firewalld and most other rule sets refuse new connections, and
no table can accept what another refuses. So a table of the agent's passes those packets on through `lo`, before any
filter sees them. The sandbox's own filter has already chosen them. Like port forwards, the table goes with the agent.
"""

import asyncio
import logging
from contextlib import suppress

from berth.agent.linux.spawn import TOOL_ENVIRONMENT, Child, run, spawn
from berth.agent.runtimes.gvisor.network.namespace import forwarded_packets
from berth.model.timeouts import stretched

_ANSWER_TIMEOUT_S = stretched(10)

logger = logging.getLogger(__name__)


class LoopbackRedirect:
    def __init__(self, installation: str) -> None:
        self._name = f"berth_{installation}_doors"
        rule = f"{forwarded_packets(installation)} dup to 127.0.0.1 device lo drop"
        chain = f"chain arriving {{ type filter hook prerouting priority -450; {rule}; }}"
        self._table = f"add table ip {self._name} {{ flags owner; {chain}; }}"
        self._owner: Child | None = None
        self._refused = False

    async def ensure(self) -> None:
        """If that fails, port forwards still work on a host whose firewall allows them."""
        if self._refused or (self._owner and self._owner.alive):
            return
        if (outcome := await run("nft", "--check", self._table)).code != 0:
            self._refused = True
            logger.warning("This host's firewall may block sandboxes' port forwards. nft says: %s", outcome.summary)
            return
        # With that home it saves no history.
        self._owner = spawn(("nft", "--interactive"), environment=TOOL_ENVIRONMENT | {"HOME": "/dev/null"})
        self._owner.release()
        self._owner.send_line(f"{self._table}\nlist table ip {self._name}")
        with suppress(TimeoutError):
            await asyncio.wait_for(self._owner.expect("}"), _ANSWER_TIMEOUT_S)

    def close(self) -> None:
        if self._owner:
            self._owner.close()
