"""A turn for the agent between a container's creation and its first step, which may already be a call by name.

`podman run` does both at once. So an OCI hook writes down the container's state, and then waits for a lock that the
agent holds. If the agent fails or dies, the hook fails, and the container never starts.
"""

import asyncio
import fcntl
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from msgspec import Struct

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.groups import poll_until
from berth.agent.linux.spawn import SYSTEM_PATH
from berth.system.cancellation import uninterrupted

_HOOK = 'cd "$1" && cat >draft && mv draft state && exec flock lock test -e done'
_HOSTS_HOOKS = ("/usr/share/containers/oci/hooks.d", "/etc/containers/oci/hooks.d")
"""Podman reads these only if it is given no folder."""


class _Mount(Struct):
    destination: str
    source: str = ""


class _Config(Struct):
    mounts: list[_Mount]


class Created(Struct):
    pid: int
    bundle: str

    @property
    def hosts_file(self) -> Path | None:
        """The one that Podman has made for it, and not one that its task has mounted."""
        config = msgspec.json.decode(Path(self.bundle, "config.json").read_bytes(), type=_Config)
        sources = (Path(each.source) for each in config.mounts if each.destination == "/etc/hosts")
        return next((each for each in sources if each.match("userdata/hosts")), None)


@asynccontextmanager
async def before_start(folder: Path, prepare: Callable[[Created], Awaitable[None]]) -> AsyncIterator[list[str]]:
    """Gives the options for a `podman run` that is to be made within."""
    folder.mkdir()
    hook = {"path": "/bin/sh", "args": ["sh", "-c", _HOOK, "berth", str(folder)], "env": [f"PATH={SYSTEM_PATH}"]}
    definition = {"version": "1.0.0", "hook": hook, "when": {"always": True}, "stages": ["createRuntime"]}
    (folder / "berth.json").write_bytes(msgspec.json.encode(definition))

    async def take_turn() -> None:
        try:
            await poll_until((folder / "state").exists, math.inf)
            await prepare(msgspec.json.decode((folder / "state").read_bytes(), type=Created))
            (folder / "done").touch()
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)

    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        turn = asyncio.create_task(take_turn())
        try:
            yield [f"--hooks-dir={each}" for each in (*_HOSTS_HOOKS, folder)]
            if not turn.done():
                raise HostError("Could not give the container its names: Podman did not run Berth's OCI hook.")
        except TaskFault:
            if turn.done():
                turn.result()  # Its failure says more than Podman's account of the hook.
            raise
        finally:
            turn.cancel()
            await uninterrupted(asyncio.wait([turn]))
