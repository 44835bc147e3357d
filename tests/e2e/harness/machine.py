"""One machine: a data folder, the daemon that runs in it, and what its tasks have on the host."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from tests import hosts
from tests.e2e.harness import power
from tests.e2e.harness.waiting import PATIENCE_S, eventually

BERTH = (sys.executable, "-P", "-m", "berth")
# A daemon whose test was killed shuts down as if by Ctrl-C.
ENDS_WITH_THE_TEST = ("setpriv", "--pdeathsig=INT") if shutil.which("setpriv") else ()


def environment(**variables):
    """This process's, without anything that could lead to another Berth."""
    theirs = ("BERTH_DATA_DIR", "BERTH_SERVER", "BERTH_TOKEN", "BERTH_DEBUG", "BERTH_DATABASE", "BERTH_KEY_PASSPHRASE")
    kept = {name: value for name, value in os.environ.items() if name not in theirs}
    return kept | {name: str(value) for name, value in variables.items()}


class Machine:
    def __init__(self, folder, log, arguments, *, env=None, prefix=()):
        """`arguments` start its daemon. `prefix` goes before each of its commands, to enter a namespace, say."""
        self.folder, self.arguments, self.prefix = folder, arguments, prefix
        self.env = {"BERTH_DATA_DIR": folder, **(env or {})}
        self.process = None
        self.retired = False
        """Its node was deleted, so its daemon is not to be started again."""
        self._log, self._launched_at = log, 0

    @property
    def name(self):
        return self.folder.name

    @property
    def is_node(self):
        return self.arguments[0] != "server"

    # The daemon.

    @property
    def running(self):
        return self.process is not None and self.process.poll() is None

    @property
    def output(self):
        """All that its daemons have printed, over every start."""
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    @property
    def router_url(self):
        return re.findall(r"The router is at (\S+)\.", self.output)[-1]

    @property
    def router(self):
        return address_of(self.router_url)

    def launch(self):
        """Start the daemon, without waiting for anything."""
        assert not self.running
        self._launched_at = len(self.output)
        with self._log.open("a") as log:
            print("$ berth", *self.arguments, file=log, flush=True)
            self.process = self.spawn(*self.arguments, stdout=log, stderr=log)

    def start(self):
        """Start the daemon, and wait until it says that it is ready."""
        self.launch()
        self.wait_until_ready()

    @property
    def has_greeted(self):
        return ("is ready" if self.is_node else "The API is at") in self.output[self._launched_at :]

    def wait_until_ready(self):
        eventually(lambda: self.has_greeted or not self.running)
        assert self.running, f"berth {self.arguments[0]} ended as it started"

    def kill(self):
        self._end(signal.SIGKILL)

    def lose_power(self):
        self.kill()
        eventually(self._try_scrubbing)
        power.drop_unsynced(self.node_folder)
        hosts.unmount_all(self.installation, self.node_folder)
        eventually(lambda: not hosts.loop_devices(self.node_folder.resolve()))

    @contextmanager
    def paused(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def terminate(self):
        assert self._end(signal.SIGTERM) == 0

    def interrupt(self):
        """Ctrl-C. Returns the exit code."""
        return self._end(signal.SIGINT)

    def _end(self, number):
        assert self.running, f"berth {self.arguments[0]} has ended by itself"
        self.process.send_signal(number)
        return self.process.wait(PATIENCE_S)

    # Commands.

    def spawn(self, *arguments, env=None, **streams):
        command = [*self.prefix, *ENDS_WITH_THE_TEST, *BERTH, *map(str, arguments)]
        streams = {"stdin": subprocess.DEVNULL} | streams
        return subprocess.Popen(command, env=environment(**self.env | (env or {})), text=True, **streams)

    def run(self, *arguments, code=0, stdin="", env=None, timeout_s=2 * PATIENCE_S):
        """Run a command that must end with this exit code, and without a traceback."""
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        with self.spawn(*arguments, env=env, **pipes) as process:
            try:
                stdout, stderr = process.communicate(stdin, timeout_s)
            finally:
                _dismiss(process)
        assert process.returncode == code, f"berth {' '.join(map(str, arguments))}\n{stdout}{stderr}"
        assert not any(sign in stderr for sign in ("Traceback", "Berth has a bug")), stderr
        return subprocess.CompletedProcess(arguments, code, stdout, stderr)

    # The host.

    @property
    def node_folder(self):
        return self.folder / "node"

    @property
    def installation(self):
        with suppress(FileNotFoundError):
            return json.loads((self.node_folder / "node.json").read_bytes())["installation"]
        return None

    def snapshot(self, snapshot_id):
        return self.node_folder / "snapshots" / snapshot_id

    def forms(self, snapshot_id):
        """The folders of its image and of its packs, once it has been packed."""
        eventually(lambda: not (self.snapshot(snapshot_id) / "origin.json").exists())
        return self.snapshot(snapshot_id), self.snapshot(f".packed/{snapshot_id}")

    def damage(self, snapshot_id, fault):
        for folder in self.forms(snapshot_id):
            fault(folder)

    def snapshots(self):
        """In either form."""
        patterns = ("snapshots/[!.]*", "snapshots/.packed/[!.]*")
        return {path.name for pattern in patterns for path in self.node_folder.glob(pattern)}

    def sandboxes(self):
        """The number of each sandbox that has an attempt, by that attempt."""
        found = {}
        for sandbox in self.node_folder.glob("gvisor/sandboxes/*"):
            with suppress(FileNotFoundError):
                found[str((sandbox / "attempt").readlink())] = sandbox.name
        return found

    def processes(self, attempt=None):
        """The command lines of its tasks' processes, or of one attempt's, by pid."""
        found = hosts.processes(self.installation, self.node_folder) if self.installation else {}
        if attempt is None:
            return found
        mark = f"gvisor-{number}" if (number := self.sandboxes().get(attempt)) else attempt
        return {pid: command for pid, command in found.items() if mark in _whereabouts(pid)}

    def programs(self):
        """The pid of each process task that runs `program` or a puppet's."""
        return {
            pid for pid, command in self.processes().items() if re.match(r"\S*python\S* -S (program|puppet)", command)
        }

    def leftovers(self):
        if not self.installation:
            return []
        disks = [] if self.running else hosts.disks_in_use(self.node_folder)
        return hosts.leftovers(self.installation, self.node_folder) + disks

    def disks(self):
        return {path.name for path in self.node_folder.glob("volumes/names/*")}

    def scrub(self):
        """Remove by force whatever a failed test has left."""
        if self.running:
            self.kill()
        if self.installation:
            eventually(self._try_scrubbing)
            hosts.unmount_all(self.installation, self.node_folder)

    def _try_scrubbing(self):
        kill_each(self.processes())
        trees = (os.walk(top, topdown=False) for top in hosts.cgroups(self.installation))
        for cgroup in (Path(folder) for tree in trees for folder, _, _ in tree):
            with suppress(OSError):
                if (freezer := cgroup / "freezer.state").exists():
                    freezer.write_text("THAWED")  # Under cgroup v1 a frozen process cannot die.
                cgroup.rmdir()
        return not self.processes() and not hosts.cgroups(self.installation)


def address_of(url):
    return urlsplit(url).hostname, urlsplit(url).port


def kill_each(pids):
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)


def is_stopped(pid):
    """Frozen by cgroup v1 (D), by a signal (T), or by cgroup v2, which shows only in the cgroup."""
    state = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    events = Path(
        "/sys/fs/cgroup" + Path(f"/proc/{pid}/cgroup").read_text().rpartition("0::")[2].strip(), "cgroup.events"
    )
    return state in "DT" or (events.exists() and "frozen 1" in events.read_text())


def _dismiss(process):
    """End a command that has outstayed its time, giving it the chance to clean up."""
    process.send_signal(signal.SIGINT)
    with suppress(subprocess.TimeoutExpired):
        process.wait(PATIENCE_S)
    process.kill()


def _whereabouts(pid):
    with suppress(OSError):
        return Path(f"/proc/{pid}/cgroup").read_text() + str(Path(f"/proc/{pid}/cwd").readlink())
    return ""
