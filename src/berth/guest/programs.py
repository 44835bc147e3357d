"""What a command asks for, starting its program, and killing all that came of it."""

from __future__ import annotations

import errno
import fcntl
import os
import re
import signal
import struct
import termios
from contextlib import ExitStack, suppress

from .accounts import Account, chosen
from .wire import RequestError

MAX_TERMINAL_SIDE = 65535
MAX_TIMEOUT_S = 10**9
MAX_KILL_ROUNDS = 20
MAX_LABEL_CHARS = 8192
MARKER_VARIABLE = b"BERTH_COMMAND"
"""Has a value of its own for each command, and so identifies a daemon that has left both its session and its parent."""

_ID = re.compile(r"[A-Za-z0-9_-][A-Za-z0-9_.-]{0,127}")
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_ERASED_CHARS = 256
_FOR_THE_TASK = (b"PORT", b"BERTH_ACTOR_FILE")
"""Berth sets these for the task's own program. A server that a command starts would take `PORT` for its own."""
_DEFAULT_PATH = b"/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PARENT, _SESSION, _STARTED, _RESIDENT = 1, 3, 19, 21


class CommandSpec:
    """The body of `POST /commands`, checked. Fields that a later version may add are ignored."""

    def __init__(self, body: object, folder: bytes, environment: dict[bytes, bytes], user: bytes = b"") -> None:
        """`user` applies unless the body names one."""
        if not isinstance(body, dict):
            raise _invalid("The request", "a JSON object")
        name, words, env = body.get("id"), body.get("command"), body.get("env") or {}
        if not (isinstance(name, str) and _ID.fullmatch(name)):
            raise _invalid("`id`", "1 to 128 letters, digits, dashes, underscores and dots, with no dot first")
        if not (isinstance(words, list) and words):
            raise _invalid("`command`", "a list of words")
        if not (isinstance(env, dict) and all(key and "=" not in key for key in env)):
            raise _invalid("`env`", 'an object whose names are not empty and have no "="')
        self.id = name
        self.words = [_encoded(word, "`command`") for word in words]
        self.account = chosen(_encoded(body.get("user") or "", "`user`"), user)
        self.folder = self.account.resolve(folder, _encoded(body.get("cwd") or "", "`cwd`"))
        self.labels = _labels(body.get("labels") or {})
        self.timeout_s = _timeout(body.get("timeout"))
        self.terminal = _terminal(body.get("tty"))
        self.stdin, self.background = _flag(body.get("stdin"), "`stdin`"), _flag(body.get("background"), "`background`")
        self.follow = _flag(body.get("follow"), "`follow`") or not self.background
        self.spare_children = _flag(body.get("spareChildren"), "`spareChildren`")
        left_out = _FOR_THE_TASK if _flag(body.get("login"), "`login`") else ()
        self.marker = os.urandom(8).hex().encode()
        self.environment = {
            **({b"TERM": b"xterm"} if self.terminal else {}),
            **{name: value for name, value in environment.items() if name not in left_out},
            **self.account.variables,
            **{_encoded(key, "`env`"): _encoded(value, "`env`") for key, value in env.items()},
            MARKER_VARIABLE: self.marker,
        }


def _invalid(what: str, wanted: str) -> RequestError:
    return RequestError("Invalid", f"{what} must be {wanted}.")


def _encoded(text: object, what: str) -> bytes:
    if isinstance(text, str) and "\0" not in text:
        with suppress(UnicodeError):
            return text.encode(errors="surrogateescape")
    raise _invalid(what, "made of text that has no NUL")


def _flag(value: object, what: str) -> bool:
    if not (value is None or isinstance(value, bool)):
        raise _invalid(what, "true or false")
    return bool(value)


def _labels(value: object) -> dict[str, str]:
    with suppress(TypeError):  # A value is no text.
        if isinstance(value, dict) and len("".join([*value, *value.values()])) <= MAX_LABEL_CHARS:
            return value
    raise _invalid("`labels`", f"an object of texts, {MAX_LABEL_CHARS} characters in all")


def _timeout(value: object) -> float | None:
    if value is None:
        return None
    if isinstance(value, (int, float)) and not isinstance(value, bool) and 0 < value <= MAX_TIMEOUT_S:
        return value
    raise _invalid("`timeout`", f"null, or more than 0 and at most {MAX_TIMEOUT_S} seconds")


