import asyncio

from berth.model.api.streams import Discovery
from berth.model.errors import Unavailable
from berth.stream.worker.discovery import watch_workers
from tests.unit.scripted_api import api

__all__ = ["api"]

WORKERS = "GET /v1/streams/logs/workers"


async def test_a_watch_outlasts_an_outage_and_reports_it_once(api, capsys):
    for _ in range(2):
        api.refuse(WORKERS, Unavailable("Not now."))
    api.reply(WORKERS, [b'{"versions": []}\n'])
    views = asyncio.Queue()
    watch = asyncio.create_task(watch_workers("logs", "default", views.put_nowait))
    assert await views.get() == Discovery(versions=[])
    watch.cancel()
    await asyncio.wait([watch])
    assert capsys.readouterr().err.count("Not now.") == 1
