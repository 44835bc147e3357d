"""The benchmarks' HTTP client, and the check that each answer comes from the right actor with its memory intact."""

import json
import socket
from collections import Counter
from contextlib import closing

import httptools

from benchmarks.harness.results import Failure
from berth.model.attempts import Address

_TIMEOUT_S = 60


class Connection:
    """As thin as can be: the client's own time is on both sides of a ratio, and pulls it towards 1."""

    def __init__(self, address: Address, timeout_s: float = _TIMEOUT_S) -> None:
        self._socket = socket.socket()
        self._socket.settimeout(timeout_s)
        try:
            self._socket.connect((address.host, address.port))
        except OSError:
            self.close()
            raise

    def get(self, actor: str, path: str = "/") -> bytes:
        self._socket.sendall(f"GET {path} HTTP/1.1\r\nHost: {actor}.default\r\n\r\n".encode())
        response = _Response()
        parser = httptools.HttpResponseParser(response)
        while not response.complete:
            if not (chunk := self._socket.recv(65536)):
                raise ConnectionError(f"The connection to {actor} closed before its answer had ended.")
            parser.feed_data(chunk)
        if (status := parser.get_status_code()) != 200:
            raise Failure(f"A request to {actor} got {status}: {response.body.decode(errors='replace')}")
        return response.body

    def close(self) -> None:
        self._socket.close()


class _Response:
    body = b""
    complete = False

    def on_body(self, chunk: bytes) -> None:
        self.body += chunk

    def on_message_complete(self) -> None:
        self.complete = True


def fetch(address: Address, actor: str, path: str, timeout_s: float = _TIMEOUT_S) -> bytes:
    with closing(Connection(address, timeout_s)) as connection:
        return connection.get(actor, path)


class Tally:
    """What each counter must say next. One that was started afresh or rolled back fails the benchmark."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def check(self, actor: str, answer: bytes) -> None:
        self._counts[actor] += 1
        if json.loads(answer) != (expected := {"actor": actor, "count": self._counts[actor]}):
            raise Failure(f"Expected {json.dumps(expected)}, and got {answer.decode().strip()}.")
