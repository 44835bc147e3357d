"""Starting programs to which the kernel seems to lack seccomp's user notifications.

gVisor's later releases drive their stub processes through those. The cgroup freezer withdraws a pending notification
but leaves it counted, so after two freezes gVisor may find none where it expects one, and kills the process. Without
them it uses a futex, as its 2024 release always does. A seccomp filter belongs to a thread and to all that it starts.
"""

import ctypes
import errno
import os
import platform
import struct
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

_SYS_SECCOMP = {"x86_64": 317, "aarch64": 277}
_PR_SET_SECCOMP, _MODE_FILTER, _FLAG_NEW_LISTENER = 22, 2, 8
_LOAD, _IF_EQUAL, _IF_SET, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _FLAGS_AT, _FAIL_WITH, _ALLOW = 0, 24, 0x0005_0000, 0x7FFF_0000


def without_notifications(start: Callable[[], T]) -> T:
    """On a new thread each time, which has the caller's namespaces and CPUs as they are now."""
    with ThreadPoolExecutor(1, "seccomp") as thread:
        thread.submit(_install_filter).result()
        return thread.submit(start).result()


def _install_filter() -> None:
    steps = [  # An operation, how many steps to skip if true and if false, and an operand.
        (_LOAD, 0, 0, _NUMBER_AT),
        (_IF_EQUAL, 0, 3, _SYS_SECCOMP[platform.machine()]),
        (_LOAD, 0, 0, _FLAGS_AT),
        (_IF_SET, 0, 1, _FLAG_NEW_LISTENER),
        (_RETURN, 0, 0, _FAIL_WITH | errno.EINVAL),
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_SECCOMP, ctypes.c_ulong(_MODE_FILTER), program):
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
