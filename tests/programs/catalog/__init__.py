"""One description for each real program. The files beside them are the little that the runtimes among them run."""

from tests.programs.catalog.chromium import Chromium
from tests.programs.catalog.jupyter import Jupyter
from tests.programs.catalog.nats import Nats
from tests.programs.catalog.postgres import Postgres
from tests.programs.catalog.redis import Redis
from tests.programs.catalog.websocket_servers import Java, Node, Uvicorn

_PROGRAMS = {program.name(): program for program in (Node, Uvicorn, Jupyter, Postgres, Redis, Java, Nats, Chromium)}


def named(names):
    """With no names, all."""
    if unknown := [name for name in names if name not in _PROGRAMS]:
        raise LookupError(f"There is no program {unknown[0]!r}. Choose from {', '.join(_PROGRAMS)}.")
    return [_PROGRAMS[name] for name in names or _PROGRAMS]
