"""The server that a program calls. It has a network namespace of its own, which leads only to the node's."""

import os
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.harness.waiting import eventually
from tests.programs.install import NODE_MODULES

HOST, PORT = "198.18.0.2", 7000
URL = f"ws://{HOST}:{PORT}/"

ECHO = (
    "node",
    "--eval",
    f"""
    new (require("{NODE_MODULES}/ws").Server)({{host: "{HOST}", port: {PORT}}}).on("connection", (socket) => {{
        socket.on("message", (text) => socket.send(String(text))).on("error", () => {{}});
    }});
    """,
)

_NOBODY = 65534
_ESTABLISHED = "01"


class Peer:
    def __init__(self, site):
        self._sockets = site.path.parents[1] / "net/tcp"

    def callers(self):
        """The far end of each connection that it has open."""
        rows = (line.split() for line in self._sockets.read_text().splitlines()[1:])
        return {far for _, near, far, state, *_ in rows if state == _ESTABLISHED and near.endswith(f":{PORT:04X}")}


@contextmanager
def serving(site, command):
    assert site.address == HOST
    unprivileged = ("setpriv", f"--reuid={_NOBODY}", f"--regid={_NOBODY}", "--clear-groups", "--pdeathsig=KILL")
    command = ("env", "--default-signal=INT", *command)  # Tests that a shell has put in the background ignore it.
    with tempfile.TemporaryDirectory(prefix="berth-peer-") as folder, Path(folder, "log").open("w") as log:
        os.chown(folder, _NOBODY, _NOBODY)
        options = {"cwd": folder, "env": {"PATH": f"/usr/local/bin{os.pathsep}{os.defpath}"}}
        with subprocess.Popen([*site.prefix, *unprivileged, *command], stdout=log, stderr=log, **options) as server:
            try:
                eventually(lambda: server.poll() is not None or _listens(), despite=ConnectionRefusedError)
                assert server.poll() is None, Path(log.name).read_text()
                yield Peer(site)
            finally:
                server.send_signal(signal.SIGINT)


def _listens():
    with socket.create_connection((HOST, PORT)):
        return True
