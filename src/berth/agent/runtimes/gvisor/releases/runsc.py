"""The `runsc` program: which one to use, with what flags, and keeping those that old snapshots need."""

import logging
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Set
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from berth.agent.linux.disk import names_in
from berth.agent.linux.spawn import run_blocking
from berth.model.errors import BerthError
from berth.model.releases import release_of
from berth.model.timeouts import stretched
from berth.system.cancellation import in_thread
from berth.system.files import sync

OLDEST_RELEASE = "20240729"
PINNED_RELEASE = "20260817.0"
"""What `berth setup` installs."""
MACHINE_WIDE = Path("/usr/local/lib/berth")
SIDECARS = "gvisor-bin"
"""The folder beside runsc in which newer releases have their other programs, the kernel among them."""
DRAFT = ".draft"
"""Ends the name of a folder that is not a whole release."""
SETUP = "Run `berth setup` as root."

_ANSWER_TIMEOUT_S = stretched(20)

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


class Runsc(Struct, frozen=True):
    path: Path
    version: str
    flags: tuple[str, ...]

    @property
    def command(self) -> tuple[str, ...]:
        return (str(self.path), *self.flags)

    @property
    def is_script(self) -> bool:
        with self.path.open("rb") as file:
            return file.read(2) == b"#!"

    @property
    def release(self) -> str:
        return release_of(self.version)

    @property
    def date(self) -> str | None:
        """That of its release, as in 20240729. A build from source may name none."""
        return match[0] if (match := re.search(r"20\d{6}", self.version)) else None

    def is_at_least(self, date: str) -> bool:
        return self.date is None or self.date >= date

    @property
    def saves_open_connections(self) -> bool:
        """Whether a checkpoint leaves connections as they are, and only a restore resets them.

        Older releases reset them while they write the state, and so save epoll's ready list half changed.
        """
        return self.is_at_least("20260216")

    @property
    def restores_epoll_soundly(self) -> bool:
        """Older releases also save epoll entries that were deleted, and fire them after a restore."""
        return self.is_at_least("20260330")

    @property
    def restores_in_background(self) -> bool:
        """Whether it takes `restore --background`, with which a program runs while its memory is still being read."""
        return self.is_at_least("20240930")

    @property
    def can_size_root(self) -> bool:
        """Whether it takes `size=N` in `--overlay2`."""
        return self.is_at_least("20250611")


