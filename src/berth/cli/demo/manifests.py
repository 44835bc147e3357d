"""The demo's objects, with default settings. `examples/` holds the same pool, template and actors of the counter."""

from collections.abc import Iterable
from importlib.resources import files

from berth.client import Json
from berth.model.names import API_VERSION

TEMPLATE = "counter"
POOL = "counters"
TICKER = "ticker"


def counter_documents(actors: Iterable[str], *, workers: int, gvisor: bool) -> list[Json]:
    path = "/app/counter.py" if gvisor else "counter.py"
    task = {
        **({"runtime": "gvisor", "image": "host"} if gvisor else {"runtime": "process"}),
        "command": ["python3", path],
        "env": {"BIND": "0.0.0.0"} if gvisor else {"COUNT_FILE": "count"},
        "ready": {"http": "/healthz"},
        "files": {path: files(__package__).joinpath("counter.py").read_text()},
    }
    return [
        _document("WorkerPool", POOL, {"workers": workers}),
        _document("ActorTemplate", TEMPLATE, {"pool": POOL, "task": task}),
        *(_document("Actor", name, {"template": TEMPLATE}) for name in actors),
    ]


def example_documents(*, gvisor: bool) -> list[Json]:
    """More actors than workers, and few enough to try by hand."""
    return counter_documents(["c1", "c2", "c3"], workers=2, gvisor=gvisor)


def ticker_documents() -> list[Json]:
    """A template and its one actor, in the default pool."""
    program = files(__package__).joinpath("ticker.py").read_text()
    task = {"command": ["python3", "ticker.py"], "files": {"ticker.py": program}}
    return [_document("ActorTemplate", TICKER, {"task": task}), _document("Actor", TICKER, {"template": TICKER})]


def _document(kind: str, name: str, spec: Json) -> Json:
    return {"apiVersion": API_VERSION, "kind": kind, "metadata": {"name": name}, "spec": spec}
