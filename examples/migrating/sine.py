"""Serves points of a sine wave as server-sent events, in place of the Java artifact of mantis.json.

berth apply -f examples/migrating/mantis.json --command "python3 $PWD/examples/migrating/sine.py"
"""

import itertools
import json
import math
import os
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

AMPLITUDE = float(os.environ["BERTH_PARAM_AMPLITUDE"])


class Sine(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        with suppress(ConnectionError):
            for x in itertools.count():
                point = {"x": x, "y": round(AMPLITUDE * math.sin(x), 3)}
                self.wfile.write(f"data: {json.dumps(point)}\n\n".encode())
                time.sleep(0.1)


ThreadingHTTPServer(("127.0.0.1", int(os.environ["PORT"])), Sine).serve_forever()