def install_folder() -> Path:
    """Where `berth setup` puts releases for this user, each in a folder that is named for its version."""
    if os.geteuid() == 0 or os.environ.get("BERTH_LIB_DIR"):
        return _machine_wide_folder()
    return Path(os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share") / "berth/gvisor"


def _machine_wide_folder() -> Path:
    return Path(os.environ.get("BERTH_LIB_DIR") or MACHINE_WIDE).resolve() / "gvisor"


def _installed_paths() -> list[Path]:
    paths: list[Path] = []
    for folder in dict.fromkeys((install_folder(), _machine_wide_folder())):
        with suppress(PermissionError, NotADirectoryError):  # As with another user's HOME.
            # Berth 0.1.0 installed one bare file, which snapshots and running sandboxes may still need.
            paths += filter(Path.exists, (*_programs_in(folder), folder.with_name("runsc")))
    return paths


def installed() -> list[Runsc]:
    """All that `berth setup` has installed for this user or for the machine, the newest first."""
    return sorted(_usable(_installed_paths()), key=lambda runsc: (runsc.date or "", runsc.release), reverse=True)


def find_runsc() -> Runsc:
    """The one that `BERTH_RUNSC` names, else the newest that is installed, else the one on PATH."""
    if named := os.environ.get("BERTH_RUNSC"):
        try:
            return describe(Path(shutil.which(named) or named).absolute())
        except UnsuitableRunsc as error:
            raise UnsuitableRunsc(error.problem, "Name another in BERTH_RUNSC, or unset it.") from error
    if releases := installed():
        return releases[0]
    if path := shutil.which("runsc") or next(iter(_installed_paths()), None):  # The latter only to say what it lacks.
        return describe(Path(path).absolute())
    raise UnsuitableRunsc("gVisor's runsc is not installed.")


def _programs_in(folder: Path) -> list[Path]:
    """A release is a folder, or a bare file if Berth 0.1.0 kept it."""
    releases = (folder / name for name in sorted(names_in(folder)) if not name.endswith(DRAFT))
    return [release / "runsc" if release.is_dir() else release for release in releases]


def _usable(paths: Iterable[Path]) -> Iterator[Runsc]:
    for path in paths:
        with suppress(UnsuitableRunsc):
            yield describe(path)


def publish(draft: Path, release: Path) -> None:
    """Put a whole release in its place, so that a power cut leaves all of it or none."""
    for path in (*draft.rglob("*"), draft):
        path.chmod(0o755)  # runsc runs its programs as nobody.
        sync(path)
    remove(release)
    draft.rename(release)
    sync(release.parent)


def remove(release: Path) -> None:
    if release.is_dir():
        # Half of it must never be taken for the whole.
        if not release.name.endswith(DRAFT):
            remove(aside := release.with_name(f"{release.name}.old{DRAFT}"))
            release = release.rename(aside)
        shutil.rmtree(release)
    else:
        release.unlink(missing_ok=True)


def describe(path: Path) -> Runsc:
    """Ask a runsc what it is, once for as long as the file stays the same."""
    try:
        status = path.stat()
        return _describe(path, (status.st_ino, status.st_size, status.st_ctime_ns))
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UnsuitableRunsc(f"{path} cannot be run: {getattr(error, 'strerror', error)}.") from error


@lru_cache(maxsize=32)
def _describe(path: Path, _file_identity: tuple[int, ...]) -> Runsc:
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
    answer = run_blocking(path, question, timeout_s=_ANSWER_TIMEOUT_S)
    return answer.stdout + answer.stderr


class Releases:
    """The configured runsc, and copies of earlier ones: only the release that wrote a snapshot can read it."""

    def __init__(self, configured: Path, folder: Path) -> None:
        self._configured = configured
        self._folder = folder
        self._tried: set[str] = set()

    def current(self) -> Runsc:
        return describe(self._configured)

    def available(self) -> Iterator[Runsc]:
        yield from _usable([self._configured])
        yield from installed()
        yield from _usable(_programs_in(self._folder))

    def matching(self, version: str) -> Runsc | None:
        return next((runsc for runsc in self.available() if release_of(version) in ("", runsc.release)), None)

    async def keep(self, version: str, sandbox_pid: int) -> None:
        """Copy the release that a sandbox runs. The configured file may be a mere wrapper around it."""
        if version in self._tried or (self._folder / version / "runsc").exists():
            return
        self._tried.add(version)
        try:
            await in_thread(lambda: self._copy(Path(f"/proc/{sandbox_pid}/exe"), version))
        except OSError as error:
            self._tried.discard(version)
            logger.warning("runsc %s was not kept, so its snapshots need it installed: %s", version, error)

    def retain(self, versions: Set[str]) -> None:
        wanted = {*map(release_of, versions), *(runsc.release for runsc in _usable([self._configured]))}
        for name in names_in(self._folder):
            if release_of(name.removesuffix(DRAFT)) not in wanted:
                remove(self._folder / name)
                self._tried.discard(name)

    def _copy(self, kernel: Path, version: str) -> None:
        files, kept = _files_of(kernel, [runsc.path.resolve() for runsc in self.available()]), self._folder / version
        if any(path.is_relative_to(self._folder) for path in files.values()):
            return
        if kept.is_file() and len(files) == 1:
            return  # Berth 0.1.0 kept it whole. Of a release with sidecars, it kept the kernel alone.
        remove(draft := self._folder / f"{version}{DRAFT}")
        try:
            for name, source in files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                # What Berth has installed is never written to, unlike a file of the user's.
                if source.is_relative_to(install_folder()):
                    with suppress(OSError):  # It may be on another file system.
                        (draft / name).hardlink_to(source)
                if not (draft / name).exists():
                    shutil.copyfile(source, draft / name)
            publish(draft, kept)
        finally:
            remove(draft)


def _files_of(kernel: Path, programs: list[Path]) -> dict[Path, Path]:
    """The files of the release whose kernel a process runs, by their names within it. `kernel` is its `exe`."""
    seen_as = kernel.readlink()
    is_sidecar = seen_as.parent.name == SIDECARS
    for program in (*programs, seen_as.parent.with_name("runsc") if is_sidecar else seen_as):
        sidecars = [path for path in program.with_name(SIDECARS).glob("*") if path.is_file()]
        if program.exists() and any(map(kernel.samefile, (program, *sidecars))):
            return {Path("runsc"): program} | {Path(SIDECARS, path.name): path for path in sidecars}
    if is_sidecar:
        raise FileNotFoundError(f"the runsc that belongs to {seen_as} was not found")
    return {Path("runsc"): kernel}
