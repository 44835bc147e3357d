"""What a power cut does to a node's volumes: what they had not synced is lost, and no mount or loop device stays."""

import fcntl
import os
import struct
import subprocess
from contextlib import suppress
from pathlib import Path

from tests import hosts

_SHUT_DOWN, _WITHOUT_FLUSHING = 0x8004587D, 2  # EXT4_IOC_SHUTDOWN and EXT4_GOING_FLAGS_NOLOGFLUSH


def drop_unsynced(folder):
    """Once none of the node's tasks is left. Only file systems whose images lie in `folder` are touched."""
    folder = folder.resolve()
    for mount in (path for path in reversed(hosts.mounts()) if path.is_relative_to(folder) and path.is_dir()):
        if _shut_down(mount, folder):
            subprocess.run(["umount", "--lazy", mount], check=True)
            # Other nodes' sandboxes share this host, and have copies of the mount, which go with its mount point.
            with suppress(OSError):
                mount.rmdir()
                mount.mkdir()


def _shut_down(mount, folder):
    descriptor = os.open(mount, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        # By the descriptor and not the path: under a mount that has just gone lies a file system of the host's.
        device = os.fstat(descriptor).st_dev
        if ours := _is_backed_in(Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}"), folder):
            fcntl.ioctl(descriptor, _SHUT_DOWN, struct.pack("I", _WITHOUT_FLUSHING))
        return ours
    finally:
        os.close(descriptor)


def _is_backed_in(device, folder):
    with suppress(FileNotFoundError):  # It is no loop device.
        return Path((device / "loop/backing_file").read_text().strip()).is_relative_to(folder)
    return False
