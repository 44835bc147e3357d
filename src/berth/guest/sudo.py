"""`sudo` for a sandbox, where set-user-id programs gain nothing. This file is installed there, and stands alone.

Run by root, it becomes the command. Run by the user, it sends its arguments, environment and standard files to the
guest, which runs it again as root. It then passes signals on, and exits as the command did.
"""

from __future__ import annotations

import getopt
import json
import os
import pwd
import select
import shlex
import signal
import socket
import sys
from contextlib import suppress
from typing import NoReturn

SOCKET = "/run/sudo/socket"

_USAGE = "usage: sudo [-EHlnSV] [-i | -s] [-u USER] [NAME=VALUE]... [COMMAND [ARGUMENT]...]"
_LONG_OPTIONS = {
    "list": "-l",
    "login": "-i",
    "non-interactive": "-n",
    "preserve-env": "-E",
    "set-home": "-H",
    "shell": "-s",
    "version": "-V",
}
_KEPT = ("BERTH_", "COLORTERM", "LANG", "LC_", "PATH", "SUDO_", "TERM", "TZ")
_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LENGTH_BYTES = 4


def main(arguments: list[str]) -> NoReturn:
    if os.geteuid() != 0:
        _ask_root(arguments)
    if arguments == ["--serve"]:
        _serve(socket.socket(fileno=os.dup(0)))
    _become(arguments, dict(os.environ), caller_id=0)


def _ask_root(arguments: list[str]) -> NoReturn:
    root, mask = socket.socket(socket.AF_UNIX), os.umask(0)
    try:
        root.connect(SOCKET)
    except PermissionError:
        sys.exit('sudo: only the account "user" may use it here')
    request = json.dumps([arguments, dict(os.environ), os.getuid(), os.getcwd(), mask]).encode()
    socket.send_fds(root, [len(request).to_bytes(_LENGTH_BYTES, "big")], [0, 1, 2])
    root.sendall(request)
    for each in _SIGNALS:
        signal.signal(each, lambda number, _: root.send(bytes([number])))

    def stop_both(*_: object) -> None:
        root.send(bytes([signal.SIGSTOP]))
        os.kill(os.getpid(), signal.SIGSTOP)
        root.send(bytes([signal.SIGCONT]))

    signal.signal(signal.SIGTSTP, stop_both)
    sys.exit((root.recv(1) or b"\1")[0])


def _serve(caller: socket.socket) -> NoReturn:
    caller.setblocking(True)
    length, files, _, _ = socket.recv_fds(caller, _LENGTH_BYTES, 3)
    request, length_bytes = b"", int.from_bytes(length, "big")
    while len(request) < length_bytes:
        request += caller.recv(length_bytes - len(request)) or sys.exit(1)
    arguments, environment, caller_id, folder, mask = json.loads(request)
    ended, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    if (command := os.fork()) == 0:
        os.setsid()
        for number, file in enumerate(files):
            os.dup2(file, number)
            os.close(file)
        os.chdir(folder)
        os.umask(mask | 0o022)
        _become(arguments, environment, caller_id)
    while not (outcome := os.waitpid(command, os.WNOHANG))[0]:
        if ended in select.select([caller.fileno(), ended], [], [])[0]:
            os.read(ended, 1)
        else:
            with suppress(ProcessLookupError):  # A caller that is killed takes its command with it.
                os.killpg(command, (caller.recv(1) or [signal.SIGKILL])[0])
    code = os.waitstatus_to_exitcode(outcome[1])
    caller.send(bytes([code if code >= 0 else 128 - code]))
    sys.exit()


def _become(arguments: list[str], given: dict[str, str], caller_id: int) -> NoReturn:
    options, words = _parse(arguments)
    if options.keys() & {"-V", "-l"}:
        print("Berth's sudo" if "-V" in options else "    (ALL) NOPASSWD: ALL")
        sys.exit()
    account, caller = _account(options.get("-u", "root")), _account(f"#{caller_id}")
    asked_for = given if "-E" in options else options.get("--keep", "").split(",")
    environment = {name: value for name, value in given.items() if name in asked_for or name.startswith(_KEPT)}
    environment.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name, SHELL=account.pw_shell)
    environment.update(SUDO_USER=caller.pw_name, SUDO_UID=str(caller.pw_uid), SUDO_GID=str(caller.pw_gid))
    while words and (setting := words[0].partition("="))[1] and setting[0].isidentifier():
        environment[setting[0]], words = setting[2], words[1:]
    if options.keys() & {"-i", "-s"}:
        words = [account.pw_shell, *(["-l"] if "-i" in options else []), *(["-c", shlex.join(words)] if words else [])]
    if not words:
        sys.exit(0 if options.keys() & {"-v", "-k", "-K"} else _USAGE)
    os.initgroups(account.pw_name, account.pw_gid)
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    if "-i" in options:
        with suppress(OSError):
            os.chdir(account.pw_dir)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(words[0], words, environment)
    except OSError as error:
        sys.exit(f"sudo: {words[0]}: {'command not found' if isinstance(error, FileNotFoundError) else error.strerror}")


def _parse(arguments: list[str]) -> tuple[dict[str, str], list[str]]:
    """Options about passwords are taken, and change nothing: there are none."""
    # getopt knows no option whose value may be left out.
    spelt = [word.replace("--preserve-env=", "--keep=", 1) if word.startswith("--") else word for word in arguments]
    try:
        options, words = getopt.getopt(spelt, "AEHKSViklnp:su:v", [*_LONG_OPTIONS, "keep=", "user="])
    except getopt.GetoptError as error:
        sys.exit(f"sudo: {error}\n{_USAGE}")
    short = {"user": "-u", **_LONG_OPTIONS}
    return {short.get(name[2:], name): value for name, value in options}, arguments[len(arguments) - len(words) :]


def _account(name: str) -> pwd.struct_passwd:
    try:
        return pwd.getpwuid(int(name[1:])) if name.startswith("#") else pwd.getpwnam(name)
    except (KeyError, ValueError):
        sys.exit(f"sudo: unknown user {name}")


if __name__ == "__main__":
    main(sys.argv[1:])
