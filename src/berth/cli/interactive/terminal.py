"""Joins this process's standard streams, terminal and signals to a command in an actor."""

import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from tty import setraw
from typing import TYPE_CHECKING, NoReturn

from berth.model.errors import BerthError

if TYPE_CHECKING:
    from berth import Command

DETACH_KEY = b"\x1d"
"""Ctrl-]"""

_STDIN = 0
_READ_BYTES = 256 * 1024
_USUAL_SIZE = (24, 80)


def size() -> tuple[int, int]:
    for descriptor in (1, 0, 2):
        with suppress(OSError):
            columns, rows = os.get_terminal_size(descriptor)
            if rows and columns:
                return rows, columns
    return _USUAL_SIZE


@contextmanager
def ended_by_signals() -> Iterator[None]:
    """SIGTERM and SIGHUP unwind, so that the terminal is put back and a foreground command is killed."""

    def leave(number: int) -> NoReturn:
        sys.exit(128 + number)

    with _handling(signal.SIGTERM, leave), _handling(signal.SIGHUP, leave):
        yield


def attach(command: "Command", *, stdin: bool, tty: bool, owned: bool) -> None:
    """Until it exits. Ctrl-C is passed on to one that is `owned`; from any other it only detaches."""
    with ExitStack() as restore:
        restore.enter_context(_handling(signal.SIGINT, _interrupter(command) if owned else _detach))
        if tty and (owned or stdin):
            restore.enter_context(_handling(signal.SIGWINCH, lambda _: _in_background(lambda: command.resize(*size()))))
            _in_background(lambda: command.resize(*size()))
        if stdin and tty and os.isatty(_STDIN):
            restore.enter_context(_raw())
            _in_background(lambda: _forward_keys(command, detachable=not owned))
        elif stdin:
            _in_background(lambda: command.feed(_input()) if owned else command.write(_input(), close=True))
        for piece in command:
            stream = sys.stdout if piece.stream == "stdout" else sys.stderr
            stream.buffer.write(piece.data)
            stream.buffer.flush()


def _detach(_: int) -> NoReturn:
    raise KeyboardInterrupt


def _interrupter(command: "Command") -> Callable[[int], None]:
    presses = count()

    def interrupt(_: int) -> None:
        if next(presses):
            raise KeyboardInterrupt
        _in_background(lambda: command.kill("INT"))

    return interrupt


def _forward_keys(command: "Command", *, detachable: bool) -> None:
    for keys in _input():
        typed, detached, _ = keys.partition(DETACH_KEY) if detachable else (keys, b"", b"")
        with suppress(BerthError):  # A key that a suspend has cost is no reason to end a shell.
            if typed:
                command.write(typed)
        if detached:
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
            return


def _input() -> Iterator[bytes]:
    """Not through `sys.stdin`, whose lock a thread must not hold as Python exits."""
    while select.select([_STDIN], [], [])[0] and (data := os.read(_STDIN, _READ_BYTES)):
        yield data


def _in_background(work: Callable[[], object]) -> None:
    """On a thread of its own. What keeps it from the command also ends the output, and is reported there."""

    def quietly() -> None:
        # A signal must interrupt the main thread's read, and not land here.
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGWINCH})
        with suppress(BerthError, OSError):
            work()

    threading.Thread(target=quietly, daemon=True).start()


@contextmanager
def _handling(number: signal.Signals, handle: Callable[[int], object]) -> Iterator[None]:
    # Under nohup it stays ignored. A script's `&` has SIGINT ignored too, but means nothing by it.
    if number is signal.SIGHUP and signal.getsignal(number) is signal.SIG_IGN:
        yield
        return
    before = signal.signal(number, lambda received, _: handle(received))
    try:
        yield
    finally:
        signal.signal(number, before)


@contextmanager
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
