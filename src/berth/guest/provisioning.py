"""What stock tools expect of a machine and `image: host` lacks: a user who may use `sudo`, and a few files.

The guest writes these once, in the sandbox's own memory. So they are part of its snapshots, and its user may edit them.
"""

from __future__ import annotations

import os
import signal
import socket
from contextlib import suppress

from .files import unlink_if_present

USER_ID = 1000
SUDO = "/usr/local/bin/sudo"
SUDO_SOCKET = "/run/sudo/socket"
"""As in `sudo.py`. Only root and the user can enter its folder."""

_ACCOUNTS = {
    "/etc/passwd": (f"user:x:{USER_ID}:{USER_ID}::/home/user:/bin/bash", "sshd:x:100:65534::/run/sshd:/bin/false"),
    "/etc/group": (f"user:x:{USER_ID}:", "tty:x:5:"),
}
_FOLDERS = {"/etc/pam.d": 0o755, "/etc/ssh": 0o755, "/run/sshd": 0o755, "/var/log": 0o755, "/var/tmp": 0o1777}
_USERS_FOLDERS = {"/home/user": 0o755, os.path.dirname(SUDO_SOCKET): 0o700}
_OUR_LINE = "# Berth writes this line at each start."
_FILES = {
    # No account has a password, so `su` and the like are for root alone.
    "/etc/pam.d/other": "auth required pam_rootok.so\naccount required pam_permit.so\nsession required pam_permit.so\n",
    "/etc/ssh/sshd_config": "Subsystem sftp internal-sftp\n",
}


def provision(python: str, search_path: bytes) -> socket.socket:
    """Returns the socket at which `sudo` asks. Accounts and settings from the task's own `files` stay."""
    for path, entries in _ACCOUNTS.items():
        with open(path, "r+") as table:
            names = {line.partition(":")[0] for line in table}
            table.writelines(f"{entry}\n" for entry in entries if entry.partition(":")[0] not in names)
    for path, mode in {**_FOLDERS, **_USERS_FOLDERS}.items():
        os.makedirs(path, exist_ok=True)
        os.chmod(path, mode)
    for path in _USERS_FOLDERS:
        os.chown(path, USER_ID, USER_ID)
    # A login shell would lose the task's PATH, and with it Python.
    quoted = os.fsdecode(search_path).replace("'", "'\\''")
    for path, text in {**_FILES, "/etc/profile": f"{_OUR_LINE}\n"}.items():
        with suppress(FileExistsError), open(path, "x") as file:
            file.write(text)
    with open("/etc/profile", "r+", errors="surrogateescape") as profile:  # A built image has that of its build.
        lines = [f"export PATH='{quoted}' {_OUR_LINE}\n" if _OUR_LINE in line else line for line in profile]
        profile.seek(0)
        profile.truncate()
        profile.writelines(lines)
    _install_sudo(python)
    return _listen()


def _install_sudo(python: str) -> None:
    """In place of the host's too, which could only fail."""
    os.makedirs(os.path.dirname(SUDO), exist_ok=True)
    for path in (SUDO, "/usr/bin/sudo"):
        unlink_if_present(path)
    with open(os.path.join(os.path.dirname(__file__), "sudo.py")) as source, open(SUDO, "w") as program:
        program.write(f"#!{python} -IS\n{source.read()}")
    os.chmod(SUDO, 0o755)
    os.symlink(SUDO, "/usr/bin/sudo")


def _listen() -> socket.socket:
    unlink_if_present(SUDO_SOCKET)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(SUDO_SOCKET)
    os.chmod(SUDO_SOCKET, 0o666)
    listener.listen()
    listener.setblocking(False)
    return listener


def answer_sudo(listener: socket.socket) -> None:
    """Hand a caller to `sudo` itself, as root."""
    with listener.accept()[0] as caller:
        as_input = [(os.POSIX_SPAWN_DUP2, caller.fileno(), 0)]
        usual = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
        os.posix_spawn(SUDO, [SUDO, "--serve"], {}, file_actions=as_input, setsigdef=usual, setsigmask=())
