"""Real PostgreSQL, SeaweedFS and Kubernetes programs, on loopback. `python -m tests.servers` installs them.

They come from conda-forge, since Debian's packages would start services of their own. Without micromamba, those on
PATH are used, and a test whose program is missing is skipped. PgBouncer comes with `tests.packages`.
"""

import itertools
import os
import pwd
import shutil
import signal
import socket
import subprocess
import tempfile
import time
import urllib.request
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest

from tests.e2e.harness.waiting import eventually

PACKAGES = {
    "postgres": "postgresql",
    "weed": "seaweedfs",
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server",
    "kubectl": "kubernetes-client",
}
# PostgreSQL will not run as root, so root's copy must be where another user can read it.
PREFIX = Path("/usr/local/lib" if os.geteuid() == 0 else Path.home() / ".cache") / "berth-test-servers"
START_TIMEOUT_S = 120


def install():
    if all((PREFIX / "bin" / name).exists() for name in PACKAGES):
        return
    if not shutil.which("micromamba"):
        print("There is no micromamba. Tests on PostgreSQL, SeaweedFS and Kubernetes need their programs on PATH.")
        return
    print(f"Installing {', '.join(PACKAGES.values())}.", flush=True)
    shutil.rmtree(PREFIX, ignore_errors=True)
    create = ["micromamba", "create", "--yes", "--quiet", "--prefix", PREFIX, "--channel", "conda-forge"]
    subprocess.run([*create, *PACKAGES.values()], stdin=subprocess.DEVNULL, check=False)


def program(name):
    debians = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    if path := shutil.which(name, path=os.pathsep.join([str(PREFIX / "bin"), *debians, os.environ["PATH"]])):
        return path
    if os.environ.get("CI") and shutil.which("micromamba"):
        pytest.fail(f"{name} could not be installed.", pytrace=False)
    return pytest.skip(f"{name} is not installed: run `python -m tests.servers`")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class _Server:
    """It has a folder of its own, keeps its ports while it is stopped, and dies with the process that started it."""

    stop_signal = signal.SIGKILL

    def __init__(self, stack):
        self._stack, self._process = stack, None
        self.folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="berth-server-")))
        stack.callback(self.stop)

    def _port(self):
        keeper = self._stack.enter_context(socket.socket())
        keeper.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        keeper.bind(("127.0.0.1", 0))
        return keeper.getsockname()[1]

    def _launch(self, command, is_ready, *, privileges=(), env=None):
        with (self.folder / "log").open("ab") as log:
            tied = ["setpriv", *privileges, "--pdeathsig=KILL", *map(str, command)]
            self._process = subprocess.Popen(tied, cwd=self.folder, env=env, stdout=log, stderr=log)
        deadline = time.monotonic() + START_TIMEOUT_S
        while not is_ready():
            assert self._process.poll() is None, (self.folder / "log").read_text()[-3000:]
            assert time.monotonic() < deadline, (self.folder / "log").read_text()[-3000:]
            time.sleep(0.05)

    def stop(self):
        if self._process:
            self._process.send_signal(self.stop_signal)
            self._process.wait()
            self._process = None


def _unprivileged(folder):
    """The options of `setpriv` for a program that will not run as root, and is to own this folder."""
    if os.geteuid() != 0:
        return ()
    nobody = pwd.getpwnam("nobody")
    os.chown(folder, nobody.pw_uid, nobody.pw_gid)
    return (f"--reuid={nobody.pw_uid}", f"--regid={nobody.pw_gid}", "--clear-groups")


