"""The baseline for wakes: the counter under runsc alone, with no server, agent, router, journal or checksum.

Berth's own code writes the bundle and the network's plans, so flags, program, root and network are the same on
both sides. All of that is done in `prepare`, before any clock starts, and none of Berth's code runs afterwards.
"""

import asyncio
import ctypes
import json
import os
import secrets
import subprocess
import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from benchmarks.harness.cluster import counter_task
from benchmarks.harness.counters import Tally, fetch
from benchmarks.harness.processes import (
    TIMEOUT_S,
    Child,
    exit_code,
    last_words,
    run,
    scratch_folder,
    start,
    uninterrupted,
    wait_until,
)
from benchmarks.harness.results import Failure
from berth.agent.linux.cgroups import Cgroup, own_cgroup
from berth.agent.linux.spawn import TOOL_ENVIRONMENT
from berth.agent.runtimes.gvisor.bundle.spec import ACTOR_FILE, SandboxSpec
from berth.agent.runtimes.gvisor.bundle.writer import shared_file, write_bundle
from berth.agent.runtimes.gvisor.images.host_image import host_image
from berth.agent.runtimes.gvisor.network.namespace import Network
from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from berth.client import Json
from berth.model.spec.tasks import Task

_SCRIPT = Path(__file__).with_name("bare.sh")
_UNSHARE = ("unshare", "--net", "--mount", "--propagation=slave")
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1"; shift; done; shift; exec "$@"'
_PR_SET_CHILD_SUBREAPER = 36
_GOLDEN = "golden"
_PROBE_TIMEOUT_S = 1


class Sandbox:
    """One life of one counter: prepared, launched, checkpointed and deleted."""

    def __init__(self, folder: Path, spec: SandboxSpec, network: Network, actor: str) -> None:
        self.address = network.address
        self._folder, self._spec, self._network = folder, spec, network
        self._name = network.link
        self._host_network = f"/proc/{os.getpid()}/ns/net"
        self._reapers: list[threading.Thread] = []
        self._shell: Child
        folder.mkdir()
        write_bundle(folder, spec, private=folder.parent)
        shared_file(folder, ACTOR_FILE).write_text(actor)
        network.write_scripts(folder, spec.port, spec.forwarded_ports, self._host_network)

    @property
    def snapshot(self) -> Path:
        """Where `checkpoint` writes."""
        return self._folder / "snapshot"

    def prepare(self, cgroup: Cgroup, origin: Path | None) -> None:
        """Leave a shell waiting inside the finished namespaces, so that `launch` costs one `exec` beyond runsc."""
        verb = ("restore", f"--image-path={origin}") if origin else ("run",)
        runsc = (*self._spec.runsc_command, *verb, "--detach", self._name)
        script = (*_UNSHARE, "sh", _SCRIPT, self._host_network, self._network.link, *runsc)
        self.snapshot.mkdir()
        with uninterrupted(), (self._folder / "log").open("ab") as log:
            self._shell = start(
                ("sh", "-ec", _JOIN, "join", *cgroup.join_files, "--", *script),
                cwd=self._folder,
                env=TOOL_ENVIRONMENT,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
            )
            assert self._shell.stdout
            with self._shell.stdout as said:
                if said.readline() != b"ready\n":
                    raise self._failure("be prepared")

    def launch(self) -> None:
        assert self._shell.stdin
        with self._shell.stdin as order:
            order.write(b"\n")
        if exit_code(self._shell) != 0:
            raise self._failure("start")

    def checkpoint(self) -> None:
        state = json.loads(next(self._folder.glob("state/*.state")).read_bytes())
        for pid in (state["sandbox"]["pid"], state["goferPid"]):
            self._reapers.append(threading.Thread(target=os.waitpid, args=(pid, 0), daemon=True))
            self._reapers[-1].start()
        self._runsc("checkpoint", "--compression=none", f"--image-path={self.snapshot}")

    def sync(self) -> None:
        for path in (*self.snapshot.iterdir(), self.snapshot):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.close(descriptor)

    def delete(self) -> None:
        # A checkpoint ends the sandbox. If runsc finds it not quite gone, it sleeps 100 ms before looking again.
        for reaper in self._reapers:
            reaper.join(TIMEOUT_S)
        self._runsc("delete")

    def answers(self) -> bool:
        with suppress(OSError):
            return bool(fetch(self.address, _GOLDEN, "/healthz", _PROBE_TIMEOUT_S))
        return False

    def execute(self, *command: str) -> str:
        return run((*self._spec.runsc.command, "exec", self._name, *command), cwd=self._folder, env=TOOL_ENVIRONMENT)

    def _runsc(self, *arguments: str) -> None:
        run((*self._spec.runsc.command, *arguments, self._name), cwd=self._folder, env=TOOL_ENVIRONMENT)

    def _failure(self, to: str) -> Failure:
        return Failure(f"A bare sandbox would not {to}: {last_words(self._folder / 'log')}")


