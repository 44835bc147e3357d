"""Having another process of the sandbox make system calls, after which it goes on as it was. Only on x86-64."""

import ctypes
import os
import signal
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from mmap import MAP_ANONYMOUS, MAP_PRIVATE, PAGESIZE, PROT_READ, PROT_WRITE


class Call(IntEnum):
    CLOSE = 3
    LSEEK = 8
    MMAP = 9
    MUNMAP = 11
    SOCKET = 41
    RECVMSG = 47
    BIND = 49
    CLONE = 56
    WAIT4 = 61
    FCNTL = 72
    FCHDIR = 81
    PRCTL = 157
    DUP3 = 292


_CONT, _GET_REGISTERS, _SET_REGISTERS, _ATTACH, _DETACH, _TO_NEXT_CALL, _SET_OPTIONS = 7, 12, 13, 16, 17, 24, 0x4200
_POKE, _WORD_BYTES = 5, 8
_MARK_CALLS, _AT_CALL, _ANY_CHILD = 1, signal.SIGTRAP | 0x80, 0x40000000
_RAX, _RIP, _ARGUMENTS = 10, 16, (14, 13, 12, 7, 9, 8)
_RESTART_CODES = (-512, -513, -514, -516)
_SYSCALL_INSTRUCTION = b"\x0f\x05"
_KERNEL_AT, _MAX_VDSO_BYTES = 1 << 63, 1 << 16
_TRACED_WITH_SAME_MEMORY_AND_NEW_USERS = 0x2000 | 0x100 | 0x10000000
_SET_MM, _EXE_FILE = 35, 13
_MESSAGE, _CONTROL = struct.Struct("<7Q"), struct.Struct("<Qiii4x")

_Registers = ctypes.c_int64 * 27
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = (ctypes.c_int, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)


def _ptrace(request: int, thread: int, data: object = None, address: int = 0) -> None:
    if _libc.ptrace(request, thread, address, data):
        raise OSError(number := ctypes.get_errno(), os.strerror(number), f"thread {thread}")


def _next_stop(thread: int) -> int:
    if not os.WIFSTOPPED(status := os.waitpid(thread, _ANY_CHILD)[1]):
        raise ProcessLookupError(thread)
    return os.WSTOPSIG(status)


class _Thread:
    """One that is stopped."""

    def __init__(self, number: int, instruction: int) -> None:
        self._number, self._instruction = number, instruction
        self._registers, self._held_back = _Registers(), set[int]()
        _ptrace(_SET_OPTIONS, number, _MARK_CALLS)
        _ptrace(_GET_REGISTERS, number, self._registers)

    def call(self, call: Call, *arguments: int) -> int:
        registers = _Registers(*self._registers)
        registers[_RAX], registers[_RIP] = call, self._instruction
        for place, argument in zip(_ARGUMENTS, (*arguments, *[0] * len(_ARGUMENTS)), strict=False):
            registers[place] = argument
        _ptrace(_SET_REGISTERS, self._number, registers)
        for _ in ("entry", "exit"):
            _ptrace(_TO_NEXT_CALL, self._number)
            while (stop := _next_stop(self._number)) != _AT_CALL:
                self._held_back |= {stop} - {signal.SIGSTOP}
                _ptrace(_TO_NEXT_CALL, self._number)
        _ptrace(_GET_REGISTERS, self._number, registers)
        if -PAGESIZE < (result := int(registers[_RAX])) < 0:
            raise OSError(-result, os.strerror(-result), f"{call.name.lower()} in process {self._number}")
        return result

    def put_back(self) -> None:
        if self._registers[_RAX] in _RESTART_CODES:
            with suppress(OSError):  # Only after a call that has failed does gVisor look for one to restart.
                self.call(Call.CLOSE, -1)
        _ptrace(_SET_REGISTERS, self._number, self._registers)
        for number in self._held_back:
            os.kill(self._number, number)


