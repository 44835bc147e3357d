"""What all of a node's tasks share in order to call by name: the directory, which it keeps on disk, and the router."""

import asyncio
import logging
import socket
from collections.abc import Callable, Mapping
from pathlib import Path

from berth.agent.linux.record_folder import RecordFolder
from berth.agent.linux.spawn import missing_tools, run
from berth.agent.names import rules
from berth.agent.names.failed_calls import FailedCalls
from berth.model.attempts import Launch
from berth.model.directory import Caller, Directory, Listing
from berth.router.downstream.call import Calls
from berth.router.server import Router

log = logging.getLogger(__name__)


class ClusterNames:
    def __init__(self, folder: Path) -> None:
        self._saved = RecordFolder(folder / "directory", tuple[str, Listing])
        self.directory = Directory()
        self.directory.update(self._saved.load())
        self.router: Router | None = None
        self.failed_calls = FailedCalls()
        self.watchers: set[Callable[[], None]] = set()
        """Each is called after the directory has changed."""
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
        known = self.directory.listings
        told = dict.fromkeys(known if whole else ()) | dict(listings)
        if not (changes := {its_id: listing for its_id, listing in told.items() if known.get(its_id) != listing}):
            return
        self.directory.update(changes)
        for its_id, listing in changes.items():
            self._saved.put_soon(its_id, listing)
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
        self._saved.flush()


async def _host_is_able() -> bool:
    if missing := missing_tools(("ip", "nft", "nsenter")):
        cause = f"There is no {missing[0]}, which `berth setup` installs."
    elif (outcome := await run("nft", "--check", rules.table())).code != 0:
        cause = f"That needs Linux 5.11 with nft_tproxy, and nft says: {outcome.summary}"
    else:
        return True
    log.warning("Tasks on this node cannot call others by name. %s", cause)
    return False
