"""Real faults to put in Berth's way: a runsc that misbehaves, a full disk, and files that are damaged or stuck."""

import os
import shlex
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

from berth.agent.runtimes.gvisor.releases.runsc import find_runsc
from tests.e2e.harness.waiting import eventually

WRAPPER = """#!/bin/sh
for word; do
    case $word in
        restore | pause | --version) hook={folder}/on-$word; [ -e "$hook" ] && . "$hook" ;;
    esac
done
exec {runsc} "$@"
"""


class RunscWrapper:
    """The real runsc behind a script, which first runs whatever a test has put in the way of a subcommand."""

    def __init__(self, folder):
        self._folder = folder
        folder.mkdir()
        script = folder / "runsc"
        script.write_text(WRAPPER.format(folder=shlex.quote(str(folder)), runsc=shlex.quote(str(find_runsc().path))))
        script.chmod(0o755)
        self.env = {"BERTH_RUNSC": script}

    @contextmanager
    def before(self, subcommand, script):
        hook = self._folder / f"on-{subcommand}"
        hook.write_text(script)
        try:
            yield
        finally:
            hook.unlink()

    @contextmanager
    def stalling(self, subcommand):
        """Holds a subcommand back until the block ends. Gives a function that waits for it to be called."""
        with self.before(subcommand, 'touch "$hook.called"; while [ -e "$hook" ]; do sleep 0.02; done'):
            called = self._folder / f"on-{subcommand}.called"
            called.unlink(missing_ok=True)
            yield lambda: eventually(lambda: called.exists())


class SmallDisk:
    """A tmpfs, mounted for the length of a `with`."""

    def __init__(self, path, size):
        self._path, self._size = path, size

    def __enter__(self):
        self._path.mkdir()
        options = f"size={self._size},mode=700"
        if subprocess.run(["mount", "-t", "tmpfs", "-o", options, "small", self._path]).returncode:
            pytest.skip("a tmpfs cannot be mounted")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self._path], check=True)

    @contextmanager
    def full(self):
        """It is shrunk to about what it holds first, since filling all of it would take long."""
        self._resize(shutil.disk_usage(self._path).used + (16 << 20))
        filler = self._path / "filler"
        with filler.open("wb", buffering=0) as file, suppress(OSError):
            while file.write(bytes(1 << 20)):
                pass
        try:
            yield
        finally:
            filler.unlink()
            assert self._resize(self._size)

    def leave_free(self, free_bytes):
        assert self._resize(shutil.disk_usage(self._path).used + free_bytes)

    def _resize(self, size):
        return subprocess.run(["mount", "-o", f"remount,size={size}", self._path]).returncode == 0


@contextmanager
def undeletable(path, within):
    """Not even root can delete `path`. It may be moved meanwhile, with its folder, but stays `within` another."""
    if not shutil.which("chattr") or subprocess.run(["chattr", "+i", path]).returncode:
        pytest.skip("a file cannot be made immutable")
    try:
        yield
    finally:
        subprocess.run(["chattr", "-R", "-f", "-i", within])


def largest_file(folder):
    """Of those that a snapshot shares with no other."""
    own = (path for path in folder.iterdir() if path.stat().st_nlink == 1)
    return max(own, key=lambda path: (path.name != "manifest.json", path.stat().st_size))


def remove(snapshot):
    """An image or a packed one, with all that it alone has."""
    for pack in snapshot.glob("pack-*"):
        if pack.stat().st_nlink == 2:
            (snapshot.parent / ".packs" / pack.name).unlink()
    shutil.rmtree(snapshot)


def truncate(snapshot):
    file = largest_file(snapshot)
    os.truncate(file, file.stat().st_size // 2)


def flip_a_bit(snapshot):
    file = largest_file(snapshot)
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(data)
