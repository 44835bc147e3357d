"""What a task means on every runtime: its command, its limits, its exit code, and how its failures read."""

import base64
import errno
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from contextlib import contextmanager
from pathlib import Path

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.cgroup_tree import CgroupTree
from berth.agent.linux.cgroups import Limits
from berth.agent.linux.delegation import mend
from berth.agent.linux.groups import Group, finish_freezing, poll_until
from berth.agent.linux.spawn import SYSTEM_PATH
from berth.model.api.status import Reason
from berth.model.api.streams import KEY_VARIABLE
from berth.model.attempts import Launch, Snapshot
from berth.model.names import variable_prefix
from berth.model.quantities import CPU, MEMORY, amounts
from berth.model.spec.tasks import Mount, Task
from berth.model.timeouts import stretched
from berth.snapshots.local import Damaged

ACTOR_FILE_VARIABLE = "BERTH_ACTOR_FILE"
ALARMS_FILE = "alarms"
"""Beside the file that has an actor's name. It holds the URL at which the actor sets its own alarms."""

_FREEZE_TIMEOUT_S = stretched(10)
_BAD_PATH = (errno.EEXIST, errno.EISDIR, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP)
_OWN_ADDRESS = re.compile(r"(?<![^/,])(127\.0\.0\.1|localhost)(?![^:/,])")
_REFERENCE = re.compile(r"\$(\$?)\(([A-Za-z_][A-Za-z0-9_.-]*)\)")


def host_path() -> str:
    """A plain PATH, on which `python3` is Berth's own."""
    python = Path(sys.executable).parent
    return f"{python.resolve()}:{SYSTEM_PATH}"


def expand(command: Sequence[str], environment: Mapping[str, str]) -> list[str]:
    """Replace `$(VAR)` where VAR is known, and `$$(VAR)` with `$(VAR)`. All else is left for the program."""

    def replacement(match: re.Match[str]) -> str:
        return match[0][1:] if match[1] else environment.get(match[2], match[0])

    return [_REFERENCE.sub(replacement, word) for word in command]


def secret_names(launch: Launch) -> frozenset[str]:
    return frozenset((*launch.secrets.env, "BERTH_TOKEN", KEY_VARIABLE))


def expandable(environment: Mapping[str, str], secrets: Set[str]) -> dict[str, str]:
    """The variables that `$(VAR)` may stand for. Any user of the host can read a command line."""
    return {name: value for name, value in environment.items() if name not in secrets}


def chosen_port(task: Task) -> int | None:
    """The port that the task's own `PORT` names, if it has one."""
    text = task.env.get("PORT", "")
    return int(text) if re.fullmatch(r"[0-9]{1,5}", text) and 0 < int(text) < 65536 else None


def addresses_through(gateway: str, launch: Launch) -> dict[str, str]:
    """The variables that name the node's loopback, as they must read in a network where that is `gateway`."""
    names = [f"{variable_prefix(key.name)}_{part}" for key in launch.after for part in ("HOST", "ADDR")]
    given = {name: launch.task.env.get(name, "") for name in (*names, "BERTH_SERVER")}
    return {name: _OWN_ADDRESS.sub(gateway, text) for name, text in given.items() if _OWN_ADDRESS.search(text)}


def limits_of(task: Task) -> Limits:
    wanted = amounts(task.resources | ({MEMORY: task.memory_limit} if task.memory_limit else {})) | task.ceilings
    return Limits(memory_bytes=wanted.get(MEMORY), cpu_millis=None if task.cpu_pools else wanted.get(CPU))


def require_limits(tree: CgroupTree, task: Task) -> None:
    """A sandbox or a container does not run without the limits that it asks for."""
    if lacking := [name for name in limits_of(task).controllers if name not in tree.parent.paths]:
        raise HostError(f"This node cannot enforce the task's limit on {' and '.join(lacking)}. {mend(lacking[0])}")


@contextmanager
def placing(name: str) -> Iterator[None]:
    """Blame the task, not the host, for one of its `files` that cannot be where it says."""
    try:
        yield
    except OSError as error:
        if error.errno not in _BAD_PATH:
            raise
        raise TaskFault(f'"{name}" cannot be created: {error.strerror}. Choose another path.') from error


@contextmanager
def passing_arguments() -> Iterator[None]:
    """Blame the task for a command or an environment that no program can be given."""
    try:
        yield
    except (OSError, ValueError) as error:
        if isinstance(error, OSError) and error.errno != errno.E2BIG:
            raise
        why = error.strerror if isinstance(error, OSError) else error
        raise TaskFault(f"The task's command and environment cannot be passed to a program: {why}.") from error


def files_of(task: Task) -> dict[str, str | bytes]:
    return {**task.files, **{name: base64.b64decode(text) for name, text in task.binary_files.items()}}


def write_task_file(path: Path, contents: str | bytes, *, private: bool = False) -> None:
    data = contents.encode() if isinstance(contents, str) else contents
    path.write_bytes(data)
    path.chmod((0o755 if data.startswith((b"#!", b"\x7fELF")) else 0o644) & (0o700 if private else 0o777))


def check_mount(mount: Mount) -> None:
    if not (Path(mount.host).is_absolute() and Path(mount.host).exists()):
        message = f'"{mount.host}" cannot be mounted: this node has no such path. Create it, or choose another node.'
        raise TaskFault(message)


async def await_frozen(group: Group, noun: str) -> None:
    if not await poll_until(lambda: finish_freezing(group), _FREEZE_TIMEOUT_S):
        raise HostError(f"Could not write the snapshot: the {noun} would not hold still.")


def check_runtime(snapshot: Snapshot, runtime: str) -> None:
    if snapshot.needs.runtime != runtime:
        raise unfit(snapshot, f"it was taken on the {snapshot.needs.runtime} runtime, not on {runtime}")


def unfit(snapshot: Snapshot, why: str) -> HostError:
    return HostError(f"Snapshot {snapshot.id} does not suit this node: {why}.", Reason.SNAPSHOT_UNFIT)


@contextmanager
def reading(snapshot: Snapshot) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        message = f"Snapshot {snapshot.id} cannot be restored: {error}."
        raise HostError(message, Reason.RESTORE_FAILED) from error
