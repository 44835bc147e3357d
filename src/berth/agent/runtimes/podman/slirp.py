"""A network by slirp4netns for Podman 6, which no longer makes one. The container joins it by `--network=ns:`.

Neither of Podman's own would do: it refuses pasta to root, and a bridge has no way to the node's loopback. The two
processes here are in the task's cgroup, so they outlive the agent and end with the task.
"""

import asyncio
import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from berth.agent.host import HostError, TaskFault
from berth.agent.linux.spawn import OWN_MOUNTS, run
from berth.agent.runtimes.podman.network import HOST_LOOPBACK, NETWORK, PUBLISH, PUBLISH_ALL, SLIRP, Flag

MAX_FORWARDS = 256

_RESOLVER = "10.0.2.3"
_SOCKET = "slirp.sock"
_OPTIONS = ("--configure", "--mtu=65520", "--enable-sandbox", "--enable-seccomp", "--ready-fd=3")
_PUBLISHED = re.compile(
    r"(?:(?P<address>[\d.]+):)?(?P<host>\d{1,5})(?:-(?P<host_end>\d{1,5}))?"
    r":(?P<guest>\d{1,5})(?:-(?P<guest_end>\d{1,5}))?(?:/(?P<protocol>tcp|udp))?",
    re.ASCII,
)

# Each `$(...)` ends when its program has closed the pipe, which it does once it is ready.
_START = """\
holder=$(unshare --net sh -c 'echo $$; exec sleep infinity >/dev/null 2>&1' </dev/null &)
[ "$("$@" "$holder" tap0 3>&1 >slirp.log 2>&1 </dev/null &)" = 1 ] || { cat slirp.log; exit 1; }
echo "$holder"
"""


class Forward(NamedTuple):
    """By the names of slirp4netns's API."""

    proto: str
    host_addr: str
    host_port: int
    guest_port: int


async def start(flags: Sequence[Flag], folder: Path, join: Sequence[Path]) -> list[Flag]:
    """Make the network that `flags` ask Podman for, and return the flags that join it."""
    forwards = forwards_in(flags)
    closed = [] if _allows_host_loopback(flags) else ["--disable-host-loopback"]
    command = (*OWN_MOUNTS, SLIRP, *_OPTIONS, *closed, f"--api-socket={_SOCKET}")
    outcome = await run(*command, script=_START, folder=folder, join=join)
    outcome.require(f"Could not make the container's network. {SLIRP} says:")
    for forward in forwards:
        await _add(forward, folder)
    others = [flag for flag in flags if flag.name not in (NETWORK, PUBLISH)]
    resolver = [] if any(flag.name == "--dns" for flag in flags) else [Flag("--dns", _RESOLVER)]
    return [*others, *resolver, Flag(NETWORK, f"ns:/proc/{outcome.output.split()[-1]}/ns/net")]


def forwards_in(flags: Sequence[Flag]) -> list[Forward]:
    forwards: list[Forward] = []
    for flag in flags:
        if flag.name == PUBLISH_ALL:
            raise _unsupported(flag)
        if flag.name == PUBLISH:
            forwards += _forwards_of(flag)
        if len(forwards) > MAX_FORWARDS:
            raise _unsupported(flag, f"which makes more than {MAX_FORWARDS} ports")
    return list(dict.fromkeys(forwards))


def _forwards_of(flag: Flag) -> Iterator[Forward]:
    if not (found := _PUBLISHED.fullmatch(flag.value)):
        raise _unsupported(flag)
    hosts, guests = (
        range(int(found[side]), int(found[f"{side}_end"] or found[side]) + 1) for side in ("host", "guest")
    )
    if not (hosts and len(hosts) == len(guests) and all(each[0] > 0 and each[-1] < 2**16 for each in (hosts, guests))):
        raise _unsupported(flag)
    for host, guest in zip(hosts, guests, strict=True):
        yield Forward(found["protocol"] or "tcp", found["address"] or "0.0.0.0", host, guest)


def _allows_host_loopback(flags: Sequence[Flag]) -> bool:
    network = [flag for flag in flags if flag.name == NETWORK][-1]
    settings = set(network.value.partition(":")[2].split(","))
    if settings - {"", HOST_LOOPBACK, "allow_host_loopback=false"}:
        raise _unsupported(network, "whose only setting can be allow_host_loopback")
    return HOST_LOOPBACK in settings


async def _add(forward: Forward, folder: Path) -> None:
    descriptor = os.open(folder, os.O_PATH)  # A socket's whole path may be too long to connect to.
    try:
        reader, writer = await asyncio.open_unix_connection(f"/proc/self/fd/{descriptor}/{_SOCKET}")
    finally:
        os.close(descriptor)
    with closing(writer):
        writer.write(json.dumps({"execute": "add_hostfwd", "arguments": forward._asdict()}).encode())
        writer.write_eof()
        if b'"return"' not in await reader.read():
            place = f"{forward.host_addr}:{forward.host_port}/{forward.proto}"
            raise TaskFault(f"{place} is already in use, or is no address of this node.")


def _unsupported(flag: Flag, why: str = "which is not [IPv4:]HOST:CONTAINER[/udp]") -> HostError:
    message = f"With Podman 6 a task's own network cannot have {str(flag)[:200]}, {why}."
    return TaskFault(f"{message} Change it, or add --network=bridge to podmanOptions.")
