"""Starts ipykernel, with exact output, two more formats for results, and a way to reseed a copy of it.

It runs on the sandbox's Python, and imports pandas and numpy only if the user's code has.
"""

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

del sys.path[0]
sys.modules["debugpy"] = None  # Nothing here debugs, and the kernel would spend a fifth of its start on importing it.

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

    def __init__(self, session, thread, name, **options):
        super().__init__(session, thread, name, **{**options, "watchfd": False})
        self.descriptor, self.unsent, self.owner = {"stdout": 1, "stderr": 2}[name], False, os.getpid()
        self.taking, self.decoder = threading.RLock(), codecs.getincrementaldecoder("utf-8")("replace")
        self.pipe, inlet = os.pipe()
        os.set_blocking(self.pipe, False)
        os.dup2(inlet, self.descriptor)
        threading.Thread(target=self.watch, daemon=True).start()

    def fileno(self):
        return self.descriptor

    def write(self, text):
        count = super().write(text)
        self.unsent = True
        return count

    def flush(self):
        if os.getpid() == self.owner:
            self.take()
        if self.unsent:
            self.unsent = False
            super().flush()

    def take(self):
        with self.taking, contextlib.suppress(BlockingIOError):
            self.write(self.decoder.decode(os.read(self.pipe, PIPE_BYTES)))

    def watch(self):
        while select.select([self.pipe], [], []):
            self.take()


def plain(value):
    """What JSON has no form for: arrays, numpy's numbers, dates and missing values."""
    if type(value).__name__ in ("NaTType", "NAType"):
        return None
    for method in ("isoformat", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    raise TypeError


def as_json(value, default=plain):
    """None if it has no such form, or a large one."""
    try:
        text = json.dumps(value, default=default)
    except (TypeError, ValueError, RecursionError):
        return None
    return json.loads(text, parse_constant=lambda _: None) if len(text) <= MAX_JSON_CHARS else None


def cell(value):
    try:
        return plain(value)
    except TypeError:
        return str(value)


class Containers(JSONFormatter):
    def __call__(self, value):
        own = super().__call__(value)
        return as_json(value) if own is None and isinstance(value, (list, dict)) else own


class Tables(BaseFormatter):
    """A DataFrame's columns, by name."""

    format_type = TABLE

    def __call__(self, value):
        pandas = sys.modules.get("pandas")
        if pandas and isinstance(value, pandas.DataFrame) and math.prod(value.shape) <= MAX_TABLE_CELLS:
            return as_json({str(name): column.tolist() for name, column in value.items()}, cell)
        return None


class Seeds:
    """Code that has chosen a seed wants the same numbers in every copy, and keeps them."""

    def __init__(self):
        self._seed, self._chosen = random.seed, False

        @functools.wraps(self._seed)
        def seed(a=None, *others, **options):
            self._chosen = a is not None
            self._seed(a, *others, **options)

        random.seed = seed

    def renew(self):
        if not self._chosen:
            self._seed()
        if ssl := sys.modules.get("ssl"):
            ssl.RAND_add(os.urandom(32), 32)
        # A generator that has been given a seed has no sequence.
        if (numpy := sys.modules.get("numpy.random")) and (generator := numpy.get_bit_generator()).seed_seq is not None:
            numpy.set_bit_generator(type(generator)())


def main():
    application = IPKernelApp.instance(outstream_class="berth_kernel.Stream", capture_fd_output=False)
    sys.modules["berth_kernel"] = sys.modules[__name__]  # The shell is about to take the name `__main__`.
    application.initialize([*sys.argv[1:], "--HistoryManager.enabled=False", "--log-level=CRITICAL"])
    application.kernel._execute_sleep = 0  # The guest waits for the end of the output, and not for the reply alone.
    del sys.modules["debugpy"]
    shell = application.shell
    formats = shell.display_formatter
    formats.formatters["application/json"] = Containers(parent=formats)
    formats.formatters[TABLE] = Tables(parent=formats)
    shell.reseed = Seeds().renew
    application.start()


main()
