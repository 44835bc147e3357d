"""One method for each route of the API.

Responses are plain dicts in the shapes of `berth.model.api.status`, so a newer server's fields pass through.
Errors are raised as the classes of `berth.model.errors`.
"""

import builtins
from collections.abc import AsyncGenerator, Iterable, Mapping
from contextlib import aclosing
from typing import Any, Literal, Self
from urllib.parse import quote

from berth.client.transport.requests import Transport, encode
from berth.client.transport.response import Disconnected
from berth.model.errors import Invalid
from berth.model.names import Kind, check_name
from berth.model.timeouts import stretched
from berth.net.trust import AUTHORITY_PATH

ALL_NAMESPACES = "*"
PAGE_SIZE = 500
DEFAULT_TIMEOUT_S = stretched(60.0)

_WATCH_PAUSE_S = 0.1
_SURVEY_TIMEOUT_S = 600.0

Json = dict[str, Any]


class AsyncApi:
    """A `kind` is a `Kind` or any spelling that the CLI takes.

    `namespace` is by default the token's own, or else `default`. Cluster-wide kinds ignore it.
    """

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def status(self) -> Json:
        return await self._call("GET", "/v1/status")

    async def authority(self) -> str:
        """The certificate of the cluster's authority, in PEM."""
        return b"".join([chunk async for chunk in self._transport.chunks(AUTHORITY_PATH, {}, endless=False)]).decode()

    async def check(self) -> builtins.list[Json]:
        """What is stuck, leaked or stale."""
        return list((await self.check_report())["problems"])

    async def check_report(self) -> Json:
        """The `problems`, and as `unchecked` any nodes that could not be asked."""
        return await self._call("GET", "/v1/check")

    async def backup(
        self, *, keys: bool = True, snapshots: bool = True, wait_s: float | None = None
    ) -> AsyncGenerator[bytes, None]:
        """The bytes of a backup of the whole cluster. It waits up to `wait_s` for fresh copies of the volumes."""
        query = {"withoutKeys": not keys, "withoutSnapshots": not snapshots, "wait": wait_s}
        async with aclosing(self._transport.chunks("/v1/backup", query, endless=True)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def survey_restore(self) -> Json:
        """What `confirm_restore` would remove."""
        return await self._call("GET", "/v1/restore", timeout_s=_SURVEY_TIMEOUT_S)

    async def confirm_restore(self) -> Json:
        """Put a restored database in force. Nodes remove whatever it does not know."""
        return await self._call("POST", "/v1/restore/confirm", timeout_s=_SURVEY_TIMEOUT_S)

    async def create_token(
        self,
        role: str,
        *,
        namespace: str | None = None,
        name: str | None = None,
        allow: Iterable[str] = (),
        reuse: bool = False,
        ttl: str | None = None,
        join: Json | None = None,
    ) -> Json:
        """`allow` names powers over the host. With `reuse`, a later call gives the same token while it lasts.

        `ttl` is a duration or "never". `join` limits a join token to a `node`, `labels` and `taints`.
        """
        given = {"name": name, "allow": list(allow), "ttl": ttl, "join": join}
        extras = {field: value for field, value in given.items() if value not in (None, [])}
        body = {"role": role, "namespace": namespace, **extras}
        return await self._call("POST", "/v1/tokens", {"reuse": True} if reuse else {}, body=body)

    async def reinstate_tokens(self, token_ids: Iterable[str]) -> None:
        """Let tokens that have come out of a backup work again."""
        await self._call("POST", "/v1/tokens/reinstate", body={"ids": list(token_ids)})

    async def tokens(self) -> builtins.list[Json]:
        return list((await self._call("GET", "/v1/tokens"))["items"])

    async def revoke_token(self, token_id: str) -> None:
        if not (token_id.isascii() and token_id.isalnum()):
            # What was given is not repeated: it may be the token itself.
            raise Invalid("That is not a token's id. `berth token list` shows the ids.")
        await self._call("DELETE", f"/v1/tokens/{token_id}")

    async def apply(
        self, documents: Iterable[Mapping[str, Any]], *, dry_run: bool = False, create_only: bool = False
    ) -> builtins.list[Json]:
        """Store all the documents or none. Returns once they are stored; `wait` follows the outcome."""
        query = {"dryRun": dry_run, "createOnly": create_only}
        items = [documents] if isinstance(documents, Mapping) else list(documents)
        return list((await self._call("POST", "/v1/apply", query, {"items": items}))["items"])

    async def get(self, kind: str, name: str, *, namespace: str | None = None) -> Json:
        return await self._call("GET", object_path(kind, name), {"namespace": namespace})

    async def describe(self, kind: str, name: str, *, namespace: str | None = None) -> Json:
        return await self._call("GET", f"{object_path(kind, name)}/describe", {"namespace": namespace})

    async def why(self, kind: str, name: str, *, namespace: str | None = None) -> Json:
        return await self._call("GET", f"{object_path(kind, name)}/why", {"namespace": namespace})

    async def delete(
        self, kind: str, name: str, *, namespace: str | None = None, force: bool = False, volumes: bool = False
    ) -> list[str]:
        """Returns once the intent is stored. Wait for `deleted` to know that it is gone.

        `force` deletes a node even if it has the only copy of a snapshot, or a volume's latest data. `volumes` deletes
        a service's or a stream's own volumes with it, or after it. Returns a sentence for each thing that these lose.
        """
        query = {"namespace": namespace, "force": force, "volumes": volumes or None}
        losses: list[str] = (await self._call("DELETE", object_path(kind, name), query)).get("items", [])
        return losses

    async def recover_volume(self, volume: str, *, namespace: str | None = None, dry_run: bool = False) -> list[str]:
        """Go on from the last copy of a volume that is out of reach. Returns a sentence for each loss.

        `volume` is a Volume's name, or `KIND/NAME[/INDEX][/KEY]` for those of a workload, or `node/NAME`.
        """
        kind, name, *part = volume.split("/") if "/" in volume else (Kind.VOLUME, volume)
        query = {"namespace": namespace, "part": "/".join(part) or None, "dryRun": dry_run}
        losses: list[str] = (await self._call("POST", f"{object_path(kind, name)}/recover", query))["items"]
        return losses

    async def pages(
        self, kind: str, *, namespace: str | None = None, selector: str | None = None, limit: int = PAGE_SIZE
    ) -> AsyncGenerator[Json, None]:
        """A list a page at a time. A page may be empty; a watch starts from the first page's `revision`."""
        query = {"namespace": namespace, "selector": selector, "limit": limit}
        while True:
            page = await self._call("GET", f"/v1/{Kind.parse(kind).plural}", query)
            yield page
            if not page["continue"]:
                return
            query["continue"] = page["continue"]

    async def objects(
        self, kind: str, *, namespace: str | None = None, selector: str | None = None
    ) -> AsyncGenerator[Json, None]:
        """All of a kind, one at a time, for when `list` would be too long to hold."""
        async for page in self.pages(kind, namespace=namespace, selector=selector):
            for item in page["items"]:
                yield item

    async def list(
        self, kind: str, *, namespace: str | None = None, selector: str | None = None
    ) -> builtins.list[Json]:
        """All of a kind. `selector` is as in `berth get -l`, and the namespace `*` stands for all."""
        return [item async for item in self.objects(kind, namespace=namespace, selector=selector)]

    async def watch(
        self,
        kind: str,
        revision: int | None = None,
        *,
        namespace: str | None = None,
        selector: str | None = None,
        name: str | None = None,
    ) -> AsyncGenerator[Json, None]:
        """Changes, as `{"type", "object", "revision"}`. Raises `Expired` if those wanted are no longer kept.

        With a `revision`, those after it, for as long as one connection lasts. With none, first each object that
        there is, as `ADDED`, then every change, across broken connections and restarts of the server.
        """
        query = {"namespace": namespace, "selector": selector, "name": name}
        reconnect = revision is None
        if revision is None:
            async for page in self.pages(kind, namespace=namespace, selector=selector):
                revision = page["revision"] if revision is None else revision
                for item in page["items"]:
                    if name is None or name.lower() == item["metadata"]["name"].lower():
                        yield {"type": "ADDED", "object": item, "revision": revision}
        path = f"/v1/watch/{Kind.parse(kind).plural}"
        while True:
            # The server keeps a watch alive with blank lines, so a long silence is a connection that has died.
            changes = self._transport.lines(path, query | {"revision": revision}, endless=False)
            try:
                async with aclosing(changes):
                    async for change in changes:
                        revision = change.get("revision", revision)
                        yield change
            except Disconnected:
                if not reconnect:
                    raise
            if not reconnect:
                return
            await self._transport.io.sleep(_WATCH_PAUSE_S)
            await self.status()  # It waits for the server to be back, or raises.

    async def wait(
        self,
        kind: str,
        name: str,
        state: str,
        *,
        namespace: str | None = None,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Json:
        """Wait for a state, `settled` or `deleted`. Raises `TimedOut`, or `BerthError` if it cannot come."""
        return await self._call(
            "GET", f"{object_path(kind, name)}/wait", {"namespace": namespace, "for": state}, None, timeout_s
        )

    def logs(
        self,
        kind: str,
        name: str,
        *,
        namespace: str | None = None,
        follow: bool = False,
        tail: int | None = None,
        index: int | None = None,
        previous: bool = False,
        since_s: float | None = None,
        stage: str | None = None,
    ) -> AsyncGenerator[bytes, None]:
        """With `since_s`, only what was written in the last so many seconds."""
        query = {"namespace": namespace, "follow": follow, "tail": tail, "index": index, "previous": previous}
        query |= {"since": None if since_s is None else f"{since_s:.3f}", "stage": stage}
        return self._transport.chunks(f"{object_path(kind, name)}/logs", query, endless=follow)

    def events(
        self,
        *,
        namespace: str | None = None,
        kind: str | None = None,
        name: str | None = None,
        after: int | None = None,
        limit: int | None = None,
        watch: bool = False,
    ) -> AsyncGenerator[Json, None]:
        """The events after the sequence number `after`, or else the latest `limit`, oldest first."""
        subject = {"namespace": namespace, "kind": Kind.parse(kind) if kind else None, "name": name}
        query = {**subject, "after": after, "limit": limit, "watch": watch}
        return self._transport.lines("/v1/events", query, endless=watch)

    async def suspend(
        self,
        actor: str,
        *,
        namespace: str | None = None,
        durable: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Json:
        """Returns once the snapshot is committed on its node, or with `durable`, once the server has it too."""
        query = {"namespace": namespace, "durable": "true" if durable else None}
        return await self._call("POST", f"{object_path(Kind.ACTOR, actor)}/suspend", query, None, timeout_s)

    async def pause(
        self,
        actor: str,
        *,
        namespace: str | None = None,
        end_commands: bool = False,
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Json:
        """As `suspend`, but nothing wakes the actor until it is resumed."""
        path = f"{object_path(Kind.ACTOR, actor)}/pause"
        return await self._call("POST", path, {"namespace": namespace, "endCommands": end_commands}, None, timeout_s)

    async def resume(
        self,
        actor: str,
        *,
        namespace: str | None = None,
        source: Literal["latest", "previous", "fresh"] = "latest",
        timeout_s: float = DEFAULT_TIMEOUT_S,
    ) -> Json:
        """Returns once the actor runs."""
        query = {"namespace": namespace, "source": source}
        return await self._call("POST", f"{object_path(Kind.ACTOR, actor)}/resume", query, None, timeout_s)

    async def suspend_job(self, job: str, *, namespace: str | None = None) -> Json:
        """Returns once the change is stored. Wait for `Suspended` to know that its members have stopped."""
        return await self._call("POST", f"{object_path(Kind.JOB, job)}/suspend", {"namespace": namespace})

    async def resume_job(self, job: str, *, namespace: str | None = None) -> Json:
        """Returns once the change is stored. The job may then have to wait in its queue."""
        return await self._call("POST", f"{object_path(Kind.JOB, job)}/resume", {"namespace": namespace})

    async def stop_queue(self, queue: str, stop: Literal["hold", "drain", "none"]) -> Json:
        """`hold` admits nothing new, `drain` also evicts what runs, and `none` ends either. Returns once stored."""
        return await self._call("POST", f"{object_path(Kind.QUEUE, queue)}/stop", {"stop": stop})

    async def scale(self, service: str, replicas: int, *, namespace: str | None = None) -> Json:
        """Returns once the change is stored. Wait for `settled` to know that it has been carried out."""
        query = {"namespace": namespace, "replicas": replicas}
        return await self._call("POST", f"{object_path(Kind.SERVICE, service)}/scale", query)

    async def undo(
        self, name: str, *, kind: str = Kind.SERVICE, namespace: str | None = None, generation: int | None = None
    ) -> Json:
        """Make an earlier version of a service or a stream the current one. Returns once that is stored."""
        return await self._call(
            "POST", f"{object_path(kind, name)}/undo", {"namespace": namespace, "generation": generation}
        )

    async def restart(self, name: str, *, kind: str = Kind.SERVICE, namespace: str | None = None) -> Json:
        """Have all replicas of a service, or workers of a stream, replaced. Returns once that is stored."""
        return await self._call("POST", f"{object_path(kind, name)}/restart", {"namespace": namespace})

    async def roll_out(
        self,
        template: str,
        *,
        namespace: str | None = None,
        undo: bool = False,
        wipe: bool = False,
        dry_run: bool = False,
    ) -> Json:
        """Move a template's actors to its newest revision, or back. Returns what they keep and lose.

        Actors that have no volume move only with `wipe`. Wait for the template to be `settled`.
        """
        path = f"{object_path(Kind.ACTOR_TEMPLATE, template)}/{'undo' if undo else 'restart'}"
        return await self._call("POST", path, {"namespace": namespace, "wipe": wipe, "dryRun": dry_run})

    async def versions(
        self, name: str, *, kind: str = Kind.SERVICE, namespace: str | None = None
    ) -> builtins.list[Json]:
        return list((await self._call("GET", f"{object_path(kind, name)}/versions", {"namespace": namespace}))["items"])

    async def router_token(self, kind: str, name: str, *, namespace: str | None = None, subscribe: bool = False) -> str:
        """What routers take for a service, a stream or an actor. With `subscribe`, a stream's that only subscribes."""
        if not (parsed := Kind.parse(kind)).routed or (subscribe and parsed is not Kind.STREAM):
            raise Invalid("Only a service, a stream or an actor has a token, and only a stream has one to subscribe.")
        query = {"namespace": namespace, "subscribe": subscribe}
        return str((await self._call("POST", f"{object_path(kind, name)}/token", query))["token"])

    async def scale_stage(
        self, stream: str, workers: int, *, stage: str | None = None, namespace: str | None = None
    ) -> Json:
        """`stage` may be left out if there is only one. Returns once the change is stored."""
        query = {"namespace": namespace, "stage": stage, "workers": workers}
        return await self._call("POST", f"{object_path(Kind.STREAM, stream)}/scale", query)

    async def resubmit(
        self, stream: str, index: int, *, stage: str | None = None, namespace: str | None = None
    ) -> Json:
        """Have a worker replaced. Returns once that is stored."""
        query = {"namespace": namespace, "stage": stage, "index": index}
        return await self._call("POST", f"{object_path(Kind.STREAM, stream)}/resubmit", query)

    def discover(self, stream: str, *, namespace: str | None = None, watch: bool = False) -> AsyncGenerator[Json, None]:
        """Each stage's started workers; with `watch`, again at each change."""
        query = {"namespace": namespace, "watch": watch}
        return self._transport.lines(f"{object_path(Kind.STREAM, stream)}/workers", query, endless=False)

    async def usage(
        self, *, by: Literal["namespace", "queue", "workload"] = "namespace", namespace: str | None = None
    ) -> builtins.list[Json]:
        """What a namespace, or `*`, runs and stores now, with its limits, as in `berth.model.api.usage`."""
        return list((await self._call("GET", "/v1/usage", {"namespace": namespace, "by": by}))["items"])

    async def needs(self) -> Json:
        """The waiting work that lacks only nodes, and the room on each node, as in `berth.model.api.needs`."""
        return await self._call("GET", "/v1/needs")

    async def cordon(self, node: str) -> Json:
        return await self._call("POST", f"{object_path(Kind.NODE, node)}/cordon")

    async def uncordon(self, node: str) -> Json:
        return await self._call("POST", f"{object_path(Kind.NODE, node)}/uncordon")

    async def drain(self, node: str, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> Json:
        """Returns once the node is empty and the server has copies of its snapshots."""
        return await self._call("POST", f"{object_path(Kind.NODE, node)}/drain", None, None, timeout_s)

    async def _call(
        self,
        method: str,
        path: str,
        query: Mapping[str, Any] | None = None,
        body: Json | None = None,
        timeout_s: float | None = None,
    ) -> Json:
        query = {**(query or {}), "timeout": None if timeout_s is None else f"{timeout_s:.3f}"}
        reply: Json = await self._transport.call(method, path, query, encode(body), timeout_s or 0)
        return reply


def object_path(word: str, name: str) -> str:
    kind = Kind.parse(word)
    # Berth names nodes and workers itself, and may do so more freely than a manifest can.
    if kind not in (Kind.NODE, Kind.WORKER) or not name.strip("."):
        check_name(name)
    return f"/v1/{kind.plural}/{quote(name, safe='', errors='replace')}"
