import platform
import subprocess
import sys

import pytest

BURST = """
import asyncio, threading
from berth import heap, pulse

def burst():
    chunks = [b"x" * 60_000 for _ in range(1000)]
    kept.extend(chunks[::50])  # What lives on pins the freed pages between.

async def trim_once():
    asyncio.create_task(heap.keep_trimmed())
    await asyncio.sleep(0)

heap.share_one()
kept, before = [], pulse.memory_bytes()
(thread := threading.Thread(target=burst)).start()
thread.join()
print(pulse.memory_bytes() - before)
asyncio.run(trim_once())
print(pulse.memory_bytes() - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc keeps freed pages so.")
def test_memory_that_a_thread_has_freed_is_given_back():
    untrimmed, trimmed = map(int, subprocess.check_output([sys.executable, "-c", BURST]).split())

    assert untrimmed > 50_000_000
    assert trimmed < 10_000_000
