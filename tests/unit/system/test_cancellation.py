"""Work that outlasts its caller."""

import asyncio
import gc

import pytest

from berth.model.errors import Unavailable
from berth.system.cancellation import shielded


@pytest.mark.parametrize(("error", "complaints"), [(Unavailable("Try again."), 0), (KeyError("a bug"), 1)])
async def test_work_goes_on_without_its_caller_and_only_a_bug_is_then_complained_of(error, complaints):
    heard, began, ended = [], asyncio.Event(), asyncio.Event()
    asyncio.get_running_loop().set_exception_handler(lambda _, context: heard.append(context["exception"]))

    async def work():
        began.set()
        await asyncio.wait([caller])
        asyncio.get_running_loop().call_soon(ended.set)
        raise error

    caller = asyncio.create_task(shielded(work()))
    await began.wait()
    caller.cancel()
    await ended.wait()
    gc.collect()

    assert heard == [error] * complaints
