"""Requests a second through the router, against an nginx proxy. Behind both is one nginx, which runs as an actor.

As in real traffic, no head comes twice: every request and every response has an id of its own.
"""

import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, document
from benchmarks.harness.counters import fetch
from benchmarks.harness.machine import program
from benchmarks.harness.processes import last_words, run, running, scratch_folder, wait_until
from benchmarks.harness.results import AtLeast, Failure, Row, say
from benchmarks.harness.timing import turns
from benchmarks.harness.usage import cpu_s
from berth.model.attempts import Address

ACTOR = "backend"
CONNECTIONS = 32
PATH = "/small.txt"
CONTENT = "0123456789abcdef" * 8
FIELDS = (
    f"Host: {ACTOR}.default",
    "Connection: keep-alive",
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: application/json, text/plain, */*",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br",
    "Cookie: session=6f1c0d5be2a94d7c8e3b5a1f09d4c7e2; theme=dark",
)

_LOOPBACK = "127.0.0.1"
_NGINX_OPTIONS = ("-p", ".", "-e", "stderr", "-c", "nginx.conf")
_TEMP_PATHS = " ".join(f"{use}_temp_path temp;" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
_NO_LIMIT = "keepalive_requests 1000000000;"
_SCRIPT = Path(__file__).with_name("router.lua")


@dataclass
class _Proxy:
    name: str
    address: Address
    pid: int
    rates: list[float] = field(default_factory=list)
    cpu_us_per_request: list[float] = field(default_factory=list)


def measure(quick: bool) -> list[Row]:
    nginx, wrk = program("nginx"), program("wrk")
    rounds, duration_s = (2, 1) if quick else (4, 3)
    with berth_up() as berth, _nginx_proxy(nginx, _start_backend(berth, nginx)) as baseline:
        router = _Proxy("Berth", berth.router, berth.pid)
        for proxy in (router, baseline):
            _load(wrk, proxy, 1, "check")  # Not timed, because reading the responses slows wrk.
        for proxy in turns([router, baseline], rounds):
            _time(wrk, proxy, duration_s)
    for proxy in (router, baseline):
        spread = f"{min(proxy.rates):,.0f} to {max(proxy.rates):,.0f} a second"
        say(f"  {proxy.name}: {spread}; {median(proxy.cpu_us_per_request):.1f} µs of its own CPU time a request")
    rates = median(router.rates), median(baseline.rates)
    return [Row("Requests through the router, each with an id", "an nginx proxy", *rates, "a second", AtLeast(0.5))]


def _configuration(http: str) -> str:
    """One process, which writes only to its working folder."""
    return f"""
        daemon off; master_process off; pid nginx.pid;
        events {{ worker_connections 1024; }}
        http {{ access_log off; {_NO_LIMIT} {_TEMP_PATHS} {http} }}
    """


def _start_backend(berth: Cluster, nginx: str) -> int:
    """Returns the port that Berth gave it."""
    server = f"""server {{
        listen {_LOOPBACK}:@PORT@; root .; open_file_cache max=8;
        add_header X-Request-Id $request_id; add_header X-Correlation-Id $http_x_request_id;
        location = /port {{ return 200 $server_port; }}
    }}"""
    task = {
        "runtime": "process",
        "command": ["sh", "-ec", 'sed "s/@PORT@/$PORT/" nginx.in >nginx.conf; exec "$@"', "sh", nginx, *_NGINX_OPTIONS],
        "files": {"nginx.in": _configuration(server), PATH.lstrip("/"): CONTENT},
        "ready": {"http": PATH},
    }
    template = document("ActorTemplate", ACTOR, {"task": task, "idle": NEVER_IDLE})
    berth.client.apply([template, document("Actor", ACTOR, {"template": ACTOR})])
    return int(fetch(berth.router, ACTOR, "/port"))


@contextmanager
def _nginx_proxy(nginx: str, backend_port: int) -> Iterator[_Proxy]:
    with socket.create_server((_LOOPBACK, 0)) as placeholder:
        address = Address(*placeholder.getsockname())
    http = f"""
        upstream backend {{ server {_LOOPBACK}:{backend_port}; keepalive {2 * CONNECTIONS}; {_NO_LIMIT} }}
        server {{
            listen {address};
            location / {{ proxy_pass http://backend; proxy_http_version 1.1; proxy_set_header Connection ""; }}
        }}
    """

    def listens() -> bool:
        if child.poll() is not None:
            raise Failure(f"nginx exited with {child.returncode}: {last_words(folder / 'log')}")
        with suppress(ConnectionError):
            return bool(fetch(address, ACTOR, PATH))
        return False

    with scratch_folder() as folder, (folder / "log").open("wb") as log:
        (folder / "nginx.conf").write_text(_configuration(http))
        with running([nginx, *_NGINX_OPTIONS], cwd=folder, stdout=log, stderr=log) as child:
            wait_until(listens, "nginx to listen")
            yield _Proxy("nginx", address, child.pid)


def _load(wrk: str, proxy: _Proxy, duration_s: int, mode: str) -> tuple[int, float]:
    """Returns how many requests were answered, and how many a second."""
    options = ("--threads", "1", "--connections", str(CONNECTIONS), "--duration", f"{duration_s}s")
    report = run([wrk, *options, "--script", str(_SCRIPT), f"http://{proxy.address}{PATH}", "--", mode, *FIELDS])
    totals = re.search(r"([1-9]\d*) requests in .*Requests/sec: +([\d.]+)", report, re.DOTALL)
    if not totals or "Socket errors" in report or "Non-2xx" in report:
        raise Failure(f"Requests through {proxy.name} failed:\n{report}")
    if fetch(proxy.address, ACTOR, PATH) != CONTENT.encode():
        raise Failure(f"{PATH} came through {proxy.name} changed.")
    return int(totals[1]), float(totals[2])


def _time(wrk: str, proxy: _Proxy, duration_s: int) -> None:
    cpu_before_s = cpu_s(proxy.pid)
    requests, rate = _load(wrk, proxy, duration_s, "send")
    proxy.cpu_us_per_request.append((cpu_s(proxy.pid) - cpu_before_s) * 1e6 / requests)
    proxy.rates.append(rate)
