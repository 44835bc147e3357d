"""A program that makes a fixed list of system calls, and then becomes the command that its arguments name.

Its code walks a table. Each row has a call's number, five arguments, and the row to go on from if the call fails.
"""

import os
import platform
import struct
from collections.abc import Sequence
from pathlib import PurePath

from berth.agent.linux import elf

Argument = int | str | bytes | PurePath
Call = tuple[str, *tuple[Argument, ...]]

# The second and third arguments of execve are offsets from the stack pointer.
_CODE = {
    "x86_64": bytes.fromhex(
        "488d1d32000000"  # lea rbx, [table]
        "488b03 488b7b08 488b7310"  # next: mov rax, rdi, rsi from [rbx]
        "488b5318 4c8b5320 4c8b4328"  # mov rdx, r10, r8 from [rbx + 24]
        "83f83b 7506 4801e6 4801e2"  # if eax is SYS_execve: add rsi, rsp; add rdx, rsp
        "0f05 4883c338"  # syscall; add rbx, 56
        "4885c0 480f485bf8 ebce"  # if rax < 0: mov rbx, [rbx - 8]; jmp next
    ),
    "aarch64": bytes.fromhex(
        "d3010010"  # adr x19, table
        "680240a9 610a41a9"  # next: ldp x8, x0, x1, x2 from [x19]
        "631242a9 741a40f9"  # ldp x3, x4, x20 from [x19 + 32]
        "1f7503f1 61000054 e163218b e263228b"  # if x8 is SYS_execve: add x1, sp, x1; add x2, sp, x2
        "010000d4 73e20091"  # svc 0; add x19, x19, 56
        "1f0000f1 93b2939a f4ffff17"  # if x0 < 0: mov x19, x20; b next
    ),
}
_NUMBERS = {
    name: dict(zip(_CODE, numbers, strict=True))
    for name, numbers in {
        "chdir": (80, 49),
        "execve": (59, 221),
        "exit_group": (231, 94),
        "fchown": (93, 55),
        "mount": (165, 40),
        "pivot_root": (155, 41),
        "prctl": (157, 167),
        "setgid": (106, 144),
        "setgroups": (116, 159),
        "setuid": (105, 146),
        "umount2": (166, 39),
        "unlinkat": (263, 35),
        "write": (1, 64),
    }.items()
}
_ROW = struct.Struct("<7q")
_WORD_BYTES, _STDERR = 8, 2


def program(calls: Sequence[Call], command: Sequence[str], paths: Sequence[PurePath]) -> bytes:
    """`command` must be its arguments. It tries each of `paths` for that in turn, as a shell would."""
    # The stack has the count of words, this program's name, the command, a null, and then the environment.
    execs: list[Call] = [("execve", path, 2 * _WORD_BYTES, (len(command) + 3) * _WORD_BYTES) for path in paths]
    execs += _give_up(f"{command[0]}: there is no such program, or it cannot be run.\n", 127)
    failure = _give_up("The sandbox's root could not be set up.\n", 126)
    rows, machine = [*calls, *execs, *failure], platform.machine()
    table_at = elf.ENTRY + len(_CODE[machine])
    texts_at, table, texts = table_at + len(rows) * _ROW.size, bytearray(), bytearray()
    for index, (name, *arguments) in enumerate(rows):
        values = [0] * 5
        for place, argument in enumerate(arguments):
            values[place] = argument if isinstance(argument, int) else texts_at + len(texts)
            texts += b"" if isinstance(argument, int) else os.fsencode(argument) + b"\0"
        if_failed = len(rows) - len(failure) if index < len(calls) else index + 1
        table += _ROW.pack(_NUMBERS[name][machine], *values, table_at + if_failed * _ROW.size)
    return elf.executable(_CODE[machine] + table + texts)


def _give_up(words: str, exit_code: int) -> list[Call]:
    return [("write", _STDERR, words, len(os.fsencode(words))), ("exit_group", exit_code)]
