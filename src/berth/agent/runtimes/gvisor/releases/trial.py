"""Proves that a runsc works on this host: a program that it boots, checkpoints and restores must keep its memory."""

import os
import secrets
import subprocess
import tempfile
from pathlib import Path

import msgspec

from berth.agent.linux.processes import NAMESPACE_CAPABILITIES, has_capabilities
from berth.agent.linux.spawn import SYSTEM_PATH, missing_tools, run_blocking
from berth.agent.runtimes.gvisor.releases.runsc import Runsc
from berth.model.errors import BerthError
from berth.model.timeouts import stretched

_TIMEOUT_S = stretched(120)
_SCRIPT = Path(__file__).with_name("trial.sh")
_UNSHARE = ("unshare", "--net", "--mount", "--pid", "--kill-child", "--mount-proc")
_SYSTEM_FOLDERS = ("/bin", "/lib", "/lib64", "/usr")
# The word's file is gone by the restore, so only the program's memory can hold it.
_PROGRAM = "read -r word </shared/word; : >/shared/read; until [ -e /shared/gone ]; do sleep 0.05; done; echo $word"


def can_try() -> bool:
    """Not as an ordinary user, nor while a container image is built."""
    rights = os.geteuid() == 0 and has_capabilities(*NAMESPACE_CAPABILITIES)
    return rights and not missing_tools(["unshare", "mount"])


def try_out(runsc: Runsc) -> None:
    word, failed = secrets.token_hex(8), f"runsc {runsc.version} cannot boot, checkpoint and restore a sandbox here"
    with tempfile.TemporaryDirectory(prefix="berth-trial-") as folder:
        _write_bundle(Path(folder), word)
        try:
            trial = run_blocking(*_UNSHARE, "sh", _SCRIPT, *runsc.command, cwd=Path(folder), timeout_s=_TIMEOUT_S)
        except subprocess.TimeoutExpired as error:
            raise BerthError(f"{failed}: it did not finish in {_TIMEOUT_S:g} s.") from error
    said = (trial.stderr + trial.stdout).split()
    if trial.returncode != 0 or said[-1:] != [word]:
        raise BerthError(f'{failed}: it exited with {trial.returncode}, and says "{" ".join(said)[-500:]}".')


def _write_bundle(folder: Path, word: str) -> None:
    for name in ("root", "shared", "snapshot"):
        (folder / name).mkdir()
    (folder / "shared/word").write_text(f"{word}\n")
    binds = [(path, path, "ro") for path in _SYSTEM_FOLDERS if Path(path).exists()] + [("shared", "/shared", "rw")]
    config = {
        "ociVersion": "1.0.2",
        "root": {"path": "root"},
        "process": {"args": ["/bin/sh", "-c", _PROGRAM], "env": [f"PATH={SYSTEM_PATH}"], "cwd": "/"},
        "mounts": [
            {"type": "bind", "source": source, "destination": destination, "options": ["bind", access]}
            for source, destination, access in binds
        ],
        "linux": {"namespaces": [{"type": "network", "path": "/proc/self/ns/net"}]},
    }
    (folder / "config.json").write_bytes(msgspec.json.encode(config))