class Postgres(_Server):
    stop_signal = signal.SIGINT

    def __init__(self, stack, host, primary=None):
        super().__init__(stack)
        self._host = host
        self.port, self._numbers, self._user = self._port(), itertools.count(), _unprivileged(self.folder)
        self.address, self._where = f"{host}:{self.port}", ["-h", host, "-p", str(self.port)]
        if primary:
            fill = [program("pg_basebackup"), *primary._where, "--checkpoint=fast", "--write-recovery-conf"]
        else:
            fill = [program("initdb"), "--auth=trust", "--encoding=UTF8"]
        fill += ["--no-sync", "--username=berth", "--pgdata=data"]
        subprocess.run(["setpriv", *self._user, *fill], cwd=self.folder, capture_output=True, check=True)
        (self.folder / "data/pg_hba.conf").write_text("host all,replication all samenet trust\n")

    def start(self):
        self._launch(
            [program("postgres"), "-D", "data", "-k", "", *self._where],
            lambda: subprocess.run([program("pg_isready"), "--quiet", "-U", "berth", *self._where]).returncode == 0,
            privileges=self._user,
        )

    def crash(self):
        """It writes and sends nothing more, as after SIGKILL, but leaves no process or shared memory behind."""
        self._process.send_signal(signal.SIGQUIT)
        self._process.wait()
        self._process = None

    def sql(self, *statements):
        psql = [program("psql"), *self._where, "-XAtq", "-v", "ON_ERROR_STOP=1", "-U", "berth", "postgres"]
        run = subprocess.run([*psql, *(f"--command={each}" for each in statements)], stdout=subprocess.PIPE, check=True)
        return run.stdout.decode().strip()

    def configure(self, name, value):
        self.sql(f"ALTER SYSTEM SET {name} = '{value}'", "SELECT pg_reload_conf()")
        eventually(lambda: self.sql(f"SHOW {name}") == value)

    def new_database(self):
        self.sql(f"CREATE DATABASE {(name := f'berth{next(self._numbers)}')}")
        return f"postgresql://berth@{self.address}/{name}"

    @contextmanager
    def standby(self):
        """One that streams from this server, asynchronously."""
        with _running(Postgres, self._host, self) as standby:
            eventually(lambda: self.sql("SELECT state FROM pg_stat_replication") == "streaming")
            yield standby

    def promote(self):
        assert self.sql("SELECT pg_promote()") == "t"


class PgBouncer(_Server):
    """In transaction mode. Each transaction gets the next of its connections, and leaves nothing set on it."""

    def __init__(self, stack, database):
        super().__init__(stack)
        port, self._user = self._port(), _unprivileged(self.folder)
        self.address, self._listening = f"127.0.0.1:{port}", ("127.0.0.1", port)
        (self.folder / "users").write_text('"berth" ""\n')
        (self.folder / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={database.port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\n"
            "auth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "server_round_robin = 1\nserver_reset_query_always = 1\n"
        )

    def start(self):
        self._launch([program("pgbouncer"), "pgbouncer.ini"], self._is_ready, privileges=self._user)

    def _is_ready(self):
        with socket.socket() as client:
            return client.connect_ex(self._listening) == 0


class Seaweed(_Server):
    def __init__(self, stack, host):
        super().__init__(stack)
        self._host = host
        parts = ("master", "volume", "filer", "s3")
        self._ports = {f"{part}.{port}": self._port() for part in parts for port in ("port", "port.grpc")}
        self._numbers = itertools.count()
        self.endpoint = f"http://{self._host}:{self._ports['s3.port']}"
        self.env = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ALLOW_HTTP": "true",
            "AWS_REGION": "us-east-1",
            "AWS_ACCESS_KEY_ID": "berth",
            "AWS_SECRET_ACCESS_KEY": "only-for-tests",
        }

    def start(self):
        options = ["-dir=.", f"-ip={self._host}", f"-ip.bind={self._host}", "-s3", "-master.telemetry=false"]
        options += ["-master.peers=none"]
        options += ["-master.volumeSizeLimitMB=64", "-volume.max=200", "-volume.minFreeSpace=0"]
        options += ["-master.electionTimeout=100ms", "-master.heartbeatInterval=50ms", "-s3.port.iceberg=0"]
        options += [f"-{name}={port}" for name, port in self._ports.items()]
        admin = {name: self.env[name] for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")}
        self._launch([program("weed"), "server", *options], self._is_ready, env={"PATH": os.defpath, **admin})

    def stop(self):
        super().stop()
        for port in self._ports.values():  # It puts a socket for each there, whatever it is told.
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()

    def _is_ready(self):
        with suppress(OSError):
            socket.create_connection((self._host, self._ports["s3.port"])).close()
            return self._to_filer("ready", b"yes")
        return False

    def _to_filer(self, path, body):
        url = f"http://{self._host}:{self._ports['filer.port']}/{path}"
        request = urllib.request.Request(url, body, method="PUT" if body else "POST")
        return urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=30).status < 300

    def new_bucket(self):
        name = f"bucket{next(self._numbers)}"
        assert self._to_filer(f"buckets/{name}/", None)
        return f"s3://{name}"


@contextmanager
def _running(sort, *arguments):
    with ExitStack() as stack:
        server = sort(stack, *arguments)
        server.start()
        yield server


def postgres(host="127.0.0.1"):
    """Any other host is an address in a network namespace of the test's own."""
    return _running(Postgres, host)


def pgbouncer(database):
    return _running(PgBouncer, database)


def seaweed(host="127.0.0.1"):
    return _running(Seaweed, host)


if __name__ == "__main__":
    install()
