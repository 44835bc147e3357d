"""The one gateway of all the containers that are on the node's own network.

Their DNS stays the host's. Names reach them through their hosts files, and stand for addresses in a block of loopback
that a table on the host leads here. Any local program can use those addresses, as it can a port forward. The table
outlasts the agent, so that a call is then refused and does not reach whatever listens on all addresses.
"""

import asyncio
import logging
import random
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from ipaddress import IPv4Network
from itertools import islice
from pathlib import Path

from msgspec import Struct

from berth.agent.host import HostError, NodeHome
from berth.agent.linux.disk import read_record, write_record
from berth.agent.linux.spawn import run
from berth.agent.names.addresses import AddressBook
from berth.agent.names.cluster_names import ClusterNames
from berth.agent.names.gateway import transparent
from berth.model.attempts import Address
from berth.model.directory import Call, Caller, spellings
from berth.net.addresses import LOOPBACK
from berth.router.downstream.call import CallConnection
from berth.system.cancellation import TaskSet, uninterrupted

MAX_NAMES = 60_000
MAX_NAMES_AT_START = 1000
"""Each is several arguments of a command. The others follow as soon as the container runs."""

_BLOCKS = range(128, 255)
"""The second byte of 127.N.0.0/16. Each installation on a machine takes one."""
_MARK = "\t# berth"

logger = logging.getLogger(__name__)


class _Record(Struct):
    block: int
    addresses: list[tuple[str, str]] = []


class HostGateway:
    def __init__(self, names: ClusterNames, home: NodeHome) -> None:
        self._names, self._installation, self._file = names, home.installation, home.folder / "host-names.json"
        self._callers: dict[Path, Caller] = {}
        """By hosts file."""
        self._block, self._port, self._book = 0, 0, AddressBook()
        if record := read_record(self._file, _Record):
            self._use(record)
        self.connections: set[CallConnection] = set()
        self._serving, self._changing = TaskSet(logger), asyncio.Lock()

    @property
    def in_use(self) -> bool:
        return bool(self._callers)

    async def add(self, hosts_file: Path, caller: Caller) -> None:
        async with self._changing:
            if not self._block:
                self._use(_Record(await _free_block()))
                write_record(self._file, _Record(self._block))
            if not self._port:
                listener = transparent(LOOPBACK, 0)
                self._port = listener.getsockname()[1]
                self._serving.start(self._names.take_calls(listener, self)).add_done_callback(
                    lambda _: listener.close()
                )
                self._names.watchers.add(self._follow_directory)
            if not self._callers:
                await self._set_table()
            self._callers[hosts_file] = caller
            self._write_files([hosts_file])

    @asynccontextmanager
    async def starting(self, folder: Path, caller: Caller) -> AsyncIterator[list[tuple[str, str]]]:
        """Around a container's start. Gives the names, with their addresses, that its hosts file is to begin with.

        A newer Podman writes that file anew just before the first instruction, so it has to be told of them.
        """
        await self.add(to_come := folder / "hosts-to-come", caller)
        try:
            entries = islice(self._entries_for(caller), MAX_NAMES_AT_START)
            yield [(name, address) for address, names in entries for name in names]
            self._write_files([file for file, its in self._callers.items() if its == caller])
        finally:
            await uninterrupted(self.remove(to_come))

    async def remove(self, hosts_file: Path) -> None:
        self._callers.pop(hosts_file, None)
        await self.drop_if_unused()

    async def drop_if_unused(self) -> None:
        async with self._changing:
            if self._block and not self._callers:
                await self.close()
                outcome = await run("nft", f"add table {self._table}; delete table {self._table}")
                outcome.require("Could not remove the rules by which containers call by name:")
                self._file.unlink(missing_ok=True)
                self._block = 0

    async def mend(self) -> None:
        """A firewall that is reloaded may flush every table."""
        async with self._changing:
            if self._callers and (await run("nft", f"list table {self._table}")).code != 0:
                await self._set_table()

    async def close(self) -> None:
        self._names.watchers.discard(self._follow_directory)
        self._port = 0
        await self._serving.close()

    def callees(self, dialled: Address) -> list[tuple[str, Call]]:
        namespace, _, name = (self._book.name_at(dialled.host) or "").partition("/")
        callers = {each for each in self._callers.values() if each.namespace == namespace}
        for caller in callers:
            if targets := self._names.directory.targets(caller, name, dialled.port):
                return [(host, Call(port, from_host=True)) for host, port in targets]
        if callers:
            self._names.failed_calls.note(self._names.directory.fault_in(callers.pop(), name, dialled.port))
        return []

    @property
    def _table(self) -> str:
        return f"ip berth_{self._installation}_names_{self._block}"

    def _use(self, record: _Record) -> None:
        self._block = record.block
        self._book = AddressBook(record.addresses, IPv4Network(f"127.{record.block}.0.0/16"), MAX_NAMES)

    async def _set_table(self) -> None:
        opening = f"ip daddr 127.{self._block}.0.0/16 tcp flags & (syn | ack) == syn"
        rules = f"{opening} iif lo tproxy to {LOOPBACK}:{self._port} accept; {opening} reject with tcp reset"
        chain = f"chain arriving {{ type filter hook prerouting priority -10; {rules}; }}"
        table = self._table
        outcome = await run("nft", f"add table {table}; delete table {table}; add table {table} {{ {chain}; }}")
        outcome.require("Could not set the rules by which containers call by name:")

    def _follow_directory(self) -> None:
        try:
            self._write_files(list(self._callers))
        except OSError as error:
            logger.warning("Containers on the host's network cannot be told of new names: %s", error)
        for connection in list(self.connections):
            namespace = (self._book.name_at(connection.dialled.host) or "").partition("/")[0]
            connection.reset_unless_allowed(namespace)

    def _write_files(self, files: list[Path]) -> None:
        lines = {caller: self._lines_for(caller) for caller in {self._callers[file] for file in files}}
        write_record(self._file, _Record(self._block, self._book.record))
        for file in files:
            with suppress(FileNotFoundError):  # Podman has removed its container.
                _replace_lines(file, lines[self._callers[file]])

    def _lines_for(self, caller: Caller) -> list[str]:
        return [f"{address}\t{' '.join(names)}{_MARK}" for address, names in self._entries_for(caller)]

    def _entries_for(self, caller: Caller) -> Iterator[tuple[str, list[str]]]:
        directory, own = self._names.directory, caller.member and caller.member.full_name
        for name in dict.fromkeys(directory.all_names(caller)):
            address = LOOPBACK if name == own else self._book.address_of(f"{caller.namespace}/{name}")
            short = [fellow.name] if (fellow := directory.fellow(caller, name)) else []
            yield address, [*spellings(name, caller), *short]


def _replace_lines(file: Path, wanted: list[str]) -> None:
    """In place, since the file is mounted. Lines keep their order, so a reader meets no change when one is added."""
    with file.open("r+", errors="surrogateescape") as hosts:
        before, marked = hosts.read().splitlines(), set(wanted)
        kept = [line for line in before if line in marked or not line.endswith(_MARK)]
        present = set(kept)
        if (after := kept + [line for line in wanted if line not in present]) != before:
            hosts.seek(0)
            hosts.write("".join(f"{line}\n" for line in after))
            hosts.truncate()


async def _free_block() -> int:
    tables = (await run("nft", "list tables ip")).output
    if not (free := [each for each in _BLOCKS if f"_names_{each}" not in tables]):
        raise HostError("This machine has no block of loopback addresses left for names.")
    return random.choice(free)
