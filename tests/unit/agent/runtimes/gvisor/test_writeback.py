"""Syncing a file while it is written."""

import asyncio
import errno
import os
import threading

import pytest

from berth.agent.runtimes.gvisor.checkpoint import writeback


async def test_a_sync_that_fails_after_the_last_write_is_still_raised(tmp_path, monkeypatch):
    began, may_fail = threading.Event(), threading.Event()

    def failing(_):
        began.set()
        may_fail.wait(30)
        raise OSError(errno.EIO, "the disk has failed")

    async def write(file):
        async with writeback.following(file):
            file.touch()
            os.truncate(file, writeback.STEP_BYTES)
            assert await asyncio.to_thread(began.wait, 30)
            asyncio.get_running_loop().call_soon(may_fail.set)

    monkeypatch.setattr(writeback, "sync", failing)
    with pytest.raises(OSError, match="the disk has failed"):
        await write(tmp_path / "pages.img")
