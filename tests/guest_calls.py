"""A plain, blocking caller of a guest, built on the standard library's HTTP so that it checks the guest's."""

import http.client
import itertools
import json
from contextlib import closing, contextmanager
from dataclasses import dataclass
from urllib.parse import urlencode

_ids = itertools.count()


@dataclass
class Ran:
    out: bytes = b""
    err: bytes = b""
    lost: int = 0
    pid: int | None = None
    code: int | None = None
    timed_out: bool = False
    out_of_memory: bool = False


def frames(response):
    while head := response.read(5):
        payload = response.read(size := int.from_bytes(head[1:], "big"))
        assert len(payload) == size <= 256 << 10
        yield (kind := head[:1].decode()), json.loads(payload) if kind in "SLX" else payload


def gather(stream, until=None):
    ran = Ran()
    for kind, value in stream:
        if kind == "S":
            ran.pid = value["pid"]
        elif kind == "X":
            ran.code, ran.timed_out = value["exitCode"], value["timedOut"]
            ran.out_of_memory = value.get("outOfMemory", False)
        ran.out += value if kind == "O" else b""
        ran.err += value if kind == "E" else b""
        ran.lost += value["bytes"] if kind == "L" else 0
        if until and until in ran.out:
            break
    return ran


class Calls:
    def __init__(self, connect):
        """`connect` gives a socket on which the key has been accepted."""
        self.connect = connect

    @contextmanager
    def open(self, method, target, body=None, /, **query):
        with closing(http.client.HTTPConnection("guest")) as connection:
            connection.sock = self.connect()
            connection.sock.settimeout(60)
            connection.request(method, f"{target}?{urlencode(query)}", body)
            with connection.getresponse() as response:
                assert response.chunked
                yield response

    def call(self, method, target, body=None, /, **query):
        with self.open(method, target, body, **query) as response:
            data = response.read()
            assert response.status == 200, data
            return json.loads(data) if response.getheader("Content-Type") == "application/json" else data

    def refusal(self, method, target, body=None, /, **query):
        with self.open(method, target, body, **query) as response:
            error = json.load(response)
            assert {"Invalid": 400, "NotFound": 404, "Conflict": 409, "Failed": 422}[error["code"]] == response.status
            return error["code"]

    @contextmanager
    def start(self, script, **options):
        command = ["sh", "-c", script] if isinstance(script, str) else script
        with self.open("POST", "/commands", json.dumps({"id": f"c{next(_ids)}", "command": command, **options})) as got:
            assert got.status == 200, got.read()
            yield frames(got)

    def run(self, script, **options):
        with self.start(script, **options) as stream:
            return gather(stream)

    def output(self, name, offset=0, until=None):
        with self.open("GET", f"/commands/{name}/output", offset=offset) as response:
            return gather(frames(response), until)

    def wait(self, name):
        with self.open("GET", f"/commands/{name}/wait") as response:
            return gather(frames(response))

    def feed(self, name, data, close=False):
        return self.call("POST", f"/commands/{name}/stdin", data, close=str(close).lower())

    def commands(self):
        return {item["id"]: item for item in self.call("GET", "/commands")["items"]}

    def tunnel(self, port):
        connection = self.connect()
        connection.settimeout(60)
        connection.sendall(b"CONNECT :%d HTTP/1.1\r\n\r\n" % port)
        return connection, connection.recv(19)
