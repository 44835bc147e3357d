"""Programs that are small enough to be written out by hand, and so need nothing of the image that they run in."""

import platform
import struct

_MACHINES = {"x86_64": 62, "aarch64": 183}
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_MAGIC = b"\x7fELF\x02\x01\x01"
_EXECUTABLE, _LOAD, _READ_AND_RUN = 2, 1, 5
_ADDRESS, _ALIGNMENT = 0x400000, 0x10000

ENTRY = _ADDRESS + _HEADER.size + _SEGMENT.size
"""The address of the code's first byte."""


def executable(code: bytes) -> bytes:
    """For this machine."""
    machine, size = _MACHINES[platform.machine()], ENTRY - _ADDRESS + len(code)
    header = _HEADER.pack(
        _MAGIC, _EXECUTABLE, machine, 1, ENTRY, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 1, 0, 0, 0
    )
    return header + _SEGMENT.pack(_LOAD, _READ_AND_RUN, 0, _ADDRESS, _ADDRESS, size, size, _ALIGNMENT) + code
