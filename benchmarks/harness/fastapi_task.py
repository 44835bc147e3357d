"""Installs FastAPI and uvicorn where a sandbox of `image: host` sees them, and gives the task that runs them."""

import os
import shutil
import sys
from pathlib import Path

from benchmarks.harness.processes import run
from benchmarks.harness.results import say
from berth.client import Json

PREFIX = Path("/usr/local/lib/berth-bench-fastapi")

_LOCK = Path(__file__).with_name("fastapi.lock")
_STAMP = PREFIX / "installed"


def fastapi_task() -> Json:
    _install()
    return {
        "runtime": "gvisor",
        "image": "host",
        "command": [f"{PREFIX}/bin/uvicorn", "--host=0.0.0.0", "--port=8000", "--app-dir=/app", "main:app"],
        "env": {"PORT": "8000", "OTEL_SDK_DISABLED": "true"},
        "ready": {"http": "/healthz"},
        "files": {"/app/main.py": Path(__file__).with_name("fastapi_app.py").read_text()},
    }


def _install() -> None:
    wanted = f"{sys.base_prefix}\n{_LOCK.read_text()}"
    if _STAMP.exists() and _STAMP.read_text() == wanted:
        return
    say(f"  Installing FastAPI in {PREFIX}.")
    shutil.rmtree(PREFIX, ignore_errors=True)
    umask = os.umask(0o022)
    try:
        run((sys.executable, "-m", "venv", PREFIX))
        run((PREFIX / "bin/pip", "install", "--quiet", "--disable-pip-version-check", "--requirement", _LOCK))
        _STAMP.write_text(wanted)
    finally:
        os.umask(umask)
