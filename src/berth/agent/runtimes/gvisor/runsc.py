"""The `runsc` program: which one to use, with what flags, and keeping those that old snapshots need."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Set
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from berth.agent.linux.disk import names_in
from berth.agent.linux.spawn import SYSTEM_PATH
from berth.files import sync
from berth.finishing import in_thread
from berth.model.errors import BerthError

OLDEST_RELEASE = "20240729"
MACHINE_WIDE = Path("/usr/local/lib/berth/runsc")
SETUP = "Run `berth setup` as root."

_ANSWER_TIMEOUT_S = 20

# runsc runs in the sandbox's folder. By this name its control socket has a short path, wherever that is.
_FLAGS = (
    "--root=/proc/self/cwd/state",
    "--platform=systrap",
    "--network=sandbox",
    "--overlay2=root:memory",
    "--ignore-cgroups",
)
_FLAGS_IF_KNOWN = {
    "net-disconnect-ok": "true",
    # Or a restored program would keep connections whose other ends are long gone, and wait on them for ever.
    "allow-live-tcp-migration": "false",
    # A snapshot is only ever restored under its own task. But the spec is written anew, and may rightly differ in
    # what no running program reads again: the path of Berth's Python, an expanded variable, a user's groups.
    "restore-spec-validation": "ignore",
    # The default pins a namespace with a mount in the state folder, for later sandboxes. None shares that folder.
    "gofer-network-namespace": "new",
}

logger = logging.getLogger(__name__)


class UnsuitableRunsc(BerthError):
    def __init__(self, problem: str, mend: str = SETUP) -> None:
        super().__init__(f"{problem} {mend}")
        self.problem = problem
        self.mend = mend


@dataclass(frozen=True)
class Runsc:
    path: Path
    version: str
    flags: tuple[str, ...]

    @property
    def command(self) -> tuple[str, ...]:
        return (str(self.path), *self.flags)

    @property
    def saves_open_connections(self) -> bool:
        """Whether a checkpoint leaves connections as they are, and only a restore resets them.

        Older releases reset them while they write the state, and so save epoll's ready list half changed.
        """
        return self._is_at_least("20260216")

    @property
    def restores_epoll_soundly(self) -> bool:
        """Older releases also save epoll entries that were deleted, and fire them after a restore."""
        return self._is_at_least("20260330")

    def _is_at_least(self, release: str) -> bool:
        """A build that names no release is taken for a new one."""
        date = re.search(r"20\d{6}", self.version)
        return not date or date[0] >= release


def installed_path() -> Path:
    """Where `berth setup` puts runsc for this user."""
    if os.geteuid() == 0:
        return MACHINE_WIDE
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "berth/runsc"


def find_runsc() -> Runsc:
    """The one that `BERTH_RUNSC` names, else the installed one, else the one on PATH."""
    if named := os.environ.get("BERTH_RUNSC"):
        try:
            return describe(Path(shutil.which(named) or named).absolute())
        except UnsuitableRunsc as error:
            raise UnsuitableRunsc(error.problem, "Name another in BERTH_RUNSC, or unset it.") from error
    for candidate in (installed_path(), MACHINE_WIDE, "runsc"):
        if path := shutil.which(candidate):
            return describe(Path(path).absolute())
    raise UnsuitableRunsc("gVisor's runsc is not installed.")


def describe(path: Path) -> Runsc:
    """Ask a runsc what it is, once for as long as the file stays the same."""
    try:
        status = path.stat()
        return _describe(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnsuitableRunsc(f"{path} cannot be run: {getattr(error, 'strerror', error)}.") from error


@lru_cache(maxsize=32)
def _describe(path: Path, _edition: tuple[int, ...]) -> Runsc:
    answer = _ask(path, "--version")
    if not (match := re.search(r"^runsc version (\w[\w.~+-]*)", answer, re.MULTILINE)):
        said = " ".join(answer.split())[:200]
        raise UnsuitableRunsc(f'{path} does not give a runsc version: it says "{said}".')
    release = re.search(r"20\d{6}", match[1])
    if release and release[0] < OLDEST_RELEASE:
        raise UnsuitableRunsc(
            f"{path} is release {release[0]}, which cannot checkpoint a program that has a socket open. "
            f"Berth needs {OLDEST_RELEASE} or newer."
        )
    known = re.findall(r"^ +-([\w-]+)", _ask(path, "flags"), re.MULTILINE)
    flags = (f"--{flag}={value}" for flag, value in _FLAGS_IF_KNOWN.items() if flag in known)
    return Runsc(path, match[1], (*_FLAGS, *flags))


def _ask(path: Path, question: str) -> str:
    answer = subprocess.run(
        [path, question],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        env={"PATH": SYSTEM_PATH},
        timeout=_ANSWER_TIMEOUT_S,
    )
    return (answer.stdout + answer.stderr).decode(errors="replace")


class Releases:
    """The configured runsc, and copies of earlier ones: only the release that wrote a snapshot can read it."""

    def __init__(self, configured: Path, folder: Path) -> None:
        self._configured = configured
        self._folder = folder
        self._tried: set[str] = set()

    def current(self) -> Runsc:
        return describe(self._configured)

    def matching(self, version: str) -> Runsc | None:
        for path in (self._configured, self._folder / version):
            with suppress(UnsuitableRunsc):
                if version in ("", (runsc := describe(path)).version):
                    return runsc
        return None

    async def keep(self, version: str, sandbox_pid: int) -> None:
        """Copy the program that a sandbox runs. The configured file may be a mere wrapper around it."""
        if version in self._tried or (self._folder / version).exists():
            return
        self._tried.add(version)
        try:
            await in_thread(lambda: self._copy(Path(f"/proc/{sandbox_pid}/exe"), version))
        except OSError as error:
            self._tried.discard(version)
            logger.warning("runsc %s was not kept, so its snapshots need it installed: %s", version, error)

    def retain(self, versions: Set[str]) -> None:
        with suppress(UnsuitableRunsc):
            versions = versions | {self.current().version}
        for name in names_in(self._folder):
            if name.removesuffix(".draft") not in versions:
                (self._folder / name).unlink(missing_ok=True)
                self._tried.discard(name)

    def _copy(self, program: Path, version: str) -> None:
        self._folder.mkdir(exist_ok=True)
        draft = self._folder / f"{version}.draft"
        try:
            shutil.copyfile(program, draft)
            draft.chmod(0o755)
            sync(draft)
            draft.replace(self._folder / version)
        finally:
            draft.unlink(missing_ok=True)
