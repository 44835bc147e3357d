"""The two clients. Each method of the blocking one is the asynchronous one's, run to its end.

asyncio and the sandbox modules are imported at first use: the CLI loads this on every run, and seldom needs either.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from berth.client.api import AsyncApi, Json
from berth.client.blocking import Blocking, blocking, iterating
from berth.client.location import Locate, fixed, locator
from berth.client.transport.io import BlockingIo
from berth.client.transport.requests import Transport

if TYPE_CHECKING:
    from berth.client.actors.actors import AsyncActors
    from berth.client.actors.blocking import Actors
    from berth.client.volumes import AsyncVolume, Volume

RETRY_BUDGET_S = 30.0
"""How long a call that is safe to repeat is retried."""


def connect(server: str | None = None, token: str | None = None, *, patience_s: float = RETRY_BUDGET_S) -> "Client":
    """A client of the server given, else of `BERTH_SERVER`, else of this machine's, else of this actor's.

    Several addresses are separated by commas, and the first that answers is used. Once one has answered, a call
    that is safe to repeat outlasts an outage of `patience_s`.
    """
    return Client(locator(server, token), patience_s=patience_s)


def connect_async(
    server: str | None = None, token: str | None = None, *, patience_s: float = RETRY_BUDGET_S
) -> "AsyncClient":
    """`connect`, for asyncio: the same methods, to be awaited. Use it in `async with`."""
    from berth.client.transport.aio import AsyncioIo

    return AsyncClient(Transport(locator(server, token), AsyncioIo(), patience_s))


class AsyncClient(AsyncApi):
    @property
    def actors(self) -> "AsyncActors":
        from berth.client.actors.actors import AsyncActors

        return AsyncActors(self, self._transport)

    async def build(
        self,
        /,
        name: str,
        folder: str | Path,
        *,
        dockerfile: str | Path | None = None,
        namespace: str | None = None,
        arguments: Mapping[str, str] | None = None,
        target: str | None = None,
        on_line: Callable[[Json], object] = lambda _: None,
        **options: Any,
    ) -> Json:
        """Build an image from a Dockerfile, as `berth build` does, and give its `version`.

        `options` are `no_cache`, `outbound`, `memory`, `registry_secret` and `timeout_s`. `on_line` is given each line
        of the log: its `text`, and `isOutput` if a step's command wrote it.
        """
        from berth.client.builds import build

        paths = Path(folder), Path(dockerfile or Path(folder, "Dockerfile"))
        return await build(self._transport, name, namespace, *paths, arguments or {}, target, options, on_line)

    def volume(
        self, name: str, *, namespace: str | None = None, allow_stale: bool = False, discard_memory: bool = False
    ) -> "AsyncVolume":
        """A volume's files, by a name as `berth volume` takes it.

        If its latest data is on a node that is out of reach, only `allow_stale` lets its last copy be read.
        Only `discard_memory` allows a write that costs a sleeping actor or job its saved memory.
        """
        from berth.client.volumes import AsyncVolume

        return AsyncVolume(self._transport, name, namespace, allow_stale, discard_memory)


class Client(Blocking[AsyncClient]):
    """Safe to share between threads. A `kind` is a `Kind` or any spelling that the CLI takes."""

    def __init__(self, servers: Sequence[str] | Locate, token: str = "", *, patience_s: float = 0) -> None:
        locate = servers if callable(servers) else fixed(servers, token)
        super().__init__(AsyncClient(Transport(locate, BlockingIo(), patience_s)))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def actors(self) -> "Actors":
        from berth.client.actors.blocking import Actors

        return Actors(self._wrapped.actors)

    def volume(
        self, name: str, *, namespace: str | None = None, allow_stale: bool = False, discard_memory: bool = False
    ) -> "Volume":
        """A volume's files, by a name as `berth volume` takes it.

        If its latest data is on a node that is out of reach, only `allow_stale` lets its last copy be read.
        Only `discard_memory` allows a write that costs a sleeping actor or job its saved memory.
        """
        from berth.client.volumes import Volume

        wrapped = self._wrapped.volume(
            name, namespace=namespace, allow_stale=allow_stale, discard_memory=discard_memory
        )
        return Volume(wrapped)

    close = blocking(AsyncClient.close)
    build = blocking(AsyncClient.build)
    status = blocking(AsyncClient.status)
    authority = blocking(AsyncClient.authority)
    check = blocking(AsyncClient.check)
    check_report = blocking(AsyncClient.check_report)
    backup = iterating(AsyncClient.backup)
    survey_restore = blocking(AsyncClient.survey_restore)
    confirm_restore = blocking(AsyncClient.confirm_restore)
    create_token = blocking(AsyncClient.create_token)
    reinstate_tokens = blocking(AsyncClient.reinstate_tokens)
    tokens = blocking(AsyncClient.tokens)
    revoke_token = blocking(AsyncClient.revoke_token)
    apply = blocking(AsyncClient.apply)
    get = blocking(AsyncClient.get)
    describe = blocking(AsyncClient.describe)
    why = blocking(AsyncClient.why)
    delete = blocking(AsyncClient.delete)
    recover_volume = blocking(AsyncClient.recover_volume)
    pages = iterating(AsyncClient.pages)
    objects = iterating(AsyncClient.objects)
    list = blocking(AsyncClient.list)
    watch = iterating(AsyncClient.watch)
    wait = blocking(AsyncClient.wait)
    logs = iterating(AsyncClient.logs)
    events = iterating(AsyncClient.events)
    suspend = blocking(AsyncClient.suspend)
    pause = blocking(AsyncClient.pause)
    resume = blocking(AsyncClient.resume)
    suspend_job = blocking(AsyncClient.suspend_job)
    resume_job = blocking(AsyncClient.resume_job)
    stop_queue = blocking(AsyncClient.stop_queue)
    scale = blocking(AsyncClient.scale)
    undo = blocking(AsyncClient.undo)
    restart = blocking(AsyncClient.restart)
    roll_out = blocking(AsyncClient.roll_out)
    versions = blocking(AsyncClient.versions)
    router_token = blocking(AsyncClient.router_token)
    scale_stage = blocking(AsyncClient.scale_stage)
    resubmit = blocking(AsyncClient.resubmit)
    discover = iterating(AsyncClient.discover)
    usage = blocking(AsyncClient.usage)
    needs = blocking(AsyncClient.needs)
    cordon = blocking(AsyncClient.cordon)
    uncordon = blocking(AsyncClient.uncordon)
    drain = blocking(AsyncClient.drain)
