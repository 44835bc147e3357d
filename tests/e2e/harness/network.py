"""A private network: a namespace for each machine, and a switch in one more, where the test itself sits.

Nothing here touches the host's own network. No namespace has a name, so each goes with its last process.
"""

import ctypes
import os
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

TOOLS = ("ip", "nft", "nsenter", "unshare")
USER = "198.18.0.1"
CLONE_NEWNET = 0x40000000

CUT = f"""
table ip cut {{
    chain inward {{
        type filter hook input priority 0
        iifname "eth0" ip saddr != {USER} drop
    }}
    chain outward {{
        type filter hook output priority 0
        oifname "eth0" ip daddr != {USER} drop
    }}
}}
"""


class Namespace:
    """It is held open by a process that ends with this one."""

    def __init__(self, stack):
        command = ["unshare", "--net", "sh", "-c", "echo made; exec cat"]
        holder = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        if not holder.stdout.readline():
            pytest.skip("a network namespace cannot be made")
        self.path = Path(f"/proc/{holder.pid}/ns/net")
        self.prefix = ("nsenter", f"--net={self.path}")
        self.ip("link set lo up")

    def ip(self, *lines):
        subprocess.run([*self.prefix, "ip", "-batch", "-"], input="\n".join(lines), text=True, check=True)

    def nft(self, rules):
        subprocess.run([*self.prefix, "nft", "--file", "-"], input=rules, text=True, check=True)


class Site(Namespace):
    """Where one machine stands."""

    def __init__(self, stack, switch, number):
        super().__init__(stack)
        self.address = f"198.18.0.{number}"
        switch.ip(
            f"link add name port{number} type veth peer name eth0 netns {self.path}",
            f"link set port{number} master switch up",
        )
        self.ip(f"address add {self.address}/24 dev eth0", "link set eth0 up")

    @contextmanager
    def cut_off(self):
        """Packets to and from other machines vanish. The test still gets through, as a user on the site would."""
        self.nft(CUT)
        try:
            yield
        finally:
            self.nft("delete table ip cut")

    @contextmanager
    def cut_off_from(self, port):
        """Its packets to that TCP port vanish, on any machine."""
        self.nft(f"table ip port {{ chain outward {{ type filter hook output priority 0; tcp dport {port} drop; }}; }}")
        try:
            yield
        finally:
            self.nft("delete table ip port")

    @contextmanager
    def silent_towards(self, other):
        """Its packets to that machine vanish."""
        rule = f"type filter hook output priority 0; ip daddr {other.address} drop"
        self.nft(f"table ip silent {{ chain outward {{ {rule}; }}; }}")
        try:
            yield
        finally:
            self.nft("delete table ip silent")


class Network:
    """Within its `with`, this thread is on the switch, and so are the threads and commands that it starts."""

    def __enter__(self):
        if os.geteuid() != 0 or not all(map(shutil.which, TOOLS)):
            pytest.skip(f"network namespaces need root, and {', '.join(TOOLS)}")
        with ExitStack() as stack:
            self._switch, self._sites = Namespace(stack), {}
            self._switch.ip("link add name switch type bridge", f"address add {USER}/24 dev switch")
            self._switch.ip("link set switch up")
            stack.callback(_enter, stack.enter_context(Path("/proc/thread-self/ns/net").open()))
            _enter(stack.enter_context(self._switch.path.open()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._stack.close()

    def __getitem__(self, name):
        if name not in self._sites:
            self._sites[name] = Site(self._stack, self._switch, 2 + len(self._sites))
        return self._sites[name]


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter {namespace.name}")
