"""What all that touches the host shares: where the node keeps its files, and how a failure is reported."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct

from berth.model.api.status import Reason


class NodeHome(Struct, frozen=True):
    installation: str
    """Eight hex digits that mark each cgroup, link and namespace as this installation's."""
    folder: Path
    """Holds `logs` and `snapshots`. A runtime keeps the rest in a folder named after itself."""

    @property
    def logs(self) -> Path:
        return self.folder / "logs"

    @property
    def snapshots(self) -> Path:
        return self.folder / "snapshots"

    def log(self, attempt: str) -> Path:
        """The task's stdout and stderr, opened for appending. It outlives `Runtime.destroy`."""
        return self.logs / f"{attempt}.log"


class HostError(Exception):
    """A host action failed. The reason says whose fault it was, and the message is for the user."""

    def __init__(self, message: str, reason: Reason = Reason.HOST_ERROR) -> None:
        super().__init__(message)
        self.reason = reason


class TaskFault(HostError):
    """The task cannot start as it is written."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Reason.START_FAILED)


class NotStarted(TaskFault):
    """The task's log says why. The executor adds that to the message, since it knows whether that is safe to show."""


@contextmanager
def host_action(what: str) -> Iterator[None]:
    """Turn whatever the operating system refuses into a `HostError` that says what was being done."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        raise HostError(f"Could not {what}: {error.strerror or error}{where}.") from error
