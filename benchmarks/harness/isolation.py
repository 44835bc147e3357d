"""A network with nothing but loopback, for a program that must reach nothing."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness.processes import run
from benchmarks.harness.results import Failure
from berth.agent.linux.spawn import TOOL_ENVIRONMENT

_CLONE_NEWNET = 0x40000000
_LIBC = ctypes.CDLL(None, use_errno=True)


@contextmanager
def loopback_only() -> Iterator[None]:
    """Move this thread to a new network namespace. The threads and processes that it starts there stay there."""
    with Path("/proc/thread-self/ns/net").open("rb") as outside:
        if _LIBC.unshare(_CLONE_NEWNET):
            raise Failure(f"Cannot make a network namespace: {os.strerror(ctypes.get_errno())}. Run this as root.")
        try:
            run(["ip", "link", "set", "lo", "up"], env=TOOL_ENVIRONMENT)
            yield
        finally:
            if _LIBC.setns(outside.fileno(), _CLONE_NEWNET):
                raise OSError(ctypes.get_errno(), "cannot return to the first network namespace")
