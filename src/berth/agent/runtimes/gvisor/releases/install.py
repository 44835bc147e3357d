"""How `berth setup` installs a release of gVisor.

Each release gets a folder of its own and none is replaced, so sandboxes and snapshots keep what they need.
"""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from berth.agent.runtimes.gvisor.releases import apt, downloads, trial
from berth.agent.runtimes.gvisor.releases.runsc import (
    DRAFT,
    PINNED_RELEASE,
    Runsc,
    describe,
    install_folder,
    installed,
    publish,
    remove,
)
from berth.model.errors import BerthError

Say = Callable[[str], None]
Fetch = Callable[[Path, Path], None]
"""Given a scratch folder, fills the other folder with a release."""


def install_runsc(say: Say, site: str = downloads.SITE) -> Runsc:
    """The pinned release, or failing that the best that can be had. A later call tries for the pinned one again."""
    try:
        return install_release(PINNED_RELEASE, say, site)
    except BerthError as error:
        if releases := installed():
            say(f"{error.message} The installed runsc {releases[0].version} stays in use.")
            return releases[0]
        if not (mirror := apt.debian_mirror()):
            mend = "Try again, name a mirror with --from, or name a runsc of your own in BERTH_RUNSC."
            raise BerthError(f"{error.message} {mend}") from error
        say(error.message)
    return _from_debian(mirror, say)


def install_release(number: str, say: Say, site: str = downloads.SITE) -> Runsc:
    """Install for the whole machine as root, and otherwise for this user. `number` is as in 20240729.0."""
    if runsc := next((each for each in installed() if each.release == f"release-{number}"), None):
        say(f"runsc {runsc.version} is already installed at {runsc.path}.")
        return runsc
    say(f"Downloading gVisor {number} from {site}.")
    try:
        return _install(number, partial(downloads.fetch_release, site, number), say)
    except BerthError as error:
        if number != apt.DEBIAN_RELEASE or not (mirror := apt.debian_mirror()):
            raise
        say(error.message)
    return _from_debian(mirror, say)


def _from_debian(mirror: str, say: Say) -> Runsc:
    say(f"Downloading gVisor {apt.DEBIAN_RELEASE} from Debian's archive ({apt.DEBIAN_SUITE}).")
    return _install(apt.DEBIAN_RELEASE, partial(apt.fetch_runsc, mirror), say)


def _install(number: str, fetch: Fetch, say: Say) -> Runsc:
    folder = install_folder()
    try:
        with _scratch_in(folder) as scratch:
            (draft := scratch / "release").mkdir()
            fetch(scratch, draft)
            for path in draft.rglob("*"):
                path.chmod(0o755)
            runsc = describe(draft / "runsc")
            if runsc.release != f"release-{number}":
                raise BerthError(f"What was downloaded as gVisor {number} is runsc {runsc.version}.")
            if trial.can_try():
                trial.try_out(runsc)
                say("It has booted, checkpointed and restored a sandbox.")
            else:
                say("It has not been tried: that needs root, with the right to make namespaces.")
            publish(draft, folder / runsc.version)
    except OSError as error:
        raise BerthError(f"gVisor {number} could not be installed in {folder}: {error}.") from error
    runsc = describe(folder / runsc.version / "runsc")
    say(f"Installed runsc {runsc.version} at {runsc.path}.")
    return runsc


@contextmanager
def _scratch_in(folder: Path) -> Iterator[Path]:
    """One installation at a time has it, and clears what one that was killed has left."""
    for each in (folder.parent, folder):
        each.mkdir(parents=True, exist_ok=True)
        each.chmod(0o755)
    with ExitStack() as stack:
        stack.callback(os.close, lock := os.open(folder, os.O_RDONLY))
        fcntl.flock(lock, fcntl.LOCK_EX)
        remove(scratch := folder / f"download{DRAFT}")
        scratch.mkdir()
        stack.callback(remove, scratch)
        yield scratch
