"""A private `berth up` for the length of the demo, which leaves nothing behind however the demo ends."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from berth.cli.interactive.terminal import handling
from berth.client import Client
from berth.client.location import local_address, local_token
from berth.model.errors import BerthError

_START_TIMEOUT_S = 60
_STOP_TIMEOUT_S = 120
_POLL_PERIOD_S = 0.05
_LOG_LINES_SHOWN = 10
_ENDING_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


class DemoCluster:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._log = folder / "up.log"
        self.process = self._spawn()

    def _spawn(self) -> subprocess.Popen[bytes]:
        env = {name: value for name, value in os.environ.items() if name not in ("BERTH_SERVER", "BERTH_TOKEN")}
        with self._log.open("ab") as log:
            return subprocess.Popen(
                [sys.executable, "-P", "-m", "berth", "up", "--port", "0", "--router-port", "0"],
                env=env | {"BERTH_DATA_DIR": str(self.folder)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # The terminal's Ctrl-C is for the demo, which passes on exactly one.
            )

    def connect(self) -> Client:
        """Wait until it can take work."""
        deadline = time.monotonic() + _START_TIMEOUT_S
        while self.process.poll() is None and time.monotonic() < deadline:
            with suppress(BerthError), Client([local_address(self.folder)], local_token(self.folder)) as client:
                if client.status()["ready"]:
                    return client
            time.sleep(_POLL_PERIOD_S)
        raise self._failure("did not become ready")

    def remove(self) -> None:
        """Stop every task and remove the folder."""
        # Tasks outlive an `up` that dies. The next one adopts them, and can then stop them.
        if not self._stop() and any(self.folder.glob("node/logs/*")):
            self.process = self._spawn()
            with suppress(BerthError):
                self.connect()
            if not self._stop():
                mend = f"To clean up, run `berth up` with BERTH_DATA_DIR={self.folder}, and press Ctrl-C"
                raise self._failure(f"did not stop cleanly. {mend}")
        shutil.rmtree(self.folder)

    def _stop(self) -> bool:
        self.process.send_signal(signal.SIGINT)
        try:
            return self.process.wait(_STOP_TIMEOUT_S) == 0
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            return False

    def _failure(self, what: str) -> BerthError:
        words = self._log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return BerthError("\n".join([f"The demo's `berth up` {what}. Its last words:", *words]))


@contextmanager
def demo_cluster() -> Iterator[DemoCluster]:
    with handling(_interrupt, *_ENDING_SIGNALS):
        cluster = DemoCluster(Path(tempfile.mkdtemp(prefix="berth-demo-")))
        try:
            yield cluster
        finally:
            _ignore_signals()
            cluster.remove()


def _interrupt(*_: object) -> None:
    _ignore_signals()
    raise KeyboardInterrupt


def _ignore_signals() -> None:
    """A second Ctrl-C must not cut the clean-up short. SIG_IGN would be passed on to children."""
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: None)
