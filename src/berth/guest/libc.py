"""The calls of the C library that the standard library has no function for. ctypes is imported at first need."""

from __future__ import annotations

import os

from .wire import RequestError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ctypes import CDLL

_NUMBERS = {
    "x86_64": {"setgroups": 116, "setresuid": 117, "setresgid": 119, "capget": 125, "capset": 126},
    "aarch64": {"setgroups": 159, "setresuid": 147, "setresgid": 149, "capget": 90, "capset": 91},
}
_MACHINE = os.uname().machine
_loaded: list[CDLL] = []


def load() -> CDLL:
    if not _loaded:
        try:
            import ctypes
        except ImportError as error:
            raise RequestError("Failed", f"This needs ctypes in the image's Python: {error}.") from None
        _loaded.append(ctypes.CDLL(None, use_errno=True))
    return _loaded[0]


def call(function: str, *arguments: object) -> int:
    result: int = getattr(load(), function)(*arguments)
    if result < 0:
        import ctypes

        raise OSError(number := ctypes.get_errno(), os.strerror(number))
    return result


def for_this_thread(name: str, *arguments: object) -> None:
    """The bare system call. The C library's function of that name would repeat it in every thread."""
    if _MACHINE not in _NUMBERS:
        raise RequestError("Failed", f"Acting as another user takes x86-64 or ARM64, and this is {_MACHINE}.")
    call("syscall", _NUMBERS[_MACHINE][name], *arguments)
