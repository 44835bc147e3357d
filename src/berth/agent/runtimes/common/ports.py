"""Free ports on the host, for the tasks that share its network."""

import asyncio
import socket

from berth.agent.host import HostError, TaskFault
from berth.agent.runtimes.common.tasks import chosen_port
from berth.model.attempts import Launch
from berth.net.addresses import LOOPBACK

_MAX_TRIES = 200
_CONNECT_TIMEOUT_S = 1


class Ports:
    """Remembers the ports given out: a task may be slow to listen, and the kernel would offer its port again."""

    def __init__(self) -> None:
        self.held: set[int] = set()

    def find_free(self) -> int:
        for _ in range(_MAX_TRIES):
            with socket.socket() as trial:
                trial.bind((LOOPBACK, 0))
                free: int = trial.getsockname()[1]
            if free not in self.held:
                return free
        raise HostError("Could not start the task: this node has no free port left.")


async def require_unused(launch: Launch, port: int) -> None:
    """Whoever already listens at a service's own port would pass its probes and take its requests."""
    if not launch.restarts_on_node or port != chosen_port(launch.task):
        return
    # A trial bind would also be refused for the closed connections of the replica before, which harm nothing.
    try:
        async with asyncio.timeout(_CONNECT_TIMEOUT_S):
            _, writer = await asyncio.open_connection(LOOPBACK, port)
    except OSError:
        return
    writer.close()
    mend = "Stop the program that listens there, or change PORT."
    raise TaskFault(f"Port {port} is already in use on this node. {mend}")
