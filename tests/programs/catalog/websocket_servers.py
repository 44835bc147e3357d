"""Node with `ws`, uvicorn with Starlette, and Java with Jetty. Each answers the same five commands in JSON."""

import base64
import subprocess
import tempfile
from pathlib import Path

from tests.programs import outside
from tests.programs.install import NODE_MODULES, PYTHON
from tests.programs.program import Program, source

JETTY = ("client", "http", "io", "server", "util", "websocket-api", "websocket-client", "websocket-common")
JARS = ("servlet-api", *(f"jetty9-{part}" for part in (*JETTY, "websocket-server", "websocket-servlet")))


class WebSocketServer(Program):
    async def connect(self, stack):
        self._socket = await self.websocket(stack)

    async def _ask(self, command, argument=""):
        await self._socket.send_str(f"{command} {argument}")
        return await self._socket.receive_json()

    async def set_up(self):
        await self._ask("dial", outside.URL)

    async def append(self, number):
        assert await self._ask("append", number) == number

    async def entries(self, start):
        return await self._ask("entries", start)

    async def clients(self):
        return await self._ask("clients")

    async def call_out(self):
        return await self._ask("call")


class Node(WebSocketServer):
    @staticmethod
    def task():
        return {
            "command": ["node", "server.js"],
            "env": {"NODE_PATH": str(NODE_MODULES)},
            "files": {name: source(name) for name in ("server.js", "caller.js")},
            "ready": {"http": "/"},
        }


class Uvicorn(WebSocketServer):
    @staticmethod
    def task():
        return {
            "command": [f"{PYTHON}/bin/uvicorn", "--host=0.0.0.0", "--port=$(PORT)", "server:app"],
            "files": {name: source(name) for name in ("server.py", "caller.py")},
            "ready": {"tcp": True},
        }


class Java(WebSocketServer):
    @staticmethod
    def task():
        class_path = ":".join(f"/usr/share/java/{name}.jar" for name in JARS)
        return {
            "command": ["java", "-classpath", f".:{class_path}", "Server"],
            "binaryFiles": compiled("Server.java", class_path),
            "ready": {"tcp": True},
        }


def compiled(name, class_path="."):
    """The classes of a Java source, as a task's `binaryFiles`."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["/usr/bin/javac", "-cp", class_path, "-d", folder, Path(__file__).with_name(name)], check=True)
        return {path.name: base64.b64encode(path.read_bytes()).decode() for path in Path(folder).iterdir()}
