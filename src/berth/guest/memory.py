"""Kills the command that takes a sandbox past its memory limit, before the host has to kill the whole sandbox.

gVisor's own figure includes mapped files, which the host does not count, so the guest reads the host's. It looks
as often as the fastest program could use up what is left, and the host allows a little more to cover the last interval.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress

MIN_PAUSE_S, MAX_PAUSE_S = 0.02, 1.0
MAX_BYTES_PER_S = 4 << 30
MAX_RELEASE_S = 0.5
"""What a killed command had still counts for a moment, and must not be blamed on another."""

_PAGE_BYTES = os.sysconf("SC_PAGE_SIZE")


class MemoryWatch:
    def __init__(self, usage_file: bytes) -> None:
        """`usage_file` is the `memory.stat` of the sandbox's cgroup, or empty if there is no limit."""
        self._usage_file = usage_file
        self._used_bytes = 0
        self._due_at: float | None = None
        self._releasing_until = 0.0

    def rest(self) -> None:
        """While no command runs."""
        self._due_at = None

    def note_kill(self) -> None:
        self._releasing_until = time.monotonic() + MAX_RELEASE_S

    def look(self) -> tuple[int, float | None]:
        """By how much the limit is passed and still rising, if it is time to look, and how soon to ask again."""
        now, before_bytes = time.monotonic(), self._used_bytes
        if self._due_at is not None and now < self._due_at:
            return 0, self._due_at - now
        if self._due_at is not None:  # So a short command costs no look at all.
            if (used_bytes := self._read()) is None:
                self._due_at = now + MAX_PAUSE_S
                return 0, None
            self._used_bytes = used_bytes
        room_bytes = os.sysconf("SC_PHYS_PAGES") * _PAGE_BYTES - self._used_bytes
        pause_s = min(max(room_bytes / MAX_BYTES_PER_S, MIN_PAUSE_S), MAX_PAUSE_S)
        self._due_at = now + pause_s
        if room_bytes > 0:
            self._releasing_until = 0
        is_rising = self._used_bytes > before_bytes and now > self._releasing_until
        return (max(0, -room_bytes) if is_rising else 0), pause_s

    def _read(self) -> int | None:
        with suppress(OSError), open(self._usage_file, "rb", buffering=0) as file:
            for line in file.read(1 << 16).splitlines():
                if line.startswith(b"shmem "):
                    return int(line.split()[1])
        return None
