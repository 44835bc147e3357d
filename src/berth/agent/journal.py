"""The agent's journal: who this node is, whose orders it follows, and a file for each attempt.

An entry is written before its attempt touches the host. It is not synced: it has to outlive the agent, and a
power cut ends the tasks too. Only a fixed-node service's is, since it is started again from its entry.
What a lost or damaged entry leaves behind is found by name and removed.
"""

import logging
import os
import secrets
from pathlib import Path
from typing import TypeVar

import msgspec

from berth.agent.machine.entries import Entry, Membership
from berth.model.attempts import Phase
from berth.model.cpus import CpuLayout
from berth.model.errors import BerthError, Invalid
from berth.system.files import replace_file

log = logging.getLogger(__name__)

T = TypeVar("T")

FORMAT = 1
_MEMBERSHIP_BYTES = 256
_PAGE_BYTES = 4096


class NodeIdentity(msgspec.Struct, frozen=True):
    format: int
    name: str
    installation: str


class Journal:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._entries = folder / "journal"
        self._remembered = Membership()

    def identity(self) -> NodeIdentity | None:
        identity = _read(self._folder / "node.json", NodeIdentity, "Put it back from a backup.")
        if identity and identity.format > FORMAT:
            raise BerthError(f"{self._folder} was written by a newer Berth (format {identity.format}). Upgrade Berth.")
        return identity

    def open(self, name: str) -> NodeIdentity:
        for folder in (self._folder, self._entries):
            folder.mkdir(mode=0o700, exist_ok=True)
        for draft in self._entries.glob(".*"):
            draft.unlink()
        if (identity := self.identity()) is None:
            identity = NodeIdentity(FORMAT, name, secrets.token_hex(4))
            replace_file(self._folder / "node.json", msgspec.json.encode(identity), durable=True)
        if identity.name.lower() != name.lower():
            raise Invalid(
                f'{self._folder.parent} holds the tasks and snapshots of node "{identity.name}", not of "{name}". '
                "Keep that name, or set BERTH_DATA_DIR to another folder."
            )
        return identity

    def rename(self, name: str) -> None:
        """Only for a node that belongs to no cluster, such as one whose name was refused."""
        if (identity := self.identity()) and identity.name != name:
            renamed = NodeIdentity(identity.format, name, identity.installation)
            replace_file(self._folder / "node.json", msgspec.json.encode(renamed), durable=True)

    def membership(self) -> Membership:
        advice = "Remove it if this node's server is the right one."
        self._remembered = _read(self._folder / "membership.json", Membership, advice) or Membership()
        return self._remembered

    def remember(self, membership: Membership) -> None:
        path, data = self._folder / "membership.json", msgspec.json.encode(membership).ljust(_MEMBERSHIP_BYTES)
        # In place and at a fixed size if it can be, since this is on the wake path and must work on a full disk.
        if membership.cluster != self._remembered.cluster or not _overwrite(path, data):
            replace_file(path, data, durable=True)
        self._remembered = membership

    def layout(self) -> CpuLayout | None:
        """None if the record is lost, so that only the server can tell."""
        try:
            return msgspec.json.decode((self._folder / "cpus.json").read_bytes(), type=CpuLayout)
        except (FileNotFoundError, msgspec.DecodeError) as error:
            if self._remembered.cluster:
                log.warning("The record of CPU pools is lost (%s). No task starts until the server is back.", error)
            return None

    def record_layout(self, layout: CpuLayout) -> None:
        path, data = self._folder / "cpus.json", msgspec.json.encode(layout)
        if not _overwrite(path, data):
            replace_file(path, data, durable=True)

    def entries(self) -> list[Entry]:
        found = []
        for path in sorted(self._entries.glob("*.json")):
            try:
                found.append(msgspec.json.decode(path.read_bytes(), type=Entry))
            except msgspec.DecodeError as error:
                log.warning("The journal entry %s is damaged (%s), so its attempt will be removed", path, error)
                found.append(Entry(attempt=path.stem))
        return found

    def has_live_entries(self) -> bool:
        return any(entry.phase is not Phase.ENDED for entry in self.entries())

    def holds(self, attempt: str) -> bool:
        return self._path(attempt).exists()

    def record(self, entry: Entry) -> None:
        pinned = bool(entry.launch and entry.launch.fixed_to_node)
        path, data = self._path(entry.attempt), msgspec.json.encode(entry)
        if pinned or not _overwrite(path, data):
            replace_file(path, data, durable=pinned)

    def forget(self, attempt: str) -> None:
        self._path(attempt).unlink(missing_ok=True)

    def _path(self, attempt: str) -> Path:
        return self._entries / f"{attempt}.json"


def _read(path: Path, shape: type[T], advice: str) -> T | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=shape)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise BerthError(f"{path} is damaged ({error}). {advice}") from None


def _overwrite(path: Path, data: bytes) -> bool:
    """Change a file in place, if old and new fit in one page: such a write is atomic even if the agent is killed.

    A rename over the old file would make ext4 start writing the new one to disk, while the event loop waits.
    """
    try:
        descriptor = os.open(path, os.O_WRONLY)
    except FileNotFoundError:
        return False
    try:
        padded = data.ljust(os.fstat(descriptor).st_size)
        return len(padded) <= _PAGE_BYTES and os.write(descriptor, padded) == len(padded)
    finally:
        os.close(descriptor)
