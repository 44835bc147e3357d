"""What all of a node's tasks share in order to call by name: the directory, which it keeps on disk, and the router."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

import msgspec

from berth.agent.linux.disk import read_record
from berth.agent.linux.spawn import missing_tools, run
from berth.agent.names import rules
from berth.model.attempts import Launch
from berth.model.directory import Caller, Directory, Listing
from berth.router.downstream.call import Calls
from berth.router.server import Router
from berth.system.files import replace_file

_SAVE_DELAY_S = 0.2

log = logging.getLogger(__name__)


class ClusterNames:
    def __init__(self, folder: Path) -> None:
        self._file = folder / "directory.json"
        self.directory = Directory()
        self.directory.update(read_record(self._file, dict[str, Listing]) or {})
        self.router: Router | None = None
        self.watchers: set[Callable[[], None]] = set()
        """Each is called after the directory has changed."""
        self._saving: asyncio.TimerHandle | None = None
        self._check: asyncio.Task[bool] | None = None

    async def caller_of(self, launch: Launch) -> Caller | None:
        """None for a task that gets no gateway. An actor that lists nothing thus pays for nothing."""
        task = launch.task
        if not task.runtime_can.own_root or (launch.actor and not task.calls):
            return None
        self._check = self._check or asyncio.create_task(_host_is_able())
        if not await asyncio.shield(self._check):
            return None
        namespace, only_listed = launch.workload.namespace, launch.actor is not None
        return Caller(namespace=namespace, calls=task.calls, only_listed=only_listed, member=launch.member)

    def update(self, listings: Mapping[str, Listing | None], *, whole: bool) -> None:
        changes = dict.fromkeys(self.directory.listings if whole else ()) | dict(listings)
        if all(self.directory.listings.get(its_id) == listing for its_id, listing in changes.items()):
            return
        self.directory.update(changes)
        self._saving = self._saving or asyncio.get_running_loop().call_later(_SAVE_DELAY_S, self._save)
        for watcher in list(self.watchers):
            watcher()

    async def take_calls(self, listener: socket.socket, calls: Calls) -> None:
        """Until it is cancelled."""
        assert self.router
        server = await self.router.listen_calls(listener, calls)
        try:
            await asyncio.Future()
        finally:
            server.close()

    def close(self) -> None:
        if self._saving:
            self._saving.cancel()
            self._save()

    def _save(self) -> None:
        self._saving = None
        try:
            replace_file(self._file, msgspec.json.encode(self.directory.listings))
        except OSError as error:
            log.warning("Cannot write %s, so the next agent will need the server for names: %s", self._file, error)


async def _host_is_able() -> bool:
    if missing := missing_tools(("ip", "nft", "nsenter")):
        cause = f"There is no {missing[0]}, which `berth setup` installs."
    elif (outcome := await run("nft", "--check", rules.table())).code != 0:
        cause = f"That needs Linux 5.11 with nft_tproxy, and nft says: {outcome.summary}"
    else:
        return True
    log.warning("Tasks on this node cannot call others by name. %s", cause)
    return False
