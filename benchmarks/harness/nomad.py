"""A real Nomad: one durable server and client with `raw_exec`, shut in so that it reaches nothing and leaves nothing.

It has a network with loopback alone, since by default it looks for cloud metadata and updates. Its mounts and
processes are in namespaces of their own, and end with it.
"""

import asyncio
import json
import os
import secrets
import shutil
import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from typing import Any

from benchmarks.harness.isolation import loopback_only
from benchmarks.harness.processes import (
    TIMEOUT_S,
    Child,
    exit_code,
    last_words,
    run,
    running,
    scratch_folder,
    uninterrupted,
    wait_until,
)
from benchmarks.harness.results import Failure, Skipped, say
from benchmarks.harness.usage import family
from berth.agent.linux.cgroups import Cgroup, CgroupV1, CgroupV2, in_every_hierarchy, own_cgroup
from berth.agent.linux.spawn import TOOL_ENVIRONMENT
from berth.client import Json

VERSION = "1.11.3"

_HOST, _PORT = "127.0.0.1", 4646
_CGROUPS = Path("/sys/fs/cgroup")
_V1_CONTROLLERS = ("cpu", "cpuset", "freezer", "memory")
_UNSHARE = ("unshare", "--mount", "--propagation=private", "--pid", "--fork", "--kill-child", "--mount-proc")
_BIND = 'while [ "$1" != -- ]; do mount --bind "$1" "$2"; shift 2; done; shift; exec "$@"'
_INSTALL_TIMEOUT_S = 600
_DENIED_FINGERPRINTS = ("env_aws", "env_azure", "env_digitalocean", "env_gce", "consul", "vault")
_CONFIGURATION = f"""
bind_addr = "{_HOST}"
disable_update_check = true
log_level = "warn"
ports {{ http = {_PORT} }}
advertise {{
  http = "{_HOST}"
  rpc = "{_HOST}"
  serf = "{_HOST}"
}}
consul {{
  auto_advertise = false
  server_auto_join = false
  client_auto_join = false
}}
server {{
  enabled = true
  bootstrap_expect = 1
}}
client {{
  enabled = true
  servers = ["{_HOST}"]
  network_interface = "lo"
  # Some virtual machines do not tell their clock rate.
  cpu_total_compute = 10000
  # Or it would spend timed seconds on removing the folders of finished jobs.
  gc_max_allocs = 10000
  gc_disk_usage_threshold = 99
  options = {{ "fingerprint.denylist" = "{",".join(_DENIED_FINGERPRINTS)}" }}
}}
plugin "raw_exec" {{
  config {{ enabled = true }}
}}
"""


class Nomad:
    """Its HTTP API, on kept-alive connections. Like Berth's client, it is safe to share between threads."""

    def __init__(self, process: Child, log: Path) -> None:
        self.pid = process.pid
        self._process, self._log = process, log
        self._idle: list[HTTPConnection] = []

    def call(self, method: str, path: str, body: Json | None = None) -> tuple[Any, int]:
        """The reply, and the index after which a blocking query waits for the next change."""
        try:
            connection = self._idle.pop()
        except IndexError:
            connection = HTTPConnection(_HOST, _PORT, timeout=TIMEOUT_S)
        connection.request(method, path, json.dumps(body).encode() if body else None)
        response = connection.getresponse()
        reply = response.read()
        self._idle.append(connection)
        if response.status != 200:
            raise Failure(f"Nomad answered {method} {path} with {response.status}: {reply.decode(errors='replace')}")
        return json.loads(reply), int(response.getheader("X-Nomad-Index", 0))

    def is_ready(self) -> bool:
        if self._process.poll() is not None:
            raise Failure(f"Nomad exited with {self._process.returncode}: {last_words(self._log)}")
        with suppress(ConnectionError, Failure):
            nodes, _ = self.call("GET", "/v1/nodes")
            return any(node["Status"] == "ready" and "raw_exec" in node["Drivers"] for node in nodes)
        return False

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()
        with uninterrupted():
            # With the agent dead, `unshare` exits only when the namespace is empty, and its folder can then go.
            for agent in list(family(self.pid))[1:2]:
                os.kill(agent, signal.SIGKILL)
                exit_code(self._process)


@contextmanager
def nomad_agent() -> Iterator[Nomad]:
    """The whole block runs in Nomad's network namespace, and so does whatever it starts."""
    if os.geteuid() != 0:
        raise Failure("To keep Nomad off the network takes root. Run this as root.")
    program = _program()
    with loopback_only(), scratch_folder() as folder, _cgroups() as binds, (folder / "log").open("wb") as log:
        (folder / "agent.hcl").write_text(_CONFIGURATION)
        agent = (program, "agent", "-config=agent.hcl", f"-data-dir={folder / 'data'}")
        command = (*_UNSHARE, "sh", "-ec", _BIND, "bind", *binds, "--", *agent)
        with (
            running(command, cwd=folder, env=TOOL_ENVIRONMENT, stdout=log, stderr=log) as process,
            closing(Nomad(process, folder / "log")) as nomad,
        ):
            wait_until(nomad.is_ready, "Nomad's node to become ready")
            yield nomad


def _program() -> Path:
    if chosen := os.environ.get("NOMAD"):
        if not (found := shutil.which(chosen)):
            raise Failure(f'NOMAD is "{chosen}", which is not a program. Give the path of a nomad binary.')
        return Path(found).absolute()
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute() / f"berth/nomad-{VERSION}"
    if found := shutil.which("nomad") or shutil.which(prefix / "bin/nomad"):
        return Path(found).absolute()
    install = ("micromamba", "create", "-y", "-p", str(prefix), "-c", "conda-forge", f"nomad={VERSION}")
    if not shutil.which("micromamba"):
        raise Skipped(f"Nomad is not installed. Put it on PATH, name it in NOMAD, or run `{' '.join(install)}`.")
    say(f"  Installing Nomad {VERSION} in {prefix}.")
    run(install, timeout_s=_INSTALL_TIMEOUT_S)
    return prefix / "bin/nomad"


@contextmanager
def _cgroups() -> Iterator[Sequence[str | Path]]:
    """Nomad makes its cgroups at the top of the tree. Yields what to mount where, to give it another top under v1."""
    own = own_cgroup()
    with ExitStack() as stack:
        if not isinstance(own, CgroupV1):
            # Here only the real top is sure to have controllers to give.
            if (top := CgroupV2({"freezer": str(_CGROUPS / "nomad.slice")})).exists():
                raise Failure(f"{top.folders[0]} exists, so this machine runs another Nomad. Use one that does not.")
            stack.callback(_destroy, top)
            yield []
            return
        cgroup = in_every_hierarchy(own).only(_V1_CONTROLLERS).child(f"berth-{secrets.token_hex(4)}-nomad")
        stack.callback(_destroy, cgroup)
        cgroup.create()
        cpuset = Path(cgroup.paths["cpuset"])
        for name in ("cpuset.cpus", "cpuset.mems"):
            (cpuset / name).write_text((cpuset.parent / name).read_text())
        yield [path for controller, folder in cgroup.paths.items() for path in (folder, _CGROUPS / controller)]


def _destroy(cgroup: Cgroup) -> None:
    with uninterrupted():
        asyncio.run(cgroup.destroy())
