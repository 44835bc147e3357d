"""The share of each service's requests that fail, window by window, from access logs.

    berth stream run --local examples/error_rate.py
    berth stream run examples/error_rate.py
    berth tail error-rate --query 'select service, rate where rate > 0.1'

It makes its log up, unless the parameter `logs` is a pattern of files with lines such as
`1767225600.25 checkout GET /cart 503`.
"""

import glob
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from berth.stream import ByEventTime, Context, Malformed, Window, parameter, source

LOGS = parameter("logs", "")
WINDOW_S = parameter("window", 5.0)
LATENESS_S = parameter("lateness", 1.0)


@dataclass
class Request:
    at: float
    service: str
    status: int


@dataclass
class Tally:
    requests: int = 0
    errors: int = 0


def read(context: Context) -> Iterator[str]:
    if not LOGS:
        yield from made_up()
    for name in sorted(glob.glob(LOGS))[context.index :: context.workers]:  # noqa: PTH207 (it may be absolute)
        with Path(name).open(errors="replace") as lines:
            yield from lines


def made_up() -> Iterator[str]:
    failing = {"checkout": 0.2, "search": 0.05, "login": 0.01, "images": 0.0}
    while True:
        for service, share in failing.items():
            yield f"{time.time():.3f} {service} GET / {503 if random.random() < share else 200}"
        time.sleep(0.02)


def parse(line: str) -> Request:
    try:
        at, service, _method, _path, status = line.split()
        return Request(float(at), service, int(status))
    except ValueError:
        raise Malformed from None


def count(tally: Tally, request: Request) -> Tally:
    tally.requests += 1
    tally.errors += request.status >= 500
    return tally


def report(window: Window[str, Tally]) -> dict[str, object]:
    requests, errors = window.value.requests, window.value.errors
    rate = round(errors / requests, 4)
    return {"service": window.key, "start": window.start, "requests": requests, "errors": errors, "rate": rate}


pipeline = (
    source(read, stage="parse", workers=2)
    .map(parse)
    .key_by(lambda request: request.service, schema=Request, stage="count", workers=3)
    .window(ByEventTime(WINDOW_S, time=lambda request: request.at, lateness_s=LATENESS_S))
    .reduce(count, Tally)
    .map(report)
    .sink()
)
