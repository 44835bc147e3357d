"""The program of a `Puppet`. It runs inside a task, so it uses the standard library alone.

A test steers it with flags, which are files in the folder `$STAGE`, and reads what it did in the diary there.
"""

import json
import os
import signal
import time
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME, VERSION, ATTEMPT = os.environ["NAME"], os.environ["VERSION"], os.environ["BERTH_ATTEMPT"]
STAGE = Path(os.environ["STAGE"])
ON_THE_HOST = STAGE.exists()


def flagged(flag):
    return any((STAGE / f"{NAME}.{flag}.{whom}").exists() for whom in ("all", VERSION, ATTEMPT))


def note(event):
    print(VERSION, event, flush=True)
    if ON_THE_HOST:
        with (STAGE / "diary").open("a") as diary:
            diary.write(f"{NAME} {event}\n")


def stop(*_):
    note("stops")
    while flagged("lingering"):
        time.sleep(0.02)
    note("exits")
    os._exit(1)


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        match self.path.split("/", 2)[1:]:
            case ["ready"]:
                self.answer(None, 503 if flagged("unready") else 200)
            case ["live"]:
                self.answer(None, 503 if flagged("ill") else 200)
            case ["who"]:
                self.answer({"node": os.environ["BERTH_NODE"], "pid": os.getpid()})
            case ["db"]:
                dependency = HTTPConnection(os.environ["DB_ADDR"])
                dependency.request("GET", "/who", headers={"Connection": "close"})
                self.answer(json.load(dependency.getresponse()))
            case ["env"]:
                self.answer(dict(os.environ))
            case ["file", path]:
                self.answer(Path(path).read_text())
            case ["say", words]:
                self.answer(print(words, flush=True))
            case ["held"]:
                note("holds a request")
                while flagged("holding"):
                    time.sleep(0.02)
                self.answer(VERSION)
            case _:
                self.answer({"version": VERSION, "attempt": ATTEMPT, "pid": os.getpid()})

    def answer(self, value, status=200):
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


signal.signal(signal.SIGTERM, stop)
signal.signal(signal.SIGUSR1, lambda *_: os._exit(7))
server = ThreadingHTTPServer(("127.0.0.1" if ON_THE_HOST else "", int(os.environ["PORT"])), Handler)
note("starts")
server.serve_forever()
