"""The leak check. It reads the host itself, and shares no code with the runtimes that it checks."""

import os
import shutil
import socket
import subprocess
import time
from contextlib import suppress
from pathlib import Path

SCRATCH_FILES = ("process/*", "podman/*", "gvisor/sandboxes/*", "gvisor/images/scratch-*", "snapshots/.partial/*")


def leftovers(installation: str, folder: Path) -> list[str]:
    """What an installation has on the host, spare sandboxes included. `folder` is its `NodeHome.folder`.

    Logs, whole snapshots, unpacked images and kept copies of runsc are meant to stay, and do not count.
    """
    folder = folder.resolve()
    found = [f"process {pid}: {command}" for pid, command in processes(installation, folder).items()]
    found += [f"cgroup {path}" for path in cgroups(installation)]
    found += [f"mount {path}" for path in mounts() if _is_a_runtimes(path, folder)]
    found += [f"file {path}" for pattern in SCRATCH_FILES for path in folder.glob(pattern)]
    found += [f"file {path}" for path in Path("/var/lib/berth-tasks").glob(f"berth-{installation}-*")]
    if (folder / "podman").exists():  # Asking Podman is slow, and most installations never use it.
        found += [f"container {name}" for name in containers(installation)]
        found += [f"secret {name}" for name in _podman("secret", "ls", "--format={{.Name}}") if installation in name]
    # The kernel removes a link a moment after the last process of its namespace.
    deadline = time.monotonic() + 10
    while not found and links(installation) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found + [f"link {name}" for name in links(installation)]


def disks_in_use(folder: Path) -> list[str]:
    """What its volumes have on the host but their files. An agent that runs keeps some mounted that no task has."""
    folder = folder.resolve()
    found = [f"mount {path}" for path in mounts() if path.is_relative_to(folder / "volumes")]
    named = {link.readlink().name for link in folder.glob("volumes/names/*")}
    found += [f"file {path}" for path in folder.glob("volumes/disks/*") if path.name not in named]
    deadline = time.monotonic() + 10  # The kernel frees a loop device a moment after its unmount.
    while not found and loop_devices(folder) and time.monotonic() < deadline:
        time.sleep(0.01)
    return found + [f"loop device {name}" for name in loop_devices(folder)]


def unmount_all(installation: str, folder: Path) -> None:
    """After a test that has failed."""
    for path in reversed(mounts()):
        is_a_disk = path.is_relative_to(folder.resolve() / "volumes")
        if is_a_disk:
            subprocess.run(["fsfreeze", "--unfreeze", path], capture_output=True)
        if is_a_disk or _is_a_runtimes(path, folder.resolve()) or f"/berth-tasks/berth-{installation}-" in str(path):
            subprocess.run(["umount", "--lazy", path], capture_output=True)


def processes(installation: str, folder: Path) -> dict[int, str]:
    """The command line of each live process that is in one of its cgroups or works in one of its folders."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            works_in = (process / "cwd").readlink()  # A zombie has none.
            if f"/berth-{installation}-" in (process / "cgroup").read_text() or _is_a_runtimes(works_in, folder):
                found[int(process.name)] = os.fsdecode((process / "cmdline").read_bytes()).replace("\0", " ")
    return found


def containers(installation: str) -> list[str]:
    """Those labelled as its own, and those named so: one that is half made is in Podman's storage alone."""
    labelled = _podman("ps", "--all", f"--filter=label=berth.installation={installation}", "--format={{.Names}}")
    named = [name for name in _podman("ps", "--all", "--external", "--format={{.Names}}") if installation in name]
    return sorted({*labelled, *named})


def _podman(*arguments: str) -> list[str]:
    if not shutil.which("podman"):
        return []
    for _ in range(5):  # A listing fails if another test's container goes away in the middle of it.
        if (result := subprocess.run(["podman", *arguments], capture_output=True, text=True)).returncode == 0:
            return result.stdout.split()
    raise AssertionError(result.stderr)


def cgroups(installation: str) -> list[Path]:
    return [
        Path(parent, name)
        for parent, names, _ in os.walk("/sys/fs/cgroup")
        for name in names
        if name.startswith(f"berth-{installation}-")
    ]


def links(installation: str) -> list[str]:
    return [name for _, name in socket.if_nameindex() if installation in name]


def loop_devices(folder: Path) -> list[str]:
    found = []
    for path in Path("/sys/block").glob("loop*/loop/backing_file"):
        with suppress(OSError):
            found += [path.parts[3]] if path.read_text().startswith(f"{folder}/") else []
    return found


def mounts() -> list[Path]:
    lines = Path("/proc/self/mountinfo").read_bytes().splitlines()
    return [Path(os.fsdecode(line.split()[4].decode("unicode_escape").encode("latin-1"))) for line in lines]


def _is_a_runtimes(path: Path, folder: Path) -> bool:
    return any(path.is_relative_to(folder / runtime) for runtime in ("process", "gvisor", "podman"))
