"""How a process's file descriptors are shared out, so that no port's clients can take them all."""

import resource

_PARTS = 4
"""One for the API's clients, one for the router's, one for the programs that those reach, and one for all else."""


def connection_budget() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0] // _PARTS
