"""Ends all that a sandbox does with its volumes, which are stand-ins, so that it can go on over any others.

Its arguments are the name of a file that marks each stand-in, and their paths.
"""

import os
import signal
import sys
import time
from contextlib import suppress

_PAUSE_S = 0.005


def main() -> None:
    mark, *paths = sys.argv[2:]
    volumes = [os.path.realpath(path) for path in paths if os.path.exists(os.path.join(path, mark))]
    while _has_commands() or _guest_uses(volumes):
        with suppress(ProcessLookupError):
            os.kill(-1, signal.SIGKILL)
        time.sleep(_PAUSE_S)
    for volume in volumes:
        _empty(volume)


def _has_commands() -> bool:
    return any(name.isdigit() and int(name) not in (1, os.getpid()) for name in os.listdir("/proc"))


def _guest_uses(volumes: list[str]) -> bool:
    """For a request, which ends once it finds that its connection has."""
    for name in os.listdir("/proc/1/fd"):
        with suppress(OSError):
            if f"{os.readlink(f'/proc/1/fd/{name}')}/".startswith(tuple(f"{each}/" for each in volumes)):
                return True
    return False


def _empty(volume: str) -> None:
    """gVisor keeps sockets, named pipes and watches in memory, and would look for their folders at a restore."""
    device, paths = os.stat(volume).st_dev, [volume]
    for path in paths:  # It grows meanwhile.
        with suppress(OSError), os.scandir(path) as entries:
            for entry in entries:
                if not entry.is_dir(follow_symlinks=False):
                    with suppress(OSError):  # Something is mounted there.
                        os.unlink(entry)
                elif entry.stat().st_dev == device:
                    paths.append(entry.path)
    for path in reversed(paths):
        with suppress(OSError):
            os.rmdir(path)
