"""What a pipeline costs beside one written by hand, what a stalled subscriber costs, and how soon a worker is back."""

import json
import os
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from subprocess import PIPE

from benchmarks.harness.cluster import Cluster, berth_up
from benchmarks.harness.processes import TIMEOUT_S, exit_code, run, running, scratch_folder, wait_until
from benchmarks.harness.results import AtLeast, AtMost, Failure, Row, say
from benchmarks.harness.timing import milliseconds, settle, turns
from benchmarks.harness.usage import family, pss_mib
from berth.stream.deploy import manifest

NAME = "bench"
HOST = f"{NAME}.default.localhost"

# Both sides leave out their imports, and write down their CPU time and their share of the answer as they exit.
WORK = """
import atexit, json, os, time

SERVICES = [f"service-{{number}}" for number in range(100)]
totals = {{}}

def requests():
    for number in range({events}):
        yield {{"service": SERVICES[number % 100], "status": 200 if number % 10 else 304, "bytes": number % 1000}}

def account():
    began = time.process_time()
    def write():
        with open(f"{folder}/{{os.getpid()}}.json", "w") as file:
            json.dump({{"cpu_s": time.process_time() - began, "bytes": sum(totals.values())}}, file)
    atexit.register(write)
"""
WITH_BERTH = """
from berth.stream import ByClock, source

if "BERTH_STAGE" in os.environ:
    account()
pipeline = (
    source(lambda _: requests())
    .filter(lambda request: request["status"] == 200)
    .key_by(lambda request: request["service"], workers=2)
    .window(ByClock(1e9))
    .reduce(lambda total, request: total + request["bytes"], int)
    .sink(lambda window: totals.update({window.key: window.value}))
)
"""
BY_HAND = """
import sys, zlib
import msgspec, zmq

account()
context = zmq.Context()
if sys.argv[1] == "sum":
    inbox = context.socket(zmq.PULL)
    print(inbox.bind_to_random_port("tcp://127.0.0.1"), flush=True)
    while batch := msgspec.msgpack.decode(inbox.recv()):
        for request in batch:
            totals[request["service"]] = totals.get(request["service"], 0) + request["bytes"]
else:
    outboxes = [context.socket(zmq.PUSH) for _ in sys.argv[2:]]
    for outbox, port in zip(outboxes, sys.argv[2:]):
        outbox.connect(f"tcp://127.0.0.1:{port}")
    batches = [[] for _ in outboxes]
    for request in requests():
        if request["status"] == 200:
            index = zlib.crc32(request["service"].encode()) % 2
            batch = batches[index]
            batch.append(request)
            if len(batch) == 1000:
                outboxes[index].send(msgspec.msgpack.encode(batch))
                batch.clear()
    for outbox, batch in zip(outboxes, batches):
        if batch:
            outbox.send(msgspec.msgpack.encode(batch))
        outbox.send(msgspec.msgpack.encode([]))
context.destroy()
"""
ON_DEMAND = """
from berth.stream import pushed

pipeline = pushed().flat_map(range).map(lambda number: {"number": number, "text": "x" * 200}).sink()
"""
BARE_START = "import os, sys, berth.stream.worker.process; berth.stream.load(sys.argv[1]); os._exit(0)"


