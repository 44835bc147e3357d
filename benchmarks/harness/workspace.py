"""Runs inside a sandbox, and does with files what the volumes' benchmarks need: `python3 -c THIS VERB FOLDER [N]`."""

import json
import random
import shutil
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

ARCHIVE = "/dev/shm/source.tar.gz"
FILES_PER_FOLDER = 100
_NOT_SOURCE = ("site-packages", "dist-packages", "test", "tests", "__pycache__", "lib-dynload", "config-*")
_PAGES_PER_MB, _OWN_BYTES = 250, 500
_REST_OF_PAGE = b"filler " * 500


def fill(folder: Path, size_mb: int) -> None:
    """No two pages are alike, so no chunk is stored twice. They compress to an eighth, which spares the disk."""
    for number in range(size_mb):
        pages = (random.randbytes(_OWN_BYTES) + _REST_OF_PAGE for _ in range(_PAGES_PER_MB))
        _file(folder, number).write_bytes(b"".join(pages))


def populate(folder: Path, count: int) -> None:
    for number in range(count):
        _file(folder, number).write_text(f"{number}\n" * 100)


def _file(folder: Path, number: int) -> Path:
    path = folder / str(number // FILES_PER_FOLDER) / str(number)
    if number % FILES_PER_FOLDER == 0:
        path.parent.mkdir(parents=True)
    return path


def pack(folder: Path) -> None:
    """The source of Python's standard library, into memory, from where every side reads it alike."""
    folder.mkdir(parents=True, exist_ok=True)
    left_out = (f"--exclude={pattern}" for pattern in _NOT_SOURCE)
    subprocess.run(["tar", "-czf", ARCHIVE, *left_out, "-C", sysconfig.get_path("stdlib"), "."], check=True)


def build(folder: Path) -> None:
    """Prints how long each step took, and how many modules were compiled."""
    (tree := folder / "tree").mkdir()
    steps = {"unpack": ["tar", "-xzf", ARCHIVE], "compile": [sys.executable, "-I", "-m", "compileall", "-q", "."]}
    times_s = {}
    for name, command in steps.items():
        began = time.perf_counter()
        subprocess.run(command, cwd=tree, check=True)
        times_s[name] = time.perf_counter() - began
    print(json.dumps({"times_s": times_s, "modules": len(list(tree.rglob("*.pyc")))}))
    shutil.rmtree(tree)


if __name__ == "__main__":
    verb, place, *numbers = sys.argv[1:]
    globals()[verb](Path(place), *map(int, numbers))
