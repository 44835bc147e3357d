"""The loop of a child process that does blocking jobs for a daemon, one for each line of its input."""

import os
import sys
import threading
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from typing import NoReturn

DONE = "done"


def serve(do: Callable[[str], None], exit_codes: Mapping[type[Exception], int]) -> NoReturn:
    """Answer each job with `DONE`. At an error of `exit_codes`, say why and exit with the first code that fits.

    It exits at once when its input ends, even in a job, so it never outlives its daemon.
    """
    jobs = SimpleQueue[str]()

    def read_jobs() -> None:
        for line in sys.stdin:
            jobs.put(line.removesuffix("\n"))
        os._exit(0)

    threading.Thread(target=read_jobs, daemon=True).start()
    try:
        while True:
            do(jobs.get())
            print(DONE, flush=True)
    except tuple(exit_codes) as error:
        print(getattr(error, "strerror", None) or error, flush=True)
        os._exit(next(code for kind, code in exit_codes.items() if isinstance(error, kind)))
