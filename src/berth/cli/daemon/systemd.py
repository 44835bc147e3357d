"""Tells systemd that a daemon has started, and that its event loop still turns. Without systemd it does nothing."""

import asyncio
import os
import socket
from contextlib import suppress

PINGS_PER_PERIOD = 4


class SystemdNotifier:
    def __init__(self) -> None:
        # Out of the environment, or Podman and tasks would speak in this process's name.
        self._address = os.environ.pop("NOTIFY_SOCKET", "")
        watch_us = os.environ.pop("WATCHDOG_USEC", "")
        os.environ.pop("WATCHDOG_PID", None)
        self._watch_s = int(watch_us) / 1e6 if watch_us.isdecimal() else 0

    async def run(self) -> None:
        """From the end of the start, until cancelled."""
        self._notify(b"READY=1")
        while self._watch_s:
            await asyncio.sleep(self._watch_s / PINGS_PER_PERIOD)
            self._notify(b"WATCHDOG=1")

    def _notify(self, state: bytes) -> None:
        if self._address:
            address = "\0" + self._address[1:] if self._address.startswith("@") else self._address
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as notices:
                notices.sendto(state, address)