def _terminal(value: object) -> tuple[int, int] | None:
    if value is None:
        return None
    if isinstance(value, dict):
        rows, columns = value.get("rows"), value.get("cols")
        sides = range(MAX_TERMINAL_SIDE + 1)
        if type(rows) is int and type(columns) is int and rows in sides and columns in sides:
            return rows, columns
    raise _invalid("`tty`", f"null, or an object with `rows` and `cols` of up to {MAX_TERMINAL_SIDE}")


class Unrunnable(Exception):
    def __init__(self, subject: bytes, error: OSError, exit_code: int) -> None:
        super().__init__()
        self.words = b"%b: %b\n" % (subject[:1000], (error.strerror or "").encode())
        self.exit_code = exit_code


def start(spec: CommandSpec) -> tuple[int, int | None, dict[int, bytes], int | None]:
    """Its pid, its input, its outputs with their frame types, and its terminal.

    This changes the guest's own folder, so it is called by one thread at a time.
    """
    with spec.account.assumed(for_good=True), ExitStack() as its_ends, ExitStack() as our_ends:

        def pipe(*, inward: bool = False) -> tuple[int, int]:
            ours, its = os.pipe()[:: -1 if inward else 1]
            our_ends.callback(os.close, ours)
            its_ends.callback(os.close, its)
            return ours, its

        def copy(descriptor: int) -> int:
            our_ends.callback(os.close, duplicate := os.dup(descriptor))
            return duplicate

        stdin = master = None
        if spec.terminal:
            master, slave = os.openpty()
            our_ends.callback(os.close, master)
            its_ends.callback(os.close, slave)
            resize(master, *spec.terminal)
            # The leader of a new session that opens a terminal by name has it for its own.
            outputs, terminal = {copy(master): b"O"}, os.readlink(f"/proc/self/fd/{slave}")
            copies = {0: 1, 2: 1} if spec.stdin else {2: 1}
            stdin = copy(master) if spec.stdin else None
        else:
            (stdout, its_stdout), (stderr, its_stderr) = pipe(), pipe()
            outputs, terminal, copies = {stdout: b"O", stderr: b"E"}, "", {1: its_stdout, 2: its_stderr}
            if spec.stdin:
                stdin, copies[0] = pipe(inward=True)
        for descriptor in (*outputs, *([] if stdin is None else [stdin])):
            os.set_blocking(descriptor, False)
        pid = _run_in_folder(spec, terminal, copies)
        our_ends.pop_all()
    return pid, stdin, outputs, master


def _run_in_folder(spec: CommandSpec, terminal: str, copies: dict[int, int]) -> int:
    try:
        os.chdir(spec.folder)
    except OSError as error:
        raise Unrunnable(b"Cannot enter " + spec.folder, error, 126) from error
    try:
        program = _find(spec.words[0], spec.environment.get(b"PATH", _DEFAULT_PATH))
        actions: list[tuple[object, ...]] = [(os.POSIX_SPAWN_OPEN, 1, terminal, os.O_RDWR, 0)] if terminal else []
        actions += [(os.POSIX_SPAWN_DUP2, source, target) for target, source in copies.items()]
        try:
            return os.posix_spawn(
                program, spec.words, spec.environment, file_actions=actions, setsid=True, setsigdef=_SIGNALS
            )
        except NotImplementedError:  # This Python was built for a C library that cannot start a session so.
            return _fork(program, spec, terminal, copies)
    except OSError as error:
        raise Unrunnable(spec.words[0], error, 127 if error.errno == errno.ENOENT else 126) from error
    finally:
        os.chdir("/")  # A snapshot could not be taken with a deleted folder of a mount held open.


def _find(name: bytes, search_path: bytes) -> bytes:
    if b"/" in name:
        return name
    problem = errno.ENOENT
    for folder in search_path.split(b":"):
        if os.path.isfile(candidate := os.path.join(folder or b".", name)):
            if os.access(candidate, os.X_OK):
                return candidate
            problem = errno.EACCES
    raise OSError(problem, "command not found" if problem == errno.ENOENT else os.strerror(problem))


def _fork(program: bytes, spec: CommandSpec, terminal: str, copies: dict[int, int]) -> int:
    if pid := os.fork():
        return pid
    exit_code = 126
    try:
        os.setsid()
        for number in _SIGNALS:
            signal.signal(number, signal.SIG_DFL)
        if terminal:
            os.dup2(os.open(terminal, os.O_RDWR), 1)
        for target, source in copies.items():
            os.dup2(source, target)
        os.execve(program, spec.words, spec.environment)
    except OSError as error:
        exit_code = 127 if error.errno == errno.ENOENT else 126
        os.write(2, Unrunnable(spec.words[0], error, exit_code).words)
    finally:
        os._exit(exit_code)


