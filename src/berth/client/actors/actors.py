"""Actors as sandboxes: make or find one, run commands in it, reach its ports, fork it and roll it back."""

import builtins
import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Literal
from urllib.parse import urlsplit

from berth.client.actors.calls import WAKE_TIMEOUT_S, ActorCalls
from berth.client.actors.code import AsyncCode
from berth.client.actors.commands import KEEP_BYTES, Argv, AsyncCommand, OnText, Size, command_spec, list_commands
from berth.client.actors.files import AsyncFiles
from berth.client.actors.results import ActorInfo, CommandInfo, Endpoint, Result, Usage
from berth.client.actors.sources import Data
from berth.client.api import DEFAULT_TIMEOUT_S, AsyncApi, Json
from berth.client.transport.requests import Transport
from berth.model.errors import Conflict, Invalid, NotFound, Unavailable
from berth.model.names import API_VERSION, PYTHON_TEMPLATE, Kind, check_name
from berth.net.addresses import is_loopback
from berth.net.router_tls import router_context, secured

Duration = float | str
"""Seconds, or as in a manifest: `90m`, `7d`, `never`."""


OutboundRule = str | Sequence[str] | Mapping[str, object]


def _outbound(rule: OutboundRule) -> object:
    return rule if isinstance(rule, str) else dict(rule) if isinstance(rule, Mapping) else list(rule)


class AsyncActors:
    def __init__(self, api: AsyncApi, transport: Transport) -> None:
        self._api, self._transport = api, transport

    async def create(
        self,
        name: str | None = None,
        *,
        template: str = PYTHON_TEMPLATE,
        namespace: str | None = None,
        labels: Mapping[str, str] | None = None,
        env: Mapping[str, str | Mapping[str, str]] | None = None,
        resources: Mapping[str, str | float] | None = None,
        access: Literal["auto", "token", "public"] | None = None,
        outbound: OutboundRule | None = None,
        lifetime: Duration | None = None,
        delete_after_idle: Duration | None = None,
        deadline: Duration | None = None,
        at_deadline: Literal["delete", "pause"] = "delete",
        exist_ok: bool = False,
    ) -> "AsyncActor":
        """Returns once it is stored: its first call wakes it. What is left out is as its template says.

        A value in `env` is text, or a reference such as `{"secret": "keys", "key": "api"}`.
        `outbound` is `deny`, `allow`, a list of CIDRs and host names, or a map as in a manifest.
        A name that is taken is a `Conflict`, or with `exist_ok` gives that actor, unchanged.
        """
        name = _new_name("box") if name is None else check_name(name)
        namespace = self._transport.namespace(namespace)
        choices = {
            "env": env and {its: each if isinstance(each, str) else dict(each) for its, each in env.items()},
            "resources": resources and {resource: str(quantity) for resource, quantity in resources.items()},
            "access": access,
            "outbound": None if outbound is None else _outbound(outbound),
            "lifetime": _duration(lifetime),
            "deleteAfterIdle": _duration(delete_after_idle),
            "deadline": None if deadline is None else {"after": _duration(deadline), "then": at_deadline},
        }
        document = {
            "apiVersion": API_VERSION,
            "kind": Kind.ACTOR,
            "metadata": {"name": name, "namespace": namespace} | ({"labels": dict(labels)} if labels else {}),
            "spec": {"template": check_name(template)} | {k: v for k, v in choices.items() if v is not None},
        }
        try:
            await self._api.apply([document], create_only=True)
        except Conflict:
            if exist_ok:
                with suppress(NotFound):  # Then a service or a stream has the name.
                    return await self.get(name, namespace=namespace)
            raise
        return self.named(name, namespace=namespace)

    async def get(self, name: str, *, namespace: str | None = None) -> "AsyncActor":
        """Raises `NotFound`. It does not wake the actor."""
        return self._of(await self._api.get(Kind.ACTOR, name, namespace=namespace))

    def named(self, name: str, *, namespace: str | None = None) -> "AsyncActor":
        """`get` without asking the server whether there is one."""
        return AsyncActor(self._api, ActorCalls(self._transport, name, namespace))

    async def list(self, *, namespace: str | None = None, selector: str | None = None) -> builtins.list["AsyncActor"]:
        """`selector` is as in `berth get -l`, and the namespace `*` stands for all."""
        found = self._api.objects(Kind.ACTOR, namespace=namespace, selector=selector)
        return [self._of(item) async for item in found]

    def _of(self, item: Json) -> "AsyncActor":
        return self.named(item["metadata"]["name"], namespace=item["metadata"]["namespace"])


