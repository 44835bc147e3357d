"""Watches which workers a stream has. While the server is unreachable, the last view holds."""

import asyncio
import random
import sys
from collections.abc import Callable
from contextlib import aclosing

import msgspec

from berth.client import connect_async
from berth.model.api.streams import Discovery
from berth.model.backoff import delays
from berth.model.errors import BerthError

_FIRST_DELAY_S, _MAX_DELAY_S = 0.05, 2.0


async def watch_workers(stream: str, namespace: str, on_change: Callable[[Discovery], None]) -> None:
    """Until it is cancelled."""
    backoff, reported = delays(_FIRST_DELAY_S, _MAX_DELAY_S), ""
    while True:
        try:
            async with connect_async() as api, aclosing(api.discover(stream, namespace=namespace, watch=True)) as views:
                async for view in views:
                    # In a callback of its own, so that a fault in it does not end the watch.
                    asyncio.get_running_loop().call_soon(on_change, msgspec.convert(view, Discovery))
                    backoff, reported = delays(_FIRST_DELAY_S, _MAX_DELAY_S), ""
        except (BerthError, msgspec.ValidationError) as error:
            if reported != str(error):
                reported = str(error)
                print(f'Waiting to hear of the workers of "{stream}": {error}', file=sys.stderr)
        await asyncio.sleep(next(backoff) * random.uniform(0.5, 1))
