"""A program that only sleeps, to hold open what a task's containers share: a sandbox, or a network.

It is written out here because no image can be counted on to have one, and a program of the host's would tie every
snapshot to the host's C library. It lives on in snapshots, so it must stay as it is.
"""

import platform
import struct
from pathlib import Path

from berth.agent.host import HostError
from berth.agent.linux import elf

_CODE = {
    # again: mov eax, SYS_pause; syscall; jmp again
    "x86_64": bytes.fromhex("b822000000 0f05 ebf7"),
    # again: mov x0 to x3, 0; mov x8, SYS_ppoll; svc 0; b again
    "aarch64": struct.pack("<7I", *range(0xD2800000, 0xD2800004), 0xD2800928, 0xD4000001, 0x17FFFFFA),
}


def write_pause_program(path: Path) -> None:
    if platform.machine() not in _CODE:
        raise HostError(f"Berth cannot run a task of several containers on {platform.machine()}.")
    path.write_bytes(elf.executable(_CODE[platform.machine()]))
    path.chmod(0o755)