class AsyncActor(AsyncFiles, AsyncCode):
    """A name and no more, so it is never stale. Commands and files wake the actor, and keep it awake meanwhile."""

    def __init__(self, api: AsyncApi, calls: ActorCalls) -> None:
        self._api, self._calls = api, calls
        self.name, self.namespace = calls.name, calls.namespace

    def __repr__(self) -> str:
        return f"<AsyncActor {self.namespace}/{self.name}>"

    # Commands.

    async def exec(
        self,
        command: Argv,
        *,
        stdin: Data | None = None,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_s: float | None = None,
        on_stdout: OnText | None = None,
        on_stderr: OnText | None = None,
        keep_bytes: int = KEEP_BYTES,
        check: bool = False,
    ) -> Result:
        """Run a command to its end: a list as it is, text through `sh -c`. If the call is interrupted, it is killed.

        The result has the last `keep_bytes` of each stream, and the callbacks get all, as text. `timeout_s` kills
        the command with all that it started. With `check`, anything but exit code 0 raises `CommandFailed`.
        `user` is a name or a uid, perhaps with `:group`.
        """
        running = self.stream(command, stdin=stdin is not None, env=env, cwd=cwd, user=user, timeout_s=timeout_s)
        async with running:
            result = await running.result(stdin=stdin, on_stdout=on_stdout, on_stderr=on_stderr, keep_bytes=keep_bytes)
        return result.check() if check else result

    def stream(
        self,
        command: Argv,
        *,
        stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_s: float | None = None,
        tty: Size | None = None,
    ) -> AsyncCommand:
        """A command for a `with` block, which starts it and outlasts it. Iterate over it for its output."""
        start = command_spec(command, env, cwd, user, timeout_s, tty) | {"stdin": stdin, "background": False}
        return AsyncCommand(self._calls, start=start)

    async def start(
        self,
        command: Argv,
        *,
        stdin: bool = False,
        env: Mapping[str, str] | None = None,
        cwd: str | None = None,
        user: str | None = None,
        timeout_s: float | None = None,
        tty: Size | None = None,
        keep_awake: bool = False,
    ) -> AsyncCommand:
        """Start a command in the background. It outlives this client, and is suspended and forked with the actor.

        The actor may go to sleep under it, as suits a server. `keep_awake` forbids that, as suits a build.
        """
        start = command_spec(command, env, cwd, user, timeout_s, tty) | {"stdin": stdin, "background": True}
        started = AsyncCommand(self._calls, start=start)
        await started.begin(keep_awake=keep_awake)
        return started

    def attach(self, command_id: str, *, offset: int = 0) -> AsyncCommand:
        """A command that was started before, by any client, here or in the actor that this was forked from."""
        command = AsyncCommand(self._calls, command_id)
        command.offset = offset
        return command

    async def commands(self) -> list[CommandInfo]:
        """Those that run, and the latest that have ended."""
        return await list_commands(self._calls)

    # Lifecycle.

    async def info(self) -> ActorInfo:
        """Its state now. This does not wake it."""
        return ActorInfo.read(await self._api.get(Kind.ACTOR, self.name, namespace=self.namespace))

    async def usage(self) -> Usage:
        """Its CPU time, memory and disk now. This neither wakes it nor keeps it awake."""
        return Usage.read(await self._calls.repeatable("GET", "/usage", {}))

    async def suspend(self, *, durable: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """Returns once the snapshot is committed on its node, or with `durable`, once the server has it too."""
        await self._api.suspend(self.name, namespace=self.namespace, durable=durable, timeout_s=timeout_s)

    async def pause(self, *, end_commands: bool = False, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """Suspend it so that no call or request wakes it until `resume`. With `end_commands` it keeps only files."""
        await self._api.pause(self.name, namespace=self.namespace, end_commands=end_commands, timeout_s=timeout_s)

    async def set_deadline(self, seconds: float) -> None:
        """Move the deadline that it was created with to so long from now. This does not wake it."""
        await self._calls.repeatable("POST", "/deadline", {"seconds": f"{seconds:.3f}"})

    async def resume(
        self, *, source: Literal["latest", "previous", "fresh"] = "latest", timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> None:
        """Returns once it runs. Only a paused or crashed actor needs this: any other wakes when it is used."""
        await self._api.resume(self.name, namespace=self.namespace, source=source, timeout_s=timeout_s)

    async def keep_awake(self, seconds: float) -> None:
        """Wake it, and let it not count as idle for so long from now. 0 ends that."""
        await self._calls.repeatable("POST", "/keep-awake", {"seconds": f"{seconds:.3f}"})

    async def set_outbound(self, rule: OutboundRule) -> None:
        """Change what it may call, as written for `create`. Returns when that is in force, and does not wake it."""
        body = json.dumps({"outbound": _outbound(rule)}).encode()
        await self._calls.transport.retry(lambda: self._calls.json("PUT", "/outbound", {}, body))

    async def wake_in(self, delay: Duration, *, path: str | None = None, name: str | None = None) -> str:
        """Set an alarm, which wakes it and, with a `path`, makes a POST to its program. Returns the alarm's name.

        It replaces an alarm of that name. It fires at least once, and a POST is repeated until it gets a 2xx.
        """
        name = os.urandom(5).hex() if name is None else check_name(name)
        query = {"in": _duration(delay), "path": path, "name": name}
        return str((await self._calls.repeatable("POST", "/alarms", query))["name"])

    async def cancel_alarm(self, name: str) -> None:
        """`info().alarms` has their names."""
        await self._calls.once("DELETE", f"/alarms/{check_name(name)}", {})

    async def fork(
        self, name: str | None = None, *, snapshot: str | None = None, timeout_s: float = DEFAULT_TIMEOUT_S
    ) -> "AsyncActor":
        """A new actor with this one's memory, processes and files, as they are now or were at a named snapshot."""
        name = _new_name(self.name) if name is None else check_name(name)
        await self._change("POST", "/fork", {"to": name, "snapshot": snapshot}, timeout_s)
        return AsyncActor(self._api, ActorCalls(self._calls.transport, name, self.namespace))

    async def save(self, template: str) -> None:
        """Make a template of its present files, its own volumes' too. It runs on, and its memory is not saved."""
        from berth.client.builds import save

        await save(self._calls.transport, self.name, self.namespace, check_name(template))

    async def snapshot(self, name: str, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """Keep its present state under a name, for `rollback` and `fork`."""
        await self._change("PUT", f"/snapshots/{check_name(name)}", {}, timeout_s)

    async def delete_snapshot(self, name: str) -> None:
        await self._calls.once("DELETE", f"/snapshots/{check_name(name)}", {})

    async def rollback(self, snapshot: str, *, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """Go back to a named snapshot. `resume(source="previous")` undoes that."""
        await self._change("POST", "/rollback", {"snapshot": check_name(snapshot)}, timeout_s)

    async def delete(self, *, wait: bool = True, timeout_s: float = DEFAULT_TIMEOUT_S) -> None:
        """With its snapshots. Its forks keep theirs."""
        await self._api.delete(Kind.ACTOR, self.name, namespace=self.namespace)
        if wait:
            await self._api.wait(Kind.ACTOR, self.name, "deleted", namespace=self.namespace, timeout_s=timeout_s)

    # Ports.

    async def token(self) -> str:
        """What the router demands for this actor, where it demands anything. It opens nothing else."""
        return str((await self._calls.repeatable("POST", "/token", {}))["token"])

    async def endpoint(self, port: int | None = None) -> Endpoint:
        """The router's URL and the headers that lead to a port, or to `$PORT`. It needs no DNS."""
        reply = await self._whereabouts()
        router, token = secured(reply["router"]), reply["token"]
        headers = {"Host": f"{self._labels(port)}.localhost", "X-Berth-Token": token}
        tls = router_context(await self._api.authority()) if router.startswith("https:") else None
        return Endpoint(router, headers, tls)

    async def url(self, port: int | None = None) -> str:
        """For a browser or curl: under the namespace's wildcard Route, or else under the router's own name."""
        labels, reply = self._labels(port), await self._whereabouts(port)
        if routed := reply.get("url"):
            return str(routed)
        router = urlsplit(secured(reply["router"]))
        host = "localhost" if is_loopback(router.hostname or "") else router.hostname or ""
        if ":" in host or host.replace(".", "").isdigit():
            raise Conflict(
                f"The router has only the address {host}, and no wildcard Route names this actor, so it has no URL. "
                f"Apply a Route with a host such as *.apps.example.com, or send the header `Host: {labels}` to "
                f"{router.geturl()}, as the SDK's `endpoint()` does."
            )
        return f"{router.scheme}://{labels}.{host}{f':{router.port}' if router.port else ''}"

    def _labels(self, port: int | None) -> str:
        if port is not None and not 0 < port < 2**16:
            raise Invalid(f"{port} is not a port. Give one from 1 to 65535.")
        return f"{self.name}.{self.namespace}" + ("" if port is None else f".p{port}")

    async def _whereabouts(self, port: int | None = None) -> Json:
        reply: Json = await self._calls.repeatable("POST", "/token", {"port": port})
        if reply["router"] is None:
            raise Unavailable("No node has a router. See `berth get nodes`.")
        return reply

    async def _change(self, method: str, route: str, query: Json, timeout_s: float) -> None:
        await self._calls.once(method, route, query | {"timeout": f"{timeout_s:.3f}"}, None, timeout_s + WAKE_TIMEOUT_S)


def _new_name(stem: str) -> str:
    return f"{stem[:50]}-{os.urandom(5).hex()}"


def _duration(given: Duration | None) -> str | None:
    return given if given is None or isinstance(given, str) else f"{given:.3f}".rstrip("0").rstrip(".") + "s"
