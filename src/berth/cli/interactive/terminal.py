"""Joins this process's standard streams, terminal and signals to a command in an actor."""

import os
import select
import signal
import sys
import termios
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from itertools import count
from tty import setraw
from typing import TYPE_CHECKING, Any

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
def handling(handler: Callable[[int, Any], object], *numbers: signal.Signals) -> Iterator[None]:
    """Install a signal handler for the length of a block."""
    with ExitStack() as restore:
        for number in numbers:
            restore.callback(signal.signal, number, signal.signal(number, handler))
        yield


def ended_by_signals() -> AbstractContextManager[None]:
    """SIGTERM and SIGHUP unwind, so that the terminal is put back and a foreground command is killed."""
    # Under nohup it stays ignored. A script's `&` has SIGINT ignored too, but means nothing by it.
    hangup = () if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN else (signal.SIGHUP,)
    return handling(lambda number, _: sys.exit(128 + number), signal.SIGTERM, *hangup)


def attach(command: "Command", *, stdin: bool, tty: bool, owned: bool) -> None:
    """Until it exits. Ctrl-C is passed on to one that is `owned`; from any other it only detaches."""

    def resize(*_: object) -> None:
        _in_background(lambda: command.resize(*size()))

    with ExitStack() as restore:
        restore.enter_context(handling(_interrupter(command) if owned else signal.default_int_handler, signal.SIGINT))
        if tty and (owned or stdin):
            restore.enter_context(handling(resize, signal.SIGWINCH))
            resize()
        if stdin and tty and os.isatty(_STDIN):
            restore.enter_context(_raw())
            _in_background(lambda: _forward_keys(command, detachable=not owned))
        elif stdin:
            _in_background(lambda: command.feed(_input()) if owned else command.write(_input(), close=True))
        for piece in command:
            stream = sys.stdout if piece.stream == "stdout" else sys.stderr
            stream.buffer.write(piece.data)
            stream.buffer.flush()


def _interrupter(command: "Command") -> Callable[..., None]:
    presses = count()

    def interrupt(*_: object) -> None:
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
def _raw() -> Iterator[None]:
    before = termios.tcgetattr(_STDIN)
    setraw(_STDIN, termios.TCSADRAIN)
    try:
        yield
    finally:
        with suppress(termios.error):  # It has hung up.
            termios.tcsetattr(_STDIN, termios.TCSADRAIN, before)
