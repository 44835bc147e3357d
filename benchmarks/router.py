"""Requests a second through the router, against an nginx proxy: plain, over TLS, and in HTTP/2 over TLS.

Behind both is one nginx, which runs as an actor. As in real traffic, no head comes twice: every request and every
response has an id of its own.
"""

import re
import socket
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from secrets import token_hex
from statistics import median

from benchmarks.harness.cluster import NEVER_IDLE, Cluster, berth_up, document
from benchmarks.harness.counters import fetch
from benchmarks.harness.machine import program
from benchmarks.harness.processes import last_words, run, running, scratch_folder, wait_until
from benchmarks.harness.results import AtLeast, Failure, Row, say
from benchmarks.harness.timing import turns
from benchmarks.harness.usage import cpu_s
from berth.model.attempts import Address
from berth.model.data_folder import TLS_FOLDER

ACTOR = "backend"
CONNECTIONS = 32
STREAMS = 8
"""On each connection in HTTP/2, which has that many times fewer."""
IDS = 10_000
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


@dataclass(frozen=True)
class _Proxy:
    name: str
    plain: Address
    secure: Address
    pid: int


_Load = Callable[[_Proxy, int], tuple[int, float]]
"""For so many seconds. Returns how many requests were answered, and how many a second."""


def measure(quick: bool) -> list[Row]:
    nginx, wrk, h2load = program("nginx"), program("wrk"), program("h2load")
    with berth_up() as berth, _nginx_proxy(nginx, _start_backend(berth, nginx), berth) as baseline:
        proxies = _Proxy("Berth", berth.router, berth.router, berth.pid), baseline
        for proxy, secure in product(proxies, (False, True)):
            _load(wrk, proxy, 1, secure=secure, mode="check")  # Not timed, because reading the responses slows wrk.
        targets = berth.folder / "targets"
        loads: list[tuple[str, str, _Load, AtLeast | None]] = [
            ("Requests through the router", "an nginx proxy", partial(_load, wrk, secure=False), AtLeast(0.5)),
            ("HTTPS requests", "an nginx that ends TLS", partial(_load, wrk, secure=True), AtLeast(0.4)),
            ("HTTP/2 requests over TLS", "the same nginx", partial(_load_http2, h2load, targets), None),
        ]
        return [
            Row(f"{what}, each with an id", against, *_rates(what, load, proxies, quick), "a second", target)
            for what, against, load, target in loads
        ]


def _rates(what: str, load: _Load, proxies: tuple[_Proxy, _Proxy], quick: bool) -> tuple[float, float]:
    rounds, duration_s = (2, 1) if quick else (4, 3)
    rates, cpu_us = defaultdict[_Proxy, list[float]](list), defaultdict[_Proxy, list[float]](list)
    for proxy in turns(proxies, rounds):
        cpu_before_s = cpu_s(proxy.pid)
        requests, rate = load(proxy, duration_s)
        cpu_us[proxy].append((cpu_s(proxy.pid) - cpu_before_s) * 1e6 / requests)
        rates[proxy].append(rate)
        if fetch(proxy.plain, ACTOR, PATH) != CONTENT.encode():
            raise Failure(f"{PATH} came through {proxy.name} changed.")
    for proxy in proxies:
        spread = f"{min(rates[proxy]):,.0f} to {max(rates[proxy]):,.0f} a second"
        say(f"  {what}, {proxy.name}: {spread}; {median(cpu_us[proxy]):.1f} µs of its own CPU time a request")
    return median(rates[proxies[0]]), median(rates[proxies[1]])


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
def _nginx_proxy(nginx: str, backend_port: int, berth: Cluster) -> Iterator[_Proxy]:
    """It has the router's kind of key, version of TLS and cipher."""
    with socket.create_server((_LOOPBACK, 0)) as one, socket.create_server((_LOOPBACK, 0)) as another:
        address, secure = Address(*one.getsockname()), Address(*another.getsockname())
    certificate = berth.folder / TLS_FOLDER / "server.pem"
    http = f"""
        upstream backend {{ server {_LOOPBACK}:{backend_port}; keepalive {2 * CONNECTIONS}; {_NO_LIMIT} }}
        server {{
            listen {address}; listen {secure} ssl http2;
            ssl_certificate {certificate}; ssl_certificate_key {certificate}; ssl_protocols TLSv1.3;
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
            yield _Proxy("nginx", address, secure, child.pid)


def _load(wrk: str, proxy: _Proxy, duration_s: int, *, secure: bool, mode: str = "send") -> tuple[int, float]:
    options = ("--threads", "1", "--connections", str(CONNECTIONS), "--duration", f"{duration_s}s")
    url = f"https://{proxy.secure}{PATH}" if secure else f"http://{proxy.plain}{PATH}"
    report = run([wrk, *options, "--script", str(_SCRIPT), url, "--", mode, *FIELDS])
    totals = re.search(r"([1-9]\d*) requests in .*Requests/sec: +([\d.]+)", report, re.DOTALL)
    if not totals or "Socket errors" in report or "Non-2xx" in report:
        raise Failure(f"Requests through {proxy.name} failed:\n{report}")
    return int(totals[1]), float(totals[2])


def _load_http2(h2load: str, targets: Path, proxy: _Proxy, duration_s: int) -> tuple[int, float]:
    """h2load cannot vary a field, so a request's id is in its query. It takes the ids in turn from a list."""
    targets.write_text("".join(f"https://{proxy.secure}{PATH}?id={token_hex(16)}\n" for _ in range(IDS)))
    fields = [f"--header=:authority: {ACTOR}.default", *(f"--header={line}" for line in FIELDS[2:])]
    options = (f"--clients={CONNECTIONS // STREAMS}", f"--max-concurrent-streams={STREAMS}", f"--duration={duration_s}")
    report = run([h2load, *options, *fields, f"--input-file={targets}"])
    totals = re.search(r"protocol: h2.* ([\d.]+) req/s.* ([1-9]\d*) succeeded, 0 failed, 0 errored", report, re.DOTALL)
    if not totals or " 0 3xx, 0 4xx, 0 5xx" not in report:
        raise Failure(f"Requests through {proxy.name} failed:\n{report}")
    return int(totals[2]), float(totals[1])
