import asyncio
import inspect

import pytest

import berth
from tests.unit.scripted_api import api

__all__ = ["api"]


class Awaited:
    """An asynchronous object with a blocking face, so that one test covers both clients."""

    def __init__(self, target, run):
        self._target, self._run = target, run

    def __getattr__(self, name):
        found = getattr(self._target, name)
        return (lambda *a, **k: self._face(found(*a, **k))) if callable(found) else self._face(found)

    def _face(self, value):
        if inspect.iscoroutine(value):
            value = self._run(value)
        return Awaited(value, self._run) if type(value).__name__.lower().startswith("async") else value

    def __enter__(self):
        return self._face(self._target.__aenter__())

    def __exit__(self, *error):
        self._run(self._target.__aexit__(*error))

    def __iter__(self):
        items, end = aiter(self._target), object()

        async def step():
            return await anext(items, end)

        return iter(lambda: self._run(step()), end)


@pytest.fixture(params=["blocking", "asyncio"])
def connect(request, api):
    """`berth.connect` and `berth.connect_async`, in turn."""
    with asyncio.Runner() as runner:
        yield (
            berth.connect
            if request.param == "blocking"
            else lambda *a, **k: Awaited(berth.connect_async(*a, **k), runner.run)
        )


@pytest.fixture
def box(connect):
    with connect() as client:
        yield client.actors.named("box")
