"""The demo's scenes. Every figure is measured as it is shown, and every claim is checked first."""

import json
import os
import statistics
import sys
import textwrap
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse
from pathlib import Path
from urllib.parse import urlsplit

import click

from berth.cli.demo.cluster import DemoCluster
from berth.cli.demo.manifests import POOL, TEMPLATE, TICKER, counter_documents, ticker_documents
from berth.cli.demo.memory import task_sizes
from berth.cli.render.output import Table, echo
from berth.client import Json
from berth.kinds.table_cells import size
from berth.model.data_folder import NODE_FOLDER
from berth.model.errors import BerthError
from berth.model.names import Kind
from berth.model.timeouts import stretched
from berth.snapshots.directory import SnapshotDirectory

WORKERS = 4

_TIMEOUT_S = 120
_AWAKE_REQUESTS = 50
_QUIET_WAKES = 7
_QUIET_PAUSE_S = 0.4
_PACKING_TIMEOUT_S, _POLL_S = stretched(120), 0.05
_MAX_CAUSE_CHARS = 200
_TICKS_TO_NOTICE = 50


class Tour:
    def __init__(self, cluster: DemoCluster, *, actors: int, gvisor: bool) -> None:
        self._snapshots = SnapshotDirectory(cluster.folder / NODE_FOLDER / "snapshots")
        self._cluster = cluster
        self._actors = [f"c{number}" for number in range(1, actors + 1)]
        self._gvisor = gvisor
        self._client = cluster.connect()
        self._router = urlsplit(self._client.status()["router"]).netloc
        self._counts: Counter[str] = Counter()
        self._evicting_s: list[float] = []

    def run(self) -> None:
        scenes = [self._create, self._share, self._time, self._measure_memory, self._crash]
        if self._gvisor:  # Only there does a suspend keep memory.
            scenes.append(self._interrupt)
        with self._client:
            for number, scene in enumerate([*scenes, self._clear], 1):
                click.echo(f"\n{number}. ", nl=False)
                scene()

    def _create(self) -> None:
        where = "memory" if self._gvisor else "a file"
        echo(f"Make {len(self._actors)} actors from an ordinary HTTP program that keeps a count in {where}.")
        began = time.monotonic()
        self._client.apply(counter_documents(self._actors, workers=WORKERS, gvisor=self._gvisor))
        self._client.wait(Kind.ACTOR_TEMPLATE, TEMPLATE, "settled", timeout_s=_TIMEOUT_S)
        took_s = time.monotonic() - began
        echo(f"   Ready in {took_s:.1f} s. They share {WORKERS} workers. Now: {self._states()}.")

    def _share(self) -> None:
        echo("Send each actor one, two or three requests; then go round again. A request wakes its actor.")
        rounds = [(name, 1 + index % 3) for index, name in enumerate(self._actors)]
        rounds += [(name, 1) for name in self._actors]
        for done, (name, requests) in enumerate(rounds):
            _progress(f"   {done} of {len(rounds)} wakes")
            first_s, *_ = [self._count(name) for _ in range(requests)]
            if done >= len(self._actors):
                self._evicting_s.append(first_s)
        _progress("")
        shown = ", ".join(f"{name} said {self._counts[name]}" for name in self._actors[:3])
        echo(f"   {shown}, and so on: all {len(self._actors)} kept their own count while they slept.")

    def _time(self) -> None:
        echo("Time a request through the router.")
        name, quiet_s = self._actors[-1], []
        for _ in range(_QUIET_WAKES):
            self._client.suspend(name)
            time.sleep(_QUIET_PAUSE_S)
            quiet_s.append(self._count(name))
        samples = {
            "awake": [self._count(name) for _ in range(_AWAKE_REQUESTS)],
            "asleep, and a worker is free": quiet_s,
            "asleep, and another must make room": self._evicting_s,
        }
        Table(["THE ACTOR IS", "MEDIAN", "SLOWEST", "REQUESTS"], indent="   ").print(
            [case, _milliseconds(statistics.median(times)), _milliseconds(max(times)), len(times)]
            for case, times in samples.items()
        )

    def _measure_memory(self) -> None:
        echo(f"Measure the memory (PSS). Now: {self._states()}.")
        sizes = task_sizes(self._cluster.process.pid)
        awake = len(self._busy_workers())
        if not 0 < awake <= len(sizes):
            echo("   This host does not show the tasks' memory in /proc.")
            return
        # Any beyond the largest are warm instances and spare sandboxes: they count as used, but hold no actor.
        each, used = statistics.mean(sizes[:awake]), sum(sizes)
        spares = ", with those kept ready for the next actors" if len(sizes) > awake else ""
        all_awake = each * len(self._actors)
        echo(f"   An awake actor takes {size(each)}, so all {len(self._actors)} would take about {size(all_awake)}.")
        echo(f"   In use{spares}: {size(used)}. Memory saved: about {size(all_awake - used)}.")
        snapshots = (actor["status"]["snapshot"] for actor in self._client.objects(Kind.ACTOR))
        packed = [self._packed(snapshot["id"]) for snapshot in snapshots if snapshot]
        files = (path.stat() for folder in packed for path in folder.iterdir())
        once_each = {file.st_ino: file.st_size for file in files}  # Snapshots share their packs, by hard links.
        echo(f"   Their latest snapshots take {size(sum(once_each.values()))} of disk, as chunks.")

    def _crash(self) -> None:
        victim, other = self._actors[:2]
        echo(f"Damage the snapshot of {victim}, then send it a request, so that the restore really fails.")
        self._damage(self._client.get(Kind.ACTOR, victim)["status"]["snapshot"]["id"])
        code, _, took_s = self._request(victim)
        status = self._client.wait(Kind.ACTOR, victim, "Crashed")["status"]
        echo(f"   HTTP {code} after {_milliseconds(took_s)}. {victim} is Crashed ({status['reason']}):")
        echo(f"     {textwrap.shorten(status['message'] or '', _MAX_CAUSE_CHARS, placeholder=' ...')}")
        busy = self._busy_workers()
        if victim in busy or len(busy) >= WORKERS:
            raise BerthError(f"{victim} has crashed, but the workers are still held by {', '.join(busy)}.")
        echo(f"   Its worker is free: {len(busy)} of {WORKERS} are in use, by {', '.join(busy)}.")
        self._count(other)
        echo(f"   {other} wakes on it, and counts on to {self._counts[other]}.")

    def _interrupt(self) -> None:
        echo("Suspend an asyncio server in the middle of an endless response. Open requests get 5 s to end.")
        self._client.apply(ticker_documents())
        with self._response(TICKER, "/events") as events:
            ticks = [_next_tick(events)]
            self._client.suspend(TICKER)
            with suppress(OSError, HTTPException):  # The stream is cut, as by any network.
                while tick := _next_tick(events):
                    ticks.append(tick)
        echo(f"   The client heard ticks {ticks[0]} to {ticks[-1]}, and then its connection ended. Now: Suspended.")
        with self._response(TICKER, "/events") as events:
            resumed_at = _next_tick(events)
            states = (self._request(TICKER)[1] for _ in range(_TICKS_TO_NOTICE) if _next_tick(events))
            noticed = any((state["open"], state["closed"]) == (1, 1) for state in states)
        if resumed_at <= ticks[-1] or not noticed:
            raise BerthError(f"{TICKER} should have gone on after tick {ticks[-1]}, with its new stream alone.")
        echo(f"   A new request wakes it. It has seen the old connection close, and goes on from tick {resumed_at}.")

    def _clear(self) -> None:
        echo("Delete everything, and compare the records with the host.")
        ticker = [TICKER] if self._gvisor else []
        for kind, names in (
            (Kind.ACTOR, [*self._actors, *ticker]),
            (Kind.ACTOR_TEMPLATE, [TEMPLATE, *ticker]),
            (Kind.WORKER_POOL, [POOL]),
        ):
            for name in names:
                self._client.delete(kind, name)
            for name in names:
                self._client.wait(kind, name, "deleted")
        if problems := self._client.check():
            lines = (f"{each['subject']}: {each['message']}" for each in problems)
            raise BerthError("\n".join(["`berth check` found problems:", *lines]))
        echo("   Nothing is stuck, leaked or stale.")

    def _packed(self, snapshot: str) -> Path:
        """Its folder, once the node has got round to cutting it into chunks."""
        deadline = time.monotonic() + _PACKING_TIMEOUT_S
        while not self._snapshots.is_packed(snapshot):
            if time.monotonic() > deadline:
                raise BerthError(f"Snapshot {snapshot} has not been cut into chunks. Is the disk full?")
            time.sleep(_POLL_S)
        return self._snapshots.packed.folder(snapshot)

    def _damage(self, snapshot: str) -> None:
        """In both its forms, or the node would mend one from the other."""
        for folder in (self._packed(snapshot), self._snapshots.images.folder(snapshot)):
            own = [path for path in folder.glob("*") if path.stat().st_nlink == 1 and path.suffix != ".json"]
            if largest := max(own, key=lambda path: path.stat().st_size, default=None):
                os.truncate(largest, largest.stat().st_size // 2)

    def _count(self, name: str) -> float:
        """Have an actor count one more, check its answer, and return how long that took."""
        code, reply, took_s = self._request(name)
        self._counts[name] += 1
        if reply != (expected := {"actor": name, "count": self._counts[name]}):
            raise BerthError(f"{name} should have answered {expected}, but gave HTTP {code} and {reply}.")
        return took_s

    def _request(self, name: str) -> tuple[int, Json, float]:
        began = time.perf_counter()
        with self._response(name, "/") as response:
            return response.status, json.loads(response.read()), time.perf_counter() - began

    @contextmanager
    def _response(self, name: str, path: str) -> Iterator[HTTPResponse]:
        try:
            with closing(HTTPConnection(self._router, timeout=_TIMEOUT_S)) as connection:
                connection.request("GET", path, headers={"Host": f"{name}.default.localhost"})
                with connection.getresponse() as response:
                    yield response
        except (OSError, HTTPException, ValueError) as error:
            raise BerthError(f"The router gave no proper answer for {name}: {error}.") from error

    def _busy_workers(self) -> list[str]:
        """The names of the actors that hold a worker."""
        holders = (worker["status"]["actor"] for worker in self._client.objects(Kind.WORKER))
        return sorted(holder.partition("/")[2] for holder in holders if holder)

    def _states(self) -> str:
        states = Counter(actor["status"]["state"] for actor in self._client.objects(Kind.ACTOR))
        return ", ".join(f"{count} {state}" for state, count in states.most_common())


def _next_tick(events: HTTPResponse) -> int:
    """0 at the stream's end."""
    return next((int(line.removeprefix(b"data:")) for line in events if line.strip()), 0)


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.{1 if seconds < 0.01 else 0}f} ms"


def _progress(text: str) -> None:
    if sys.stdout.isatty():
        click.echo(f"\r\x1b[K{text}", nl=False)