class Process:
    """All its threads are stopped until `stack` closes."""

    def __init__(self, pid: int, stack: ExitStack) -> None:
        self.pid = pid
        if os.uname().machine != "x86_64":
            raise OSError("that needs a current gVisor, or an x86-64 CPU")
        with open(f"/proc/{pid}/status") as status:
            if any(line.startswith("Seccomp:") and line.split()[1] != "0" for line in status):
                raise OSError(f"process {pid} has a seccomp filter")
        self._stop_threads(stack)
        stack.callback(os.close, memory := os.open(f"/proc/{pid}/mem", os.O_RDONLY))
        self.memory = memory
        self._instruction = self._find_instruction()
        thread = _Thread(pid, self._instruction)
        stack.callback(thread.put_back)
        self.call = thread.call
        self._page = self.call(Call.MMAP, 0, PAGESIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1)
        stack.callback(self.call, Call.MUNMAP, self._page, PAGESIZE)

    def _stop_threads(self, stack: ExitStack) -> None:
        seen: set[int] = set()
        while threads := {int(name) for name in os.listdir(f"/proc/{self.pid}/task")} - seen:
            seen |= threads
            for thread in threads:
                with suppress(ProcessLookupError):
                    _ptrace(_ATTACH, thread)
                    while (stop := _next_stop(thread)) != signal.SIGSTOP:
                        _ptrace(_CONT, thread, stop)
                    stack.callback(_ptrace, _DETACH, thread)

    def _find_instruction(self) -> int:
        """In code that is no file's, and so stays where it is. The vDSO has one, but not always a name."""
        with open(f"/proc/{self.pid}/maps", "rb") as maps:
            lines = [line.split() for line in maps]
        for addresses, access, _, _, inode, *_ in lines:
            start, end = (int(each, 16) for each in addresses.split(b"-"))
            if access == b"r-xp" and inode == b"0" and start < _KERNEL_AT:
                code = os.pread(self.memory, min(end - start, _MAX_VDSO_BYTES), start)
                if _SYSCALL_INSTRUCTION in code:
                    return start + code.index(_SYSCALL_INSTRUCTION)
        raise OSError(f"process {self.pid} has no vDSO")

    def _write(self, data: bytes) -> None:
        """At the start of its scratch page. gVisor lets nobody write to /proc/PID/mem."""
        for at in range(0, len(data), _WORD_BYTES):
            _ptrace(_POKE, self.pid, int.from_bytes(data[at : at + _WORD_BYTES], "little"), self._page + at)

    @contextmanager
    def lent(self, descriptor: int) -> Iterator[int]:
        """Its own number for one of this program's open files."""
        name = b"\0" + os.urandom(8).hex().encode()
        address = struct.pack("<H", socket.AF_UNIX) + name
        inbox = self.call(Call.SOCKET, socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_CLOEXEC)
        try:
            self._write(address)
            self.call(Call.BIND, inbox, self._page, len(address))
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as outbox:
                outbox.sendmsg([b"."], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack("i", descriptor))], 0, name)
            control = self._page + _MESSAGE.size
            vector = control + _CONTROL.size
            message = _MESSAGE.pack(0, 0, vector, 1, control, _CONTROL.size, 0) + _CONTROL.pack(0, 0, 0, -1)
            message += struct.pack("<2Q", self._page + PAGESIZE - 1, 1)
            self._write(message)
            self.call(Call.RECVMSG, inbox, self._page, socket.MSG_DONTWAIT)
        finally:
            self.call(Call.CLOSE, inbox)
        *_, number = _CONTROL.unpack(os.pread(self.memory, _CONTROL.size, control))
        try:
            yield number
        finally:
            self.call(Call.CLOSE, number)

    def set_executable(self, descriptor: int) -> None:
        """That takes a capability, which a child has in a user namespace of its own."""
        with self.lent(descriptor) as number:
            child = self.call(Call.CLONE, _TRACED_WITH_SAME_MEMORY_AND_NEW_USERS)
        try:
            _next_stop(child)
            _Thread(child, self._instruction).call(Call.PRCTL, _SET_MM, _EXE_FILE, number)
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, _ANY_CHILD)
            self.call(Call.WAIT4, child, 0, _ANY_CHILD)
