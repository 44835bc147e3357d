"""A stream's worker. It runs inside a task, so it uses the standard library alone.

A test steers it with files in the folder `$STEERING`.
"""

import json
import os
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

STEERING = Path(os.environ["STEERING"])
WHO = {"attempt": os.environ["BERTH_ATTEMPT"], "version": os.environ["BERTH_PARAM_VERSION"]}


def flagged(flag):
    return any((STEERING / f"{flag}.{whom}").exists() for whom in ("all", *WHO.values()))


def spin():
    while True:
        until = time.monotonic() + 0.02
        while flagged("busy") and time.monotonic() < until:
            pass
        time.sleep(0.05)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/berth/heartbeat":
            figures = {"counters": {"received": 10, "dropped": 3}, "metrics": {"lag": 100 * flagged("behind")}}
            self.answer(figures, 503 if flagged("mute") else 200)
        elif self.path == "/env":
            self.answer(dict(os.environ))
        else:
            self.send_response(200)
            self.send_header("Content-Type", "text/event-stream")
            self.end_headers()
            while True:
                self.wfile.write(f"data: {json.dumps(WHO)}\n\n".encode())
                time.sleep(0.05)

    def answer(self, value, status=200):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(value).encode())

    def log_message(self, *_):
        pass


print("{BERTH_STAGE}/{BERTH_INDEX} starts".format_map(os.environ), flush=True)
threading.Thread(target=spin, daemon=True).start()
ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Handler).serve_forever()
