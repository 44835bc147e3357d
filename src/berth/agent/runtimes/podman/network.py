"""A task's network under Podman: the host's, one of its own by slirp4netns, or what its `podmanOptions` choose."""

from collections.abc import Sequence
from typing import NamedTuple

from msgspec import Struct

from berth.agent.runtimes.common import tasks
from berth.agent.runtimes.common.ports import Ports
from berth.agent.runtimes.podman.options import values_of
from berth.model.attempts import Launch
from berth.model.spec.tasks import Task
from berth.net.addresses import LOOPBACK

SLIRP = "slirp4netns"
HOST_LOOPBACK = "allow_host_loopback=true"
NETWORK, PUBLISH, PUBLISH_ALL = "--network", "--publish", "--publish-all"

_HOST_FROM_SLIRP = "10.0.2.2"
_ALIASES = {"--net": NETWORK, "-p": PUBLISH, "-P": PUBLISH_ALL}
_NETWORK_FLAGS = (
    *(NETWORK, PUBLISH, PUBLISH_ALL, "--network-alias", "--expose", "--ip", "--ip6", "--mac-address"),
    *("--add-host", "--dns", "--dns-option", "--dns-search"),
)


class Flag(NamedTuple):
    name: str
    value: str

    def __str__(self) -> str:
        return f"{self.name}={self.value}"


class Network(Struct, frozen=True):
    flags: list[Flag]
    """For the container that owns it: Berth's, and then the user's."""
    port: int
    """Where the node reaches the task."""
    environment: dict[str, str]
    """`PORT`, and the variables that must read otherwise from inside."""
    is_slirp: bool

    def joining(self, container: str) -> "Network":
        return Network([Flag(NETWORK, f"container:{container}")], self.port, self.environment, self.is_slirp)


def network_for(launch: Launch, ports: Ports) -> Network:
    task, mode = launch.task, mode_of(launch.task)
    inside = task.ports[0].container if task.ports else tasks.chosen_port(task) or ports.find_free()
    published, outside = [], inside
    if mode not in ("host", "none", "container", "ns", "pod"):
        published = [f"{each.host}:{each.container}" for each in task.ports]
        if task.ports:
            outside = task.ports[0].host
        else:
            outside = ports.find_free() if tasks.chosen_port(task) else inside
            published = [f"{LOOPBACK}:{outside}:{inside}"]
    flags = [*(Flag(PUBLISH, each) for each in published), *split_off_network(task.podman_options)[0]]
    if mode != "pod" and not any(flag.name == NETWORK for flag in flags):
        flags.append(Flag(NETWORK, mode))
    environment = inside_addresses(launch) if mode == SLIRP else {}
    if environment:
        flags = [Flag(NETWORK, f"{SLIRP}:{HOST_LOOPBACK}") if flag == (NETWORK, SLIRP) else flag for flag in flags]
    return Network(flags, outside, environment | {"PORT": str(inside)}, mode == SLIRP)


def needs_pause(task: Task) -> bool:
    """Whether it has several containers, and a network that is made for one of them and that the others must join."""
    return bool(task.others) and mode_of(task) not in ("host", "container", "ns", "pod")


def mode_of(task: Task) -> str:
    flags = split_off_network(task.podman_options)[0]
    if chosen := [flag.value for flag in flags if flag.name == NETWORK]:
        return chosen[-1].partition(":")[0]
    if values_of(task.podman_options, "--pod"):
        return "pod"
    return SLIRP if task.ports or any(flag.name in (PUBLISH, PUBLISH_ALL) for flag in flags) else "host"


def split_off_network(options: Sequence[str]) -> tuple[list[Flag], list[str]]:
    """The user's options that are for the container that owns a network, and the rest."""
    flags: list[Flag] = []
    rest: list[str] = []
    words = iter(options)
    for word in words:
        spelt = f"-p={word[2:]}" if word.startswith("-p") and word[2:3] not in ("", "=") else word
        name, equals, value = spelt.partition("=")
        if (name := _ALIASES.get(name, name)) not in _NETWORK_FLAGS:
            rest.append(word)
        else:
            flags.append(Flag(name, value if equals else "true" if name == PUBLISH_ALL else next(words, "")))
    return flags, rest


def inside_addresses(launch: Launch) -> dict[str, str]:
    return tasks.addresses_through(_HOST_FROM_SLIRP, launch)
