"""The port on which an agent answers health checks, if it is given one."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from aiohttp import web

from berth.agent.runner import Runner
from berth.model.errors import Unavailable
from berth.net import health
from berth.net.addresses import host_and_port
from berth.net.sockets import cause_of


@asynccontextmanager
async def answering_probes(runner: Runner, folder: Path, host: str, port: int) -> AsyncIterator[int]:
    """Yields the port."""

    async def checks() -> dict[str, bool]:
        # Services run on without a server, so a router that has once had its routes is still worth sending to.
        serving = runner.joined.is_set() and not runner.leaving
        return {"router": serving, "link": runner.linked, "disk": health.has_free_space(folder)}

    health.mount(application := web.Application(), checks)
    served = web.AppRunner(application, access_log=None, shutdown_timeout=0.1, keepalive_timeout=10)
    await served.setup()
    try:
        try:
            await web.TCPSite(served, host, port).start()
        except OSError as error:
            raise Unavailable(
                f"The agent cannot answer health checks on {host_and_port(host, port)}: {cause_of(error)}. "
                "Choose another port with --health-port."
            ) from None
        yield served.addresses[0][1]
    finally:
        await served.cleanup()
