"""A program that only sleeps, to hold open what a task's containers share: a sandbox, or a network.

It is written out here because no image can be counted on to have one, and a program of the host's would tie every
snapshot to the host's C library. It lives on in snapshots, so it must stay as it is.
"""

import platform
import struct
from pathlib import Path

from berth.agent.host import HostError

# By architecture: its number in ELF, and its code.
_PROGRAMS = {
    # again: mov eax, SYS_pause; syscall; jmp again
    "x86_64": (62, bytes.fromhex("b822000000 0f05 ebf7")),
    # again: mov x0 to x3, 0; mov x8, SYS_ppoll; svc 0; b again
    "aarch64": (183, struct.pack("<7I", *range(0xD2800000, 0xD2800004), 0xD2800928, 0xD4000001, 0x17FFFFFA)),
}
_HEADER, _SEGMENT = struct.Struct("<16sHHIQQQIHHHHHH"), struct.Struct("<IIQQQQQQ")
_MAGIC = b"\x7fELF\x02\x01\x01"
_EXECUTABLE, _LOAD, _READ_AND_RUN = 2, 1, 5
_ADDRESS, _ALIGNMENT = 0x400000, 0x10000


def write_pause_program(path: Path) -> None:
    if platform.machine() not in _PROGRAMS:
        raise HostError(f"Berth cannot run a task of several containers on {platform.machine()}.")
    machine, code = _PROGRAMS[platform.machine()]
    code_at = _HEADER.size + _SEGMENT.size
    entry, size = _ADDRESS + code_at, code_at + len(code)
    header = _HEADER.pack(
        _MAGIC, _EXECUTABLE, machine, 1, entry, _HEADER.size, 0, 0, _HEADER.size, _SEGMENT.size, 1, 0, 0, 0
    )
    path.write_bytes(header + _SEGMENT.pack(_LOAD, _READ_AND_RUN, 0, _ADDRESS, _ADDRESS, size, size, _ALIGNMENT) + code)
    path.chmod(0o755)