def resize(master: int, rows: int, columns: int) -> None:
    fcntl.ioctl(master, termios.TIOCSWINSZ, struct.pack("HHHH", rows, columns, 0, 0))


def erasing_signal_keys(master: int, typed: bytes) -> bytes:
    """gVisor signals on Ctrl-C, but leaves the key, and what was typed before it, to spoil the next line.

    Where a terminal drops them by itself, the erasing finds an empty line and does nothing.
    """
    with suppress(termios.error):
        *_, modes, _, _, keys = termios.tcgetattr(master)
        if modes & termios.ISIG and modes & termios.ICANON and len(typed) <= _ERASED_CHARS:
            for key in {keys[termios.VINTR], keys[termios.VQUIT], keys[termios.VSUSP]} - {b"\0"}:
                typed = typed.replace(key, key + keys[termios.VERASE] * _ERASED_CHARS)
    return typed


def signal_group(leader: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(leader, number)


def signal_resize(leader: int) -> None:
    """gVisor sends no signal by itself, nor says which of a session's groups is in the foreground."""
    signal_each({pid for pid, status in _statuses() if int(status[_SESSION]) == leader}, signal.SIGWINCH)


def kill_all(leaders: set[int], markers: set[bytes]) -> None:
    """Kill these sessions, whatever has one of these markers, and their descendants. No leader is reaped yet."""
    victims: set[int] = set()
    variables = {b"%b=%b" % (MARKER_VARIABLE, marker) for marker in markers}
    try:
        for _ in range(MAX_KILL_ROUNDS):
            if not (found := _descendants(leaders, variables, victims)):
                break
            victims |= found
            signal_each(found, signal.SIGSTOP)  # Those that are stopped neither fork nor leave orphans.
    finally:
        signal_each(victims, signal.SIGKILL)
        for leader in leaders:
            signal_group(leader, signal.SIGKILL)


def memory_by_command(leaders: dict[int, bytes]) -> dict[bytes, int]:
    """The resident bytes under each marker, and under b"" those of no command's. `leaders` has those that run."""
    owners: dict[int, bytes] = {}
    totals: dict[bytes, int] = {}
    for pid, status in _statuses():
        marker = leaders.get(int(status[_SESSION])) or owners.get(int(status[_PARENT])) or marker_of(pid)
        owners[pid] = marker
        totals[marker] = totals.get(marker, 0) + int(status[_RESIDENT]) * os.sysconf("SC_PAGE_SIZE")
    return totals


def marker_of(pid: int) -> bytes:
    variables = (each.partition(b"=") for each in environment_of(pid))
    return next((value for name, _, value in variables if name == MARKER_VARIABLE), b"")


def environment_of(pid: int) -> list[bytes]:
    """Root in a sandbox may not trace, and so can read another user's only as that user."""
    path = f"/proc/{pid}/environ"
    with suppress(OSError, RequestError):
        with suppress(PermissionError), open(path, "rb", buffering=0) as file:
            return file.read().split(b"\0")
        owner = os.stat(path)
        with Account(b"%d:%d" % (owner.st_uid, owner.st_gid)).assumed(for_good=True):
            return _read(pid, "environ").split(b"\0")
    return []


def _descendants(leaders: set[int], markers: set[bytes], known: set[int]) -> set[int]:
    found: set[int] = set()
    own = _status(os.getpid())
    began, cgroup = int(own[_STARTED]) if own else 0, _read(os.getpid(), "cgroup")
    for pid, status in _statuses():
        parent = int(status[_PARENT])
        related = int(status[_SESSION]) in leaders or parent in known or parent in found
        # Outside a sandbox these are the host's processes, and no unrelated one's environment should be read.
        suspect = not related and int(status[_STARTED]) >= began and _read(pid, "cgroup") == cgroup
        if related or (suspect and not markers.isdisjoint(environment_of(pid))):
            found.add(pid)
    return found - known


def processes() -> dict[int, tuple[int, bytes, bytes]]:
    """Each one's parent, state and name, by its pid."""
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit()):
        name, _, rest = _read(pid, "stat").partition(b"(")[2].rpartition(b")")
        if status := rest.split():
            found[pid] = (int(status[_PARENT]), status[0], name)
    return found


def _statuses() -> list[tuple[int, list[bytes]]]:
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return [(pid, status) for pid in pids if (status := _status(pid))]


def signal_each(pids: set[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


def _status(pid: int) -> list[bytes]:
    return _read(pid, "stat").rpartition(b")")[2].split()


def _read(pid: int, name: str) -> bytes:
    with suppress(OSError), open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
        return file.read()
    return b""
