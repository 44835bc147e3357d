"""The port on which an agent answers health checks, if it is given one."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from berth.model.errors import Unavailable
from berth.net import health
from berth.net.addresses import host_and_port
from berth.net.sockets import cause_of


@asynccontextmanager
async def serving_health(checks: Callable[[], Awaitable[dict[str, bool]]], host: str, port: int) -> AsyncIterator[int]:
    """Yields the port."""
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
