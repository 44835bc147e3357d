"""One actor as its user meets it: through the router, and in the API."""

import asyncio
import json
import time
from contextlib import closing, contextmanager
from datetime import datetime
from http.client import HTTPConnection
from typing import NamedTuple

import aiohttp

from tests.e2e.harness.waiting import PATIENCE_S, eventually


class Reply(NamedTuple):
    status: int
    headers: dict
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def fetch(address, method, path, body=None, headers=None):
    """One HTTP request, on a connection of its own."""
    with closing(HTTPConnection(*address, timeout=PATIENCE_S)) as connection:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return Reply(response.status, dict(response.headers), response.read())


def talk_over_websocket(router_url, host, *messages):
    """The answer to each message, on one WebSocket that must close in good order."""

    async def talk():
        url, answers = f"{router_url}/socket", []
        async with aiohttp.ClientSession() as session, session.ws_connect(url, headers={"Host": host}) as socket:
            for message in messages:
                await socket.send_str(message)
                answers.append(await socket.receive_str())
        assert socket.close_code == 1000
        return answers

    return asyncio.run(talk())


class Actor:
    def __init__(self, cluster, name, entry=None):
        self.name, self.host = name, f"{name}.default.localhost"
        self._cluster, self._entry = cluster, entry or cluster

    # Through the router.

    def via(self, node):
        """The same actor, with requests that enter at this node."""
        return Actor(self._cluster, self.name, node)

    def request(self, method="POST", path="/count", body=None):
        return fetch(self._entry.router, method, path, body, {"Host": self.host})

    def ask(self):
        """Have it count one more, and return all that it says."""
        reply = self.request()
        assert reply.status == 200, reply.body
        assert reply.json["actor"] == self.name
        return reply.json

    def count(self, times=1):
        return [self.ask()["count"] for _ in range(times)][-1]

    @contextmanager
    def listening(self):
        """An open event stream, which keeps the actor busy."""
        with closing(HTTPConnection(*self._entry.router, timeout=PATIENCE_S)) as connection:
            connection.request("GET", "/events", headers={"Host": self.host})
            with connection.getresponse() as response:
                assert (response.status, response.headers["Content-Type"]) == (200, "text/event-stream")
                yield (int(line.removeprefix(b"data: ")) for line in response if line.strip())

    # In the API.

    @property
    def status(self):
        return self._cluster.status("actor", self.name)

    @property
    def state(self):
        return self.status["state"]

    @property
    def attempt(self):
        (instance,) = self.status["instances"]
        return instance["attempt"]

    @property
    def node(self):
        (name,) = self._cluster.places("actor", self.name)
        return next(machine for machine in self._cluster.machines if machine.name == name)

    @property
    def events(self):
        events = self._cluster.client.events(kind="actor", name=self.name, after=self._cluster.last_cleared)
        return [event["reason"] for event in events]

    def wait(self, state):
        return self._cluster.wait("actor", self.name, state)

    def suspend(self):
        """Returns the id of the snapshot."""
        status = self._cluster.client.suspend(self.name)["status"]
        assert status["state"] == "Suspended"
        return status["snapshot"]["id"]

    def save(self):
        """Suspend it, and wait for the server's copy of the snapshot."""
        snapshot = self.suspend()
        eventually(lambda: self.status["snapshot"]["stored"])
        return snapshot

    @property
    def saved_at(self):
        return datetime.fromisoformat(shown).timestamp() if (shown := self.status.get("savedAt")) else 0

    def until_saved(self, within_s=PATIENCE_S):
        """Wait for an automatic save that holds all that it has done so far."""
        now = time.time()
        eventually(lambda: self.saved_at >= now, within_s=within_s)

    def resume(self, source="latest"):
        self._cluster.client.resume(self.name, source=source)

    def delete(self):
        self._cluster.delete("actor", self.name)