def measure(quick: bool) -> list[Row]:
    events, rounds, kills = (1_000_000, 1, 2) if quick else (5_000_000, 5, 15)
    with berth_up() as berth:
        return [_throughput(berth, events, rounds), _memory(berth, events // 5), _return(berth, kills)]


def _throughput(berth: Cluster, events: int, rounds: int) -> Row:
    expected = sum(number % 1000 for number in range(events) if number % 10)
    rates: dict[str, list[float]] = {"Berth": [], "By hand": []}
    for side in turns(list(rates), rounds):
        with scratch_folder() as folder:
            work = WORK.format(events=events, folder=folder)
            if side == "Berth":
                with _stream(berth, work + WITH_BERTH):
                    berth.client.wait("stream", NAME, "Succeeded", timeout_s=TIMEOUT_S)
            else:
                _by_hand(work + BY_HAND)
            accounts = [json.loads(file.read_text()) for file in folder.glob("*.json")]
        if len(accounts) != 3 or sum(account["bytes"] for account in accounts) != expected:
            raise Failure(f"{side}: the totals are wrong: {accounts}")
        rates[side].append(events / sum(account["cpu_s"] for account in accounts))
    for side, samples in rates.items():
        say(f"  {side}: {min(samples):,.0f} to {max(samples):,.0f} events per CPU-second")
    ours, theirs = map(median, rates.values())
    what = "Events per CPU-second through two keyed stages"
    return Row(what, "batched pyzmq by hand, unencrypted", ours, theirs, "/s", AtLeast(0.5))


def _by_hand(program: str) -> None:
    command = (sys.executable, "-c", program)
    with running([*command, "sum"], stdout=PIPE) as first, running([*command, "sum"], stdout=PIPE) as second:
        run(
            [*command, "read", *(child.stdout.readline().decode().strip() for child in (first, second) if child.stdout)]
        )
        if exit_code(first) or exit_code(second):
            raise Failure("The pipeline by hand failed.")


def _memory(berth: Cluster, events: int) -> Row:
    """The first reading must come after the buffers have turned over, and the allocator has settled."""

    router = (berth.router.host, berth.router.port)

    def counters() -> dict[str, int]:
        return dict(berth.client.get("stream", NAME)["status"]["stages"][0]["counters"])

    def after(total: int) -> float:
        with closing(HTTPConnection(*router, timeout=TIMEOUT_S)) as connection:
            connection.request("POST", "/events", str(total - counters().get("emitted", 0)), {"Host": HOST})
            connection.getresponse().read()
        wait_until(lambda: counters().get("emitted") == total, f"{total} events")
        return pss_mib(_worker(berth))

    with _stream(berth, ON_DEMAND), socket.create_connection(router, TIMEOUT_S) as stalled:
        stalled.sendall(f"GET / HTTP/1.1\r\nHost: {HOST}\r\n\r\n".encode())
        if not stalled.recv(12).endswith(b"200"):
            raise Failure("The subscriber was refused.")
        once_mib, tenfold_mib = after(events), after(10 * events)
        if (unsent := counters().get("unsent", 0)) < 8 * events:
            raise Failure(f"The subscriber lost only {unsent} events, so it was not stalled throughout.")
    what = f"Memory of a worker with a stalled subscriber, after {10 * events:,} events"
    return Row(what, f"after {events:,}", tenfold_mib, once_mib, "MiB", AtMost(1.1))


def _return(berth: Cluster, kills: int) -> Row:
    back_ms, bare_ms = [], []
    for _ in range(kills):
        # A new stream each time, since a worker that keeps dying is made to wait.
        with _stream(berth, ON_DEMAND) as file:
            settle()
            bare_ms.append(milliseconds(run, [sys.executable, "-c", BARE_START, file]))
            back_ms.append(_kill_and_await(berth))
    say(f"  Back in {min(back_ms):.0f} to {max(back_ms):.0f} ms; bare {min(bare_ms):.0f} to {max(bare_ms):.0f} ms")
    what = "From a worker's kill until discovery lists its successor, p50"
    return Row(what, "a bare start of its program", median(back_ms), median(bare_ms), "ms", AtMost(10))


def _kill_and_await(berth: Cluster) -> float:
    reachable = (
        {worker["attempt"] for worker in view["versions"][0]["stages"][0]["workers"] if worker["dataPort"]}
        for view in berth.client.discover(NAME, watch=True)
    )
    before, pid = next(filter(None, reachable)), _worker(berth)
    began = time.perf_counter()
    os.kill(pid, signal.SIGKILL)
    next(attempts for attempts in reachable if attempts - before)
    return (time.perf_counter() - began) * 1000


def _worker(berth: Cluster) -> int:
    pythons = (pid for pid, name in family(berth.pid).items() if name.startswith("python"))
    (pid,) = (pid for pid in pythons if b"berth.stream" in Path(f"/proc/{pid}/cmdline").read_bytes())
    return pid


@contextmanager
def _stream(berth: Cluster, text: str) -> Iterator[Path]:
    with scratch_folder() as folder:
        (file := folder / "pipeline.py").write_text(text)
        berth.client.apply([manifest(file, name=NAME, namespace="default", parameters={}, workers={})])
        berth.client.wait("stream", NAME, "Running", timeout_s=TIMEOUT_S)
        yield file
        berth.client.delete("stream", NAME)
        berth.client.wait("stream", NAME, "deleted", timeout_s=TIMEOUT_S)
