"""Holding all servers on one database to one snapshot store, so that whichever leads can read what is durable."""

import asyncio
import socket
from pathlib import Path

import msgspec

from berth.model.errors import BerthError, Conflict
from berth.snapshots.archive import identify
from berth.store.batch import encode
from berth.store.leadership import Candidate
from berth.store.store import Store

_ROW = "snapshot store"


class _Place(msgspec.Struct):
    identity: str
    name: str


async def agree(store: Store, place: Path | str, *, is_new: bool = False) -> None:
    """The first server's stands, until one says that its own `is_new`."""
    identity = await asyncio.to_thread(identify, place)
    own = _Place(identity, f"{place} on {socket.gethostname()}" if isinstance(place, Path) else identity)
    agreed = msgspec.json.decode(await store.offer_shared(_ROW, encode(own)), type=_Place)
    if agreed.identity == own.identity:
        return
    if not is_new:
        raise BerthError(
            f"This cluster keeps its snapshots in {agreed.name}, and {own.name} is another store, where this server "
            "would not find them. Give every server the same bucket or network folder with --snapshots. If you have "
            "moved them, or they are lost, stop all servers and start one with --new-snapshots."
        )
    if leader := await asyncio.to_thread(Candidate(store.engine, "", "").leader):
        raise Conflict(f"The server at {leader.address} still keeps snapshots in {agreed.name}. Stop it first.")
    await store.set_shared(_ROW, encode(own))
