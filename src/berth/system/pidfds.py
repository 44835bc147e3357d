"""Pidfds, also on a Python that was built without them.

Builds that are meant for any Linux, such as conda's, are compiled against the headers of an old kernel. The system
calls are there all the same, and have the same numbers on every architecture that Berth runs on.
"""

import os
import signal

P_PIDFD = 3
"""For `os.waitid`."""

_SEND_SIGNAL, _OPEN, _GET_FD = 424, 434, 438


def open_pidfd(pid: int) -> int:
    return os.pidfd_open(pid) if hasattr(os, "pidfd_open") else _call(_OPEN, pid, 0)


def send_signal(pidfd: int, number: int) -> None:
    if hasattr(signal, "pidfd_send_signal"):
        signal.pidfd_send_signal(pidfd, number)
    else:
        _call(_SEND_SIGNAL, pidfd, number, 0, 0)


def duplicate(pidfd: int, descriptor: int) -> int:
    """One of that process's descriptors, as one of this one's."""
    return _call(_GET_FD, pidfd, descriptor, 0)


def _call(*words: int) -> int:
    import ctypes  # Most commands never need it.

    result: int = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, words))
    if result < 0:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result
