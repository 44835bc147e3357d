"""Jupyter Server, spoken to as a notebook's page does. The list is a pandas DataFrame in its kernel."""

import json
import uuid

from tests.programs import outside
from tests.programs.install import PYTHON
from tests.programs.program import Program, source

TOKEN = "only-for-tests"


class Jupyter(Program):
    @staticmethod
    def task():
        options = ["--ip=0.0.0.0", "--port=$(PORT)", "--allow-root", f"--IdentityProvider.token={TOKEN}"]
        return {
            "command": [f"{PYTHON}/bin/jupyter-server", *options],
            "files": {"caller.py": source("caller.py")},
            "ready": {"http": "/api"},
        }

    async def connect(self, stack):
        kernels = await self._api("GET", "kernels") or [await self._api("POST", "kernels")]
        (self._kernel,) = (f"kernels/{kernel['id']}" for kernel in kernels)
        self._session = uuid.uuid4().hex
        self._socket = await self.websocket(
            stack, f"/api/{self._kernel}/channels", params={"token": TOKEN, "session_id": self._session}
        )

    async def _api(self, method, path):
        endpoint = await self.actor.endpoint()
        options = {"headers": endpoint.headers, "params": {"token": TOKEN}, "raise_for_status": True}
        async with self.library.request(method, f"{endpoint.url}/api/{path}", **options) as response:
            return await response.json()

    async def execute(self, code="", result="None"):
        """Run a cell, and give the value of an expression, which must print as JSON or be None."""
        header = {"msg_id": uuid.uuid4().hex, "msg_type": "execute_request", "session": self._session, "version": "5.3"}
        content = {"code": code, "silent": True, "user_expressions": {"json": f"__import__('json').dumps({result})"}}
        request = {"channel": "shell", "header": header, "parent_header": {}, "metadata": {}, "content": content}
        await self._socket.send_json(request)
        while True:
            reply = await self._socket.receive_json()
            if reply["channel"] == "shell" and reply["parent_header"]["msg_id"] == header["msg_id"]:
                break
        assert reply["content"]["status"] == "ok", reply["content"]
        value = reply["content"]["user_expressions"]["json"]
        assert value["status"] == "ok", value
        return json.loads(value["data"]["text/plain"].strip("'"))

    async def set_up(self):
        await self.execute("import pandas; frame = pandas.DataFrame({'number': []}, dtype='int64')")
        await self.execute(f"from caller import Caller; caller = Caller({outside.URL!r})")

    async def append(self, number):
        await self.execute(f"frame.loc[len(frame)] = {number}")

    async def entries(self, start):
        return await self.execute(result=f"frame.number[{start}:].tolist()")

    async def clients(self):
        return (await self._api("GET", self._kernel))["connections"]

    async def call_out(self):
        return await self.execute("answered = await caller.call()", result="answered")
