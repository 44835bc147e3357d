"""The runtimes, and what each can do. Outside a runtime's own package, code asks for a capability and not a name."""

from enum import StrEnum
from typing import NamedTuple

from berth.model.api.access import Power


class RuntimeName(StrEnum):
    PROCESS = "process"
    GVISOR = "gvisor"
    PODMAN = "podman"


class Capabilities(NamedTuple):
    power: Power | None = None
    """What a token needs in order to use it, since its tasks can reach the host. None if they are isolated."""
    own_root: bool = False
    """A task has a file system of its own, from an image. Otherwise its programs share one working folder."""
    host_image: bool = False
    """It can run `image: host`, which is then its default."""
    own_network: bool = False
    """A task always has its own ports, and reaches only what Berth allows."""
    enforces_limits: bool = False
    """Those on processes and on disk. Every runtime limits memory and CPU."""
    saves_files: bool = False
    saves_memory: bool = False
    pins_processes: bool = False
    """Each of a task's `processes` can have CPUs of its own. A kernel in user space moves them between threads."""
    container_engine: bool = False
    """Each program is a container that can be pinned alone, and takes `ports` and `podmanOptions`."""

    @property
    def isolated(self) -> bool:
        return self.power is None


CAPABILITIES = {
    RuntimeName.PROCESS: Capabilities(Power.PROCESS, saves_files=True, pins_processes=True),
    RuntimeName.GVISOR: Capabilities(
        own_root=True, host_image=True, own_network=True, enforces_limits=True, saves_files=True, saves_memory=True
    ),
    RuntimeName.PODMAN: Capabilities(Power.PODMAN, own_root=True, pins_processes=True, container_engine=True),
}


def default_runtime(*, saved: bool, on_host_image: bool, has_image: bool) -> RuntimeName:
    if saved or on_host_image:
        return RuntimeName.GVISOR
    return RuntimeName.PODMAN if has_image else RuntimeName.PROCESS
