"""Silences the deleted epoll entries in a checkpoint by gVisor's release of 2024.

That release leaves stale links between the entries of an epoll instance, so it saves some that were deleted, and a
restore reports events on them for ever. ZeroMQ crashes at that, and Node, uvicorn and Redis spin. Later releases
give a deleted entry the event mask 0, which a restore passes over. This does the same to the file.
"""

import logging
import mmap
import re
from collections.abc import Iterator
from pathlib import Path

from berth.agent.runtimes.gvisor.checkpoint import state_file
from berth.agent.runtimes.gvisor.checkpoint.state_file import MORE, StateFile, Tag

_ENTRY, _KEY = b"pkg/sentry/vfs.epollInterest", b"pkg/sentry/vfs.epollInterestKey"
_ENTRY_FIELDS, _KEY_FIELDS = 8, 2

logger = logging.getLogger(__name__)


def silence_deleted_entries(checkpoint: Path) -> None:
    """A file that is not understood is left as it is."""
    with (checkpoint / state_file.NAME).open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        try:
            masks = _masks_of_deleted_entries(state := StateFile(data))
        except state_file.NOT_UNDERSTOOD as error:
            logger.warning("Snapshot %s may hold deleted epoll entries: %s", checkpoint.name, error)
            return
        for mask in masks:  # Zero, written in as many bytes as the mask had.
            padding = (mask.stop - mask.start) // len(state.encode(0)) - 1
            data[mask] = state.frame(bytes([MORE])) * padding + state.encode(0)


def _masks_of_deleted_entries(state: StateFile) -> list[slice]:
    if _ENTRY not in state.types:
        return []
    registered, masks = set(_registered_entries(state)), dict(_entries(state))
    if not registered <= masks.keys():
        raise ValueError("An entry is missing.")
    return [mask for number, mask in masks.items() if mask and number not in registered]


def _registered_entries(state: StateFile) -> Iterator[int]:
    """Each epoll instance has a map from keys to its entries. Only a map's first key and value have tags."""
    before_a_byte = state.encode(0)[:-1]
    count = b"(?:%b[\x80-\xff]){,9}%b[\0-\x7f]" % (before_a_byte, before_a_byte)
    first_key = state.encode(Tag.STRUCT, state.types[_KEY].number, Tag.FIELDS, _KEY_FIELDS, Tag.REF)
    for reader in state.readers_at(re.escape(state.encode(Tag.MAP)) + count + re.escape(first_key)):
        reader.uint()
        for index in range(reader.uint()):
            reader.value(Tag.STRUCT if index else None)
            if index == 0 and reader.uint() != Tag.REF:
                raise ValueError("An instance has something other than entries.")
            yield reader.pointer()


def _entries(state: StateFile) -> Iterator[tuple[int, slice | None]]:
    """The number of each, which is that of its waiter's listener, and where its mask lies, unless that is 0."""
    head = state.encode(Tag.STRUCT, state.types[_ENTRY].number, Tag.FIELDS, _ENTRY_FIELDS)
    for reader in state.readers_at(re.escape(head)):
        match reader.value():
            case [_epoll, _key, [_links, int(listener), _events], slice() | None as mask, *_]:
                yield listener, mask
            case _:
                raise ValueError("An entry has unknown fields.")
