"""Watches which workers a stream has. While the server is away, the last view holds."""

import asyncio
import random
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import msgspec

from berth.client import connect
from berth.model.api.streams import Discovery
from berth.model.backoff import delays
from berth.model.errors import BerthError

_FIRST_PAUSE_S = 0.05
_LONGEST_PAUSE_S = 2.0


class Watch:
    """The client blocks, so it has a thread. At most one view waits for the event loop."""

    def __init__(self, stream: str, namespace: str, see: Callable[[Discovery], None]) -> None:
        self._stream, self._namespace, self._see = stream, namespace, see
        self._loop = asyncio.get_running_loop()
        self._turn = threading.Lock()
        threading.Thread(target=self._watch, name=f"discovery of {stream}", daemon=True).start()

    def _watch(self) -> None:
        pauses, complaint = delays(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), ""
        while not self._loop.is_closed():
            try:
                with connect() as client:
                    for view in client.discover(self._stream, namespace=self._namespace, watch=True):
                        self._post(msgspec.convert(view, Discovery))
                        pauses, complaint = delays(_FIRST_PAUSE_S, _LONGEST_PAUSE_S), ""
            except (BerthError, msgspec.ValidationError) as error:
                if complaint != str(error):
                    complaint = str(error)
                    print(f'Waiting to hear of the workers of "{self._stream}": {error}', file=sys.stderr)
            time.sleep(next(pauses) * random.uniform(0.5, 1))

    def _post(self, view: Discovery) -> None:
        self._turn.acquire()
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._deliver, view)

    def _deliver(self, view: Discovery) -> None:
        self._turn.release()
        self._see(view)
