"""Sockets that are not simply the agent's own: in another network namespace, or in another process."""

import ctypes
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.agent.linux.disk import names_in
from berth.agent.linux.processes import Process

_NETWORK_NAMESPACE = 0x40000000
_NO_ADDRESS = bytes(16)
"""Of the family AF_UNSPEC. Connecting to it resets a connection, whoever else has the socket open."""

_libc = ctypes.CDLL(None, use_errno=True)


@contextmanager
def in_network(namespace: int) -> Iterator[None]:
    """A socket that this thread makes meanwhile stays in that namespace. Nothing may be awaited within."""
    with Path("/proc/thread-self/ns/net").open("rb") as home:
        _enter(namespace)
        try:
            yield
        finally:
            _enter(home.fileno())


def _enter(namespace: int) -> None:
    if _libc.setns(namespace, _NETWORK_NAMESPACE):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))


def is_own_address(address: str) -> bool:
    with suppress(OSError), socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind((address, 0))
        return True
    return False


def reset_connections(process: Process, is_unwanted: Callable[[str], bool]) -> None:
    """Of a process's TCP connections over IPv4, those to these addresses. It may be frozen."""
    folder = Path(f"/proc/{process.pid}/fd")
    for name in names_in(folder):
        with suppress(OSError):  # It has closed that one, or has yet to connect it.
            if str((folder / name).readlink()).startswith("socket:"):
                _reset_if(process.duplicate(int(name)), is_unwanted)


def _reset_if(descriptor: int, is_unwanted: Callable[[str], bool]) -> None:
    try:
        its = socket.socket(fileno=descriptor)
    except OSError:
        os.close(descriptor)
        raise
    with its:
        if (its.family, its.type) == (socket.AF_INET, socket.SOCK_STREAM) and is_unwanted(its.getpeername()[0]):
            _libc.connect(descriptor, _NO_ADDRESS, len(_NO_ADDRESS))
