"""Which of the host's folders may be relabelled for a container. Where SELinux is off, Podman labels nothing.

A folder of data is labelled for all containers, as by `:z`. The host's own files keep their labels, on which its
services depend, and a container that mounts one runs without SELinux's separation, as Podman's manual advises.
"""

import os
from pathlib import PurePosixPath

_SYSTEM_TREES = (
    *("/bin", "/boot", "/dev", "/etc", "/lib", "/lib64", "/proc", "/run", "/sbin", "/sys", "/usr"),
    *("/var/cache", "/var/lib", "/var/log", "/var/spool", "/var/www"),
)
_SHARED_FOLDERS = ("/", "/home", "/media", "/mnt", "/opt", "/root", "/srv", "/tmp", "/var", "/var/home", "/var/tmp")
_HOMES = ("/home", "/var/home")


def may_relabel(host_path: str) -> bool:
    """Not a system's files, a home, a folder such as `.ssh`, or one that many programs share."""
    path = PurePosixPath(os.path.realpath(host_path))
    return not (
        str(path) in _SHARED_FOLDERS
        or str(path.parent) in _HOMES
        or any(path.is_relative_to(tree) for tree in _SYSTEM_TREES)
        or any(part.startswith(".") for part in path.parts)
    )
