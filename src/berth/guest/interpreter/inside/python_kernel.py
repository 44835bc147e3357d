"""Starts ipykernel, with exact output, two more formats for results, and a way to reseed a copy of it.

It runs on the sandbox's Python, and imports pandas and numpy only if the user's code has.
"""

from __future__ import annotations

import codecs
import contextlib
import functools
import json
import math
import os
import random
import select
import sys
import threading
from collections.abc import Callable
from typing import Any

del sys.path[0]
# Nothing here debugs, and the kernel would spend a fifth of its start on importing it.
sys.modules["debugpy"] = None  # type: ignore[assignment]

from ipykernel.iostream import OutStream
from ipykernel.kernelapp import IPKernelApp
from IPython.core.formatters import BaseFormatter, JSONFormatter

MAX_JSON_CHARS = 4 << 20
MAX_TABLE_CELLS = 200_000
PIPE_BYTES = 1 << 20
TABLE = "application/vnd.berth.table+json"


class Stream(OutStream):
    """A flush takes in what programs and C code have written to the descriptor, so a cell has all of its output.

    ipykernel's own capture can be late for the end of a cell. It also waits for another thread at each flush, ten
    times in a cell, although there is seldom anything to send.
    """

    def __init__(self, session: Any, thread: Any, name: str, **options: Any) -> None:
        super().__init__(session, thread, name, **{**options, "watchfd": False})  # type: ignore[no-untyped-call]
        self.descriptor, self.unsent, self.owner = {"stdout": 1, "stderr": 2}[name], False, os.getpid()
        self.taking, self.decoder = threading.RLock(), codecs.getincrementaldecoder("utf-8")("replace")
        self.pipe, inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        os.dup2(inlet, self.descriptor)
        threading.Thread(target=self.watch, daemon=True).start()

    def fileno(self) -> int:
        return self.descriptor

    def write(self, text: str) -> int | None:  # type: ignore[override]
        count = super().write(text)
        self.unsent = True
        return count

    def flush(self) -> None:
        if os.getpid() == self.owner:
            self.take()
        if self.unsent:
            self.unsent = False
            super().flush()  # type: ignore[no-untyped-call]

    def take(self) -> None:
        with self.taking, contextlib.suppress(BlockingIOError):
            self.write(self.decoder.decode(os.read(self.pipe, PIPE_BYTES)))

    def watch(self) -> None:
        while select.select([self.pipe], [], []):
            self.take()


def plain(value: object) -> object:
    """What JSON has no form for: arrays, numpy's numbers, dates and missing values."""
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError


def as_json(value: object, default: Callable[[object], object] = plain) -> object:
    """None if it has no such form, or a large one."""
    try:
        text = json.dumps(value, default=default)
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads(text, parse_constant=lambda _: None) if len(text) <= MAX_JSON_CHARS else None


def cell(value: object) -> object:
    try:
        return plain(value)
    except TypeError:
        return str(value)


class Containers(JSONFormatter):
    def __call__(self, value: object) -> object:
        own = super().__call__(value)
        return as_json(value) if own is None and isinstance(value, (list, dict)) else own


class Tables(BaseFormatter):
    """A DataFrame's columns, by name."""

    format_type = TABLE

    def __call__(self, value: object) -> object:
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame) and math.prod(value.shape) <= MAX_TABLE_CELLS:
            return as_json({str(name): column.tolist() for name, column in value.items()}, cell)
        return None


class Seeds:
    """Code that has chosen a seed wants the same numbers in every copy, and keeps them."""

    def __init__(self) -> None:
        self._seed, self._chosen = random.seed, False

        @functools.wraps(self._seed)
        def seed(a: Any = None, *others: Any, **options: Any) -> None:
            self._chosen = a is not None
            self._seed(a, *others, **options)

        random.seed = seed

    def renew(self) -> None:
        if not self._chosen:
            self._seed()
        if ssl := sys.modules.get("ssl"):
            ssl.RAND_add(os.urandom(32), 32)
        # A generator that has been given a seed has no sequence.
        if (numpy := sys.modules.get("numpy.random")) and (generator := numpy.get_bit_generator()).seed_seq is not None:
            numpy.set_bit_generator(type(generator)())


def main() -> None:
    application = IPKernelApp.instance(outstream_class="berth_kernel.Stream", capture_fd_output=False)
    sys.modules["berth_kernel"] = sys.modules[__name__]  # The shell is about to take the name `__main__`.
    application.initialize([*sys.argv[1:], "--HistoryManager.enabled=False", "--log-level=CRITICAL"])
    application.kernel._execute_sleep = 0  # The guest waits for the end of the output, and not for the reply alone.
    del sys.modules["debugpy"]
    shell: Any = application.shell
    formats = shell.display_formatter
    formats.formatters["application/json"] = Containers(parent=formats)
    formats.formatters[TABLE] = Tables(parent=formats)
    shell.reseed = Seeds().renew
    application.start()


main()
