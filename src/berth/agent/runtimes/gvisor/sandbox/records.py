"""Where sandboxes are kept, and what Berth and runsc write down about each."""

from pathlib import Path

from msgspec import Struct

from berth.agent.linux.cgroups import Cgroup
from berth.agent.linux.disk import read_record
from berth.agent.linux.processes import Identity, Process
from berth.agent.runtimes.base import Site
from berth.model.spec.tasks import RuntimeName


class Record(Struct, frozen=True, kw_only=True):
    cgroup: Cgroup
    runsc_version: str = ""
    image_digest: str = ""
    other_images: dict[str, str] = {}
    """The digests for its init programs and companions, by their keys."""
    pinned: bool = False
    """Its cgroup then has two parts, so that runsc's commands stay off the task's cores."""


class _Waited(Struct, rename="camel"):
    """What `runsc wait` prints."""

    exit_status: int


class State(Struct, rename="camel"):
    """What runsc records of a container."""

    gofer_pid: int = 0
    status: str = ""


def sandboxes_folder(site: Site) -> Path:
    return site.folder / RuntimeName.GVISOR / "sandboxes"


def name_prefix(site: Site) -> str:
    return f"berth-{site.installation}-gvisor-"


def state_of(folder: Path, container: str) -> State:
    # A pattern with the name in it would be compiled and cached anew for every sandbox.
    paths = (path for path in (folder / "state").glob("*.state") if path.name.startswith(container))
    states = (read_record(path, State) for path in paths)
    return next(filter(None, states), State())


def waited_code(path: Path) -> int | None:
    waited = read_record(path, _Waited)
    return waited.exit_status if waited else None


def process_in(cgroup: Cgroup, pid: int) -> Process | None:
    """None if it has gone, and its pid may be a stranger's."""
    identity = Identity.of(pid)
    return Process.find(identity) if identity and pid in cgroup.pids() else None
