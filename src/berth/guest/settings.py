"""What the agent tells a guest at its start, in `settings.json` beside its code. Both are of one release."""

from __future__ import annotations

import json
import os


class Settings:
    def __init__(self, path: str) -> None:
        with open(path, "rb") as file:
            given = json.load(file)
        self.folder = os.fsencode(given["folder"])
        self.environment = {os.fsencode(name): os.fsencode(value) for name, value in given["environment"].items()}
        self.user = os.fsencode(given.get("user", ""))
        """Whom a request acts as if it names nobody. Empty is the guest's own user."""
        self.kernels: list[str] = given.get("kernels", [])
        """The languages whose default contexts start with the guest."""
        self.key_file = os.fsencode(given["key_file"])
        self.usage_file = os.fsencode(given.get("usage_file", ""))
        """Where a sandbox reads how much memory the host counts against its limit."""
        self.socket: str = given.get("socket", "")
        """Where it listens if it is a plain process."""
        self.host: bytes = given.get("host", "").encode()
        self.port: int = given.get("port", 0)
        self.sandboxed = not self.socket
        self.command: list[str] = given.get("command", [])
        """The one that runs the guest for good."""
        self.copies: dict[str, str] = given.get("copies", {})
        """The files that must first be copied into the sandbox for that, and where to."""
        self.provision_with: str = given.get("provision_with", "")
        """If the sandbox is to get a user and `sudo`: the Python that runs that."""
