"""The actor that the contract tests run: it evaluates the Python expression in each request's body."""

import os
import socket
import subprocess
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

NAME_FILE = Path(os.environ["BERTH_ACTOR_FILE"])
held_open = NAME_FILE.open("rb", buffering=0)
held_open.read()
memory = []


def reaches(host, port, kind=socket.SOCK_STREAM):
    try:
        with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind) as caller:
            caller.settimeout(0.3)
            caller.connect((host, port))
            caller.send(b"hello")
    except OSError:
        return False
    return True


def shell(script):
    return subprocess.run(script, shell=True, capture_output=True, text=True).stdout


class Evaluate(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        expression = self.rfile.read(int(self.headers["Content-Length"]))
        answer = repr(eval(expression, globals() | {"caller": self.client_address[0]})).encode()
        self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(answer), answer))


# In a sandbox 127.0.0.1 is the sandbox's own, and on the host nothing else should be listened on.
HOST = "" if NAME_FILE.is_relative_to("/run/berth") else "127.0.0.1"
ThreadingHTTPServer((HOST, int(os.environ["PORT"])), Evaluate).serve_forever()
