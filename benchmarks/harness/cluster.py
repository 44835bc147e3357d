"""A real `berth up` or `berth server`, on free ports and in a data folder of its own."""

import os
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from benchmarks.harness.counters import Tally, fetch
from benchmarks.harness.processes import (
    Child,
    exit_code,
    last_words,
    make_folder,
    run,
    start,
    uninterrupted,
    wait_until,
)
from benchmarks.harness.results import Failure
from berth.cli.demo.manifests import TEMPLATE, counter_documents
from berth.client import Client, Json
from berth.client.location import local_address, local_token
from berth.model.attempts import Address
from berth.model.data_folder import NODE_FOLDER
from berth.model.errors import BerthError
from berth.snapshots.directory import SnapshotDirectory

BERTH = Path(sys.executable).with_name("berth")
NEVER_IDLE = {"freezeAfter": "never", "suspendAfter": "never"}

_ELSEWHERE = ("BERTH_SERVER", "BERTH_TOKEN")


class Cluster:
    client: Client
    router: Address

    def __init__(self, folder: Path, command: Sequence[str], source: Path | None = None) -> None:
        """`source` has the package of another release, to run in place of today's."""
        self.folder, self._command = folder, command
        self._title = f"`berth {command[0]}`"
        self.environment = {name: value for name, value in os.environ.items() if name not in _ELSEWHERE}
        self.environment["BERTH_DATA_DIR"] = str(folder)
        self._program: list[str | Path] = [BERTH]
        if source:
            self._program, self.environment["PYTHONPATH"] = [sys.executable, "-P", "-m", "berth"], str(source)
        self.tally = Tally()
        self._log = folder / "up.log"
        self._process: Child | None = None

    @property
    def pid(self) -> int:
        assert self._process
        return self._process.pid

    def start(self) -> None:
        with uninterrupted(), self._log.open("ab") as log:
            self._process = start([*self._program, *self._command], env=self.environment, stdout=log, stderr=log)
        wait_until(self._connect, f"{self._title} to become ready")

    def stop(self) -> None:
        """Suspend its actors and stop its tasks. The folder stays."""
        with uninterrupted():
            if process := self._process:
                self._process = None
                process.send_signal(signal.SIGINT)
                if exit_code(process) != 0:
                    # Tasks outlive an `up` that dies, and `down` finds them.
                    run([BERTH, "down"], env=self.environment)

    def add_counters(self, actors: Iterable[str], *, workers: int, gvisor: bool = True) -> None:
        """Actors of the demo's counter. They stay awake until they are evicted or told to suspend."""
        documents = counter_documents(actors, workers=workers, gvisor=gvisor)
        template_in(documents)["spec"]["idle"] = NEVER_IDLE
        self.client.apply(documents)
        self.client.wait("template", TEMPLATE, "Ready")

    def visit(self, actor: str) -> None:
        """One request through the router, on a new connection, with its count checked."""
        self.tally.check(actor, fetch(self.router, actor, "/"))

    def suspend(self, actor: str) -> None:
        self.client.suspend(actor)

    @property
    def snapshots(self) -> SnapshotDirectory:
        return SnapshotDirectory(self.folder / NODE_FOLDER / "snapshots")

    def await_packing(self) -> None:
        """It goes on behind each snapshot, and should not be charged to the other side's turn."""
        wait_until(lambda: not self.snapshots.packed.partial_ids(), "snapshots to be packed")

    def _connect(self) -> bool:
        assert self._process
        if self._process.poll() is not None:
            raise Failure(f"{self._title} exited with {self._process.returncode}: {last_words(self._log)}")
        with suppress(BerthError), Client([local_address(self.folder)], local_token(self.folder)) as client:
            if (status := client.status())["ready"]:
                self.client = client
                if status["router"]:
                    router = urlsplit(status["router"])
                    self.router = Address(str(router.hostname), router.port or 80)
                return True
        return False


def berth_up(*options: str) -> AbstractContextManager[Cluster]:
    return _berth("up", "--port", "0", "--router-port", "0", *options)


def berth_server(*options: str, source: Path | None = None) -> AbstractContextManager[Cluster]:
    """With no node, and so no router."""
    return _berth("server", "--port", "0", *options, source=source)


@contextmanager
def _berth(*command: str, source: Path | None = None) -> Iterator[Cluster]:
    cluster = Cluster(make_folder(), command, source)
    try:
        cluster.start()
        yield cluster
    finally:
        with uninterrupted():
            try:
                cluster.stop()
            except Failure as error:
                raise Failure(f"{error} To clean up, run `BERTH_DATA_DIR={cluster.folder} berth down`.") from error
            shutil.rmtree(cluster.folder)


def document(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}


def template_in(documents: Iterable[Json]) -> Json:
    return next(each for each in documents if each["kind"] == "ActorTemplate")


def counter_task() -> Json:
    """The demo's counter, on gVisor."""
    task: Json = template_in(counter_documents([], workers=0, gvisor=True))["spec"]["task"]
    return task
