"""Has a restore kill every process but the first, before any of them takes a step.

gVisor does that to those that `runsc exec` started, which it knows by a field of each task. This sets it for the rest.
"""

import logging
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from berth.agent.runtimes.gvisor.checkpoint import state_file
from berth.agent.runtimes.gvisor.checkpoint.state_file import StateFile, Tag

_TASK, _NODE = b"pkg/sentry/kernel.Task", b"pkg/sentry/kernel.taskNode"
_BY_EXEC = (Tag.INT, 2)
"""`OriginExec`, which is 1. A signed number is written doubled."""

logger = logging.getLogger(__name__)


def write_checkpoint(checkpoint: Path, target: Path) -> None:
    """Make a folder to restore in its place. A state that is not understood is left as it is. It blocks."""
    target.mkdir()
    for path in checkpoint.iterdir():
        if path.name != state_file.NAME:
            (target / path.name).symlink_to(path)
    with (
        (checkpoint / state_file.NAME).open("rb") as file,
        mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data,
        (target / state_file.NAME).open("wb") as out,
    ):
        try:
            origins, position = list(_origins_of_children(state := StateFile(data))), 0
        except state_file.NOT_UNDERSTOOD as error:
            logger.warning("The processes in snapshot %s will run until they are killed: %s", checkpoint.name, error)
            origins, position = [], 0
        for origin in origins:
            out.write(data[position : origin.start] + state.encode(*_BY_EXEC))
            position = origin.stop
        out.write(data[position:])


def _origins_of_children(state: StateFile) -> Iterator[slice]:
    task, node = state.types[_TASK], state.types[_NODE]
    head = state.encode(Tag.STRUCT, task.number, Tag.FIELDS, len(task.fields))
    for reader in state.readers_at(re.escape(head + state.encode(Tag.STRUCT, node.number))):
        reader.position += len(head)
        its_node, *_ = [reader.value() for _ in range(task.fields.index(b"Origin"))]
        start = reader.position
        reader.value()
        match its_node:
            case list() if dict(zip(node.fields, its_node, strict=True))[b"parent"]:
                yield slice(start, reader.position)
