"""Child processes and scratch folders that are gone afterwards, however a benchmark ends."""

import os
import select
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from benchmarks.harness.results import Failure

ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
TIMEOUT_S = 120

_POLL_PERIOD_S = 0.02
_LAST_WORDS_CHARS = 1000

Child = subprocess.Popen[bytes]
Command = Sequence[str | Path]


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C until the block has ended, so that it never cuts a clean-up short."""
    heard: list[int] = []
    handlers = {number: signal.signal(number, lambda got, _: heard.append(got)) for number in ENDING_SIGNALS}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    if heard:
        signal.raise_signal(heard[0])  # An enclosing block puts it off in its turn.


def make_folder() -> Path:
    """In /var/tmp unless TMPDIR is set: /tmp is often in memory, where a sync costs nothing."""
    return Path(tempfile.mkdtemp(prefix="berth-bench-", dir=os.environ.get("TMPDIR") or "/var/tmp")).resolve()


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = make_folder()
    try:
        yield folder
    finally:
        with uninterrupted():
            shutil.rmtree(folder)


def start(command: Command, **options: Any) -> Child:
    """In a session of its own, since the terminal's Ctrl-C is for the benchmark, which stops things in order."""
    return subprocess.Popen(command, **{"stdin": subprocess.DEVNULL, **options}, start_new_session=True)


@contextmanager
def running(command: Command, **options: Any) -> Iterator[Child]:
    """A child that is killed at the end of the block, if it still runs."""
    with start(command, **options) as child:
        try:
            yield child
        finally:
            child.kill()


def exit_code(child: Child, timeout_s: float = TIMEOUT_S) -> int:
    """Wait on a pidfd. `Popen.wait` with a timeout polls, which would add up to 50 ms to a measurement."""
    if child.returncode is None:
        pidfd = os.pidfd_open(child.pid)
        try:
            if not select.select([pidfd], [], [], timeout_s)[0]:
                child.kill()
        finally:
            os.close(pidfd)
    return child.wait()


def run(command: Command, *, timeout_s: float = TIMEOUT_S, **options: Any) -> str:
    """Run a command to its end, and give its output."""
    with (
        os.fdopen(os.memfd_create("output"), errors="replace") as output,
        running(command, stdout=output, stderr=output, **options) as child,
    ):
        code = exit_code(child, timeout_s)
        output.seek(0)
        text = output.read()
    if code != 0:
        raise Failure(f"{command[0]} exited with {code}: {text[-_LAST_WORDS_CHARS:].strip()}")
    return text


def last_words(log: Path) -> str:
    return log.read_text(errors="replace")[-_LAST_WORDS_CHARS:].strip()


def wait_until(condition: Callable[[], object], what: str) -> None:
    """For set-up alone: nothing that is timed may poll."""
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        if time.monotonic() > deadline:
            raise Failure(f"Waited {TIMEOUT_S} s in vain for {what}.")
        time.sleep(_POLL_PERIOD_S)
