import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from berth.agent.runtimes.common import guests
from berth.guest import GREETING
from tests.guest_calls import Calls


def oldest_python():
    found = [*Path.home().glob(".pyenv/versions/3.8.*/bin/python3"), shutil.which("python3.8")]
    return found[0] or pytest.skip("Python 3.8 is not installed")


class Running(Calls):
    """A real guest, outside any sandbox. `prelude` is run in it first."""

    def __init__(self, folder, python, prelude, environment=None):
        self.work, self._folder = folder / "work", os.open(folder, os.O_PATH)
        self.work.mkdir()
        (folder / "key").write_text("key")
        places = {"folder": str(self.work), "key_file": str(folder / "key"), "socket": str(folder / "socket")}
        guests.stage(folder, {**places, "environment": environment or {"PATH": "/usr/bin:/bin", "KEPT": "kept"}})
        *options, boot, staged, role = guests.arguments(folder, "serve")
        boot = boot.replace("; from", f"; {prelude}; from")
        self.process = subprocess.Popen([python, *options, boot, staged, role])
        super().__init__(self._connect)

    def _connect(self):
        deadline = time.monotonic() + 60
        connection = socket.socket(socket.AF_UNIX)
        while connection.connect_ex(f"/proc/self/fd/{self._folder}/socket"):
            assert self.process.poll() is None
            assert time.monotonic() < deadline
            os.sched_yield()
        connection.sendall(b"key\n")
        assert connection.recv(len(GREETING)) == GREETING
        return connection

    @property
    def peak_bytes(self):
        return int(Path(f"/proc/{self.process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) << 10

    def end(self):
        self.process.terminate()
        self.process.wait()
        os.close(self._folder)


@pytest.fixture
def new_guest(tmp_path):
    with ExitStack() as endings:

        def make(prelude="pass", python=sys.executable):
            endings.callback((guest := Running(tmp_path, python, prelude)).end)
            return guest

        yield make


@pytest.fixture(params=["own", "3.8"])
def guest(request, new_guest):
    return new_guest(python=sys.executable if request.param == "own" else oldest_python())
