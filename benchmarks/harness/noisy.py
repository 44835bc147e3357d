"""A tenant that does its worst with an editor's token for one namespace, in a process of its own.

It goes only to the API and the router that it is given, which must be on loopback. It prints `ready` once it has done
each thing, and stops when its input ends or its time is up. Its last line says how often it has done each.
"""

import asyncio
import json
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from contextlib import ExitStack, aclosing, contextmanager, suppress
from pathlib import Path
from urllib.parse import urlsplit

from berth import AsyncActor, AsyncClient, BerthError, connect_async
from berth.client import Json
from berth.net.addresses import is_loopback

NAMESPACE = "noisy"
MAX_S = 80
"""Nothing that it starts runs for longer, whatever becomes of it."""
PAUSE_S = 0.1

_FORK_BOMB = "f() { if [ $1 -gt 0 ]; then f $(($1 - 1)) & f $(($1 - 1)) & fi; sleep 3; wait; }; f 8"
_HOG = "import time; kept = [b'x' * (1 << 20) for _ in range(3000)]; time.sleep(1)"
_LISTENER = f"import socket, time; s = socket.create_server(('', 9000), backlog=4096); time.sleep({MAX_S})"


class Tenant:
    def __init__(self, client: AsyncClient, api: str, router: str, scale: int) -> None:
        self._client, self._api, self._router, self._scale = client, urlsplit(api), urlsplit(router), scale
        assert is_loopback(self._api.hostname or "")
        assert is_loopback(self._router.hostname or "")
        self.done: Counter[str] = Counter()
        self.deeds: dict[Callable[[], Awaitable[object]], int] = {
            self.spin: 1,
            self.fork: 1,
            self.hog_memory: 1,
            self.fill_disk: 1,
            self.apply_many: 2,
            self.wake_another: 1,
            self.flood: 8 * scale,
            self.watch: 25 * scale,
            self.half_head: 25 * scale,
            self.hold_request: 25 * scale,
        }
        """With how many of each go on at once."""

    async def prepare(self) -> None:
        task = {"passive": True, "resources": {"memory": "32Mi"}, "limits": {"memory": "4Gi", "processes": 128}}
        chatter = {"task": {"image": "host", "command": ["timeout", str(MAX_S), "yes"], "stopGrace": "0s"}}
        boxes = (_document("Actor", name, {"template": "box"}) for name in ("spin", "fork", "memory", "disk"))
        await self._client.apply(
            [_document("ActorTemplate", "box", {"task": task}), *boxes, _document("Job", "chatter", chatter)]
        )
        await self._box("spin").start(["python3", "-S", "-c", _LISTENER])

    async def repeat(self, deed: Callable[[], Awaitable[object]]) -> None:
        while True:
            try:
                await deed()
            except (BerthError, OSError):
                await asyncio.sleep(PAUSE_S)

    def _box(self, name: str) -> AsyncActor:
        return self._client.actors.named(name, namespace=NAMESPACE)

    async def _run(self, deed: str, box: str, script: str) -> None:
        command = await self._box(box).start(["timeout", "-s", "KILL", str(MAX_S), "sh", "-c", script])
        self.done[deed] += 1
        await command.wait()

    async def spin(self) -> None:
        await self._run("spin", "spin", "while :; do :; done & " * 2 * self._scale + "wait")

    async def fork(self) -> None:
        await self._run("fork", "fork", _FORK_BOMB)

    async def hog_memory(self) -> None:
        await self._run("hog_memory", "memory", f'exec python3 -S -c "{_HOG}"')

    async def fill_disk(self) -> None:
        await self._run("fill_disk", "disk", "head -c 200M /dev/zero >/var/big && sync /var/big; rm /var/big")

    async def apply_many(self) -> None:
        spec, labels = {"template": "box"}, {"round": str(self.done["apply_many"])}
        await self._client.apply([_document("Actor", f"a{n}", spec, labels) for n in range(250 * self._scale)])
        self.done["apply_many"] += 1

    async def wake_another(self) -> None:
        box = self._box(f"a{self.done['wake_another'] % (2 * self._scale)}")
        await box.keep_awake(MAX_S)
        await box.start(["timeout", str(MAX_S), "sh", "-c", "while :; do :; done"])
        self.done["wake_another"] += 1
        if self.done["wake_another"] >= 2 * self._scale:
            await box.suspend()

    async def flood(self) -> None:
        await self._client.get("actor", "spin", namespace=NAMESPACE)
        self.done["flood"] += 1

    async def watch(self) -> None:
        async with aclosing(self._client.watch("job", namespace=NAMESPACE)) as changes:
            async for _ in changes:
                self.done["watch"] += 1

    async def half_head(self) -> None:
        address = self._api if self.done["half_head"] % 2 else self._router
        await self._hold("half_head", address.hostname, address.port, "GET / HTTP/1.1\r\nHost: x")

    async def hold_request(self) -> None:
        request = f"GET / HTTP/1.1\r\nHost: spin.{NAMESPACE}.p9000.localhost\r\n\r\n"
        await self._hold("hold_request", self._router.hostname, self._router.port, request)

    async def _hold(self, deed: str, host: str | None, port: int | None, sent: str) -> None:
        self.done[deed] += 1
        reader, writer = await asyncio.open_connection(host, port)
        try:
            writer.write(sent.encode())
            await reader.read(1)
        finally:
            writer.close()
        await asyncio.sleep(PAUSE_S)


def _document(kind: str, name: str, spec: Json, labels: dict[str, str] | None = None) -> Json:
    metadata = {"name": name, "namespace": NAMESPACE, "labels": labels or {}}
    return {"apiVersion": "berth/v1", "kind": kind, "metadata": metadata, "spec": spec}


async def _main(router: str, scale: int) -> None:
    told = asyncio.Event()
    asyncio.get_running_loop().add_reader(sys.stdin, told.set)
    async with connect_async() as client:
        tenant = Tenant(client, os.environ["BERTH_SERVER"], router, scale)
        await tenant.prepare()
        work = [asyncio.create_task(tenant.repeat(deed)) for deed, count in tenant.deeds.items() for _ in range(count)]
        with suppress(TimeoutError):
            async with asyncio.timeout(MAX_S):
                while not (told.is_set() or all(tenant.done[deed.__name__] for deed in tenant.deeds)):  # noqa: ASYNC110
                    await asyncio.sleep(PAUSE_S)
                print("ready", flush=True)
                await told.wait()
        print(json.dumps(tenant.done if told.is_set() else {}), flush=True)
        for each in work:
            each.cancel()
        await asyncio.wait(work)


@contextmanager
def doing_its_worst(api: str, router: str, token: str, scale: int) -> Iterator[dict[str, int]]:
    """Gives what it has done, which is filled in at the end. That stays empty if its time ran out before."""
    command = [sys.executable, "-m", "benchmarks.harness.noisy", router, str(scale)]
    environment = os.environ | {"BERTH_SERVER": api, "BERTH_TOKEN": token}
    done: dict[str, int] = {}
    with ExitStack() as stack:
        root, pipe = Path(__file__).parents[2], subprocess.PIPE
        process = stack.enter_context(subprocess.Popen(command, cwd=root, env=environment, stdin=pipe, stdout=pipe))
        stack.callback(process.kill)
        assert process.stdin
        assert process.stdout
        if (said := process.stdout.readline()) != b"ready\n":
            raise BerthError(f"The noisy tenant did not get to do all that it does. It said: {said!r}")
        yield done
        process.stdin.close()
        done |= json.loads(process.stdout.readline())


if __name__ == "__main__":
    asyncio.run(_main(sys.argv[1], int(sys.argv[2])))
