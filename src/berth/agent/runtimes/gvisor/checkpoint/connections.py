"""Whether a sandbox has a TCP connection to the outside, which an older gVisor would reset in order to save it.

Each has its other end on the host: in the router, a port forward, or the sandbox's gateway or relay. Those within
the sandbox, over its loopback, come through a save unharmed.
"""

import asyncio
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path

from berth.agent.runtimes.base import WouldCutConnection
from berth.agent.runtimes.gvisor.sandbox.sandbox import Sandbox
from berth.system.cancellation import in_thread

_HANG_UP_PAUSES_S = (0.001, 0.002, 0.004, 0.008, 0.016, 0.032)
"""The router has just closed its idle connections. A program that has yet to close its side would see an error."""
_CLOSED_BY_THE_HOST = (b"04", b"05")
"""FIN_WAIT1 and FIN_WAIT2, as /proc/net/tcp has them."""
_OVER = (b"06", b"07", b"09", b"0B")
"""TIME_WAIT, CLOSE, LAST_ACK and CLOSING."""


class _Connection(Enum):
    INBOUND = "a request, a command or a WebSocket is open"
    OUTBOUND = "it has an outbound connection open"
    HUNG_UP = "its client has gone"


async def refuse_if_open(sandbox: Sandbox, *, await_hang_ups: bool) -> None:
    pauses_s = iter(_HANG_UP_PAUSES_S if await_hang_ups else ())
    while True:
        await asyncio.sleep(0)  # The loop closes a connection in its next turn.
        found = await in_thread(lambda: set(_connections(sandbox)))
        if not found or _Connection.OUTBOUND in found or (pause_s := next(pauses_s, None)) is None:
            break
        await asyncio.sleep(pause_s)
    if still_open := min((each.value for each in found - {_Connection.HUNG_UP}), default=None):
        raise WouldCutConnection(f"{still_open}, and this release of gVisor would cut it. A current one does not.")


def _connections(sandbox: Sandbox) -> Iterator[_Connection]:
    address, guest = sandbox.network.address, sandbox.network.guest_address
    if sandbox.egress.gateway and sandbox.egress.gateway.connections:
        yield _Connection.OUTBOUND
    relayed = _sockets_of(sandbox.egress.relay.pid)
    host = b"%08X" % int.from_bytes(socket.inet_aton(address.host), sys.byteorder)
    for line in Path("/proc/net/tcp").read_bytes().splitlines()[1:]:
        if not (relayed or host in line):
            continue
        _, _, remote, state, *_, inode = line.split()[:10]
        if state in _OVER:
            continue
        if inode in relayed:
            yield _Connection.OUTBOUND
        elif remote.startswith(host):
            if int(remote[len(host) + 1 :], 16) not in (address.port, guest.port):
                yield _Connection.OUTBOUND
            else:
                yield _Connection.HUNG_UP if state in _CLOSED_BY_THE_HOST else _Connection.INBOUND


def _sockets_of(pid: int | None) -> set[bytes]:
    """Their inodes."""
    inodes = set()
    with suppress(FileNotFoundError):
        for descriptor in Path(f"/proc/{pid}/fd").iterdir() if pid else ():
            with suppress(FileNotFoundError):
                if (target := os.fsencode(descriptor.readlink())).startswith(b"socket:["):
                    inodes.add(target.removeprefix(b"socket:[")[:-1])
    return inodes