class Bare:
    """Counters by name, with the `visit` and `suspend` of a `Cluster`. All grow from one golden snapshot."""

    def __init__(self, folder: Path, cgroup: Cgroup, installation: str, counter: Json, in_memory: bool) -> None:
        self._folder, self._cgroup, self._installation = folder, cgroup, installation
        task = msgspec.convert(counter, Task)
        self._spec = SandboxSpec(
            namespace="bare",
            task=task,
            image=host_image(),
            runsc=find_runsc(),
            for_actor=True,
            layer_in_memory=in_memory,
        )
        self._tally = Tally()
        self._snapshots: dict[str, Path] = {}
        """Of each counter, the snapshot that its last prepared sandbox has written or is to write."""
        self._prepared: defaultdict[str, deque[Sandbox]] = defaultdict(deque)
        self._awake: dict[str, Sandbox] = {}

    def take_golden_snapshot(self) -> None:
        self.prepare([_GOLDEN])
        wait_until(self.launch(_GOLDEN).answers, "the bare counter to listen")
        self.suspend(_GOLDEN)

    def prepare(self, actors: Iterable[str]) -> None:
        """Get ready for these wakes. A name may come more than once."""
        for actor in actors:
            network = Network.at_random(self._installation)
            sandbox = Sandbox(self._folder / network.number, self._spec, network, actor)
            sandbox.prepare(self._cgroup, self._snapshots.get(actor) or self._snapshots.get(_GOLDEN))
            self._snapshots[actor] = sandbox.snapshot
            self._prepared[actor].append(sandbox)

    def visit(self, actor: str) -> None:
        """`runsc restore`, then one request on a new connection, with its count checked."""
        self._tally.check(actor, fetch(self.launch(actor).address, actor, "/"))

    def suspend(self, actor: str) -> None:
        sandbox = self._awake.pop(actor)
        sandbox.checkpoint()
        sandbox.sync()
        sandbox.delete()

    def remove_old_snapshots(self) -> None:
        """Call it when no wake is prepared."""
        for file in self._folder.glob("*/snapshot/*"):
            if file.parent not in self._snapshots.values():
                file.unlink()

    def launch(self, actor: str) -> Sandbox:
        """`runsc restore`, and nothing else."""
        sandbox = self._awake[actor] = self._prepared[actor].popleft()
        sandbox.launch()
        return sandbox


@contextmanager
def bare_runsc(counter: Json | None = None, *, root_in_memory: bool = False) -> Iterator[Bare]:
    """`counter` is a task to run in place of the demo's, which answers as that does."""
    # Otherwise a detached sandbox is left for init to reap, and `runsc delete` waits on that.
    if ctypes.CDLL(None, use_errno=True).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")
    own, installation = own_cgroup(), secrets.token_hex(4)
    assert own, "gVisor needs cgroups"
    # It limits nothing. To empty it ends every sandbox, half restored or not, and with them their namespaces.
    cgroup = own.child(f"berth-{installation}-bare")
    with scratch_folder() as folder:
        try:
            cgroup.create()
            bare = Bare(folder, cgroup, installation, counter or counter_task(), root_in_memory)
            bare.take_golden_snapshot()
            yield bare
        finally:
            with uninterrupted():
                asyncio.run(cgroup.destroy())
