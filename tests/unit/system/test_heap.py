import asyncio
import gc
import platform
import subprocess
import sys
import weakref

import pytest

from berth.system import heap

BURST = """
import asyncio, ctypes, threading
from berth.system import heap, process_stats

def burst():
    chunks = [b"x" * 60_000 for _ in range(1000)]
    kept.extend(chunks[::50])  # What lives on pins the freed pages between.

async def trim_once():
    asyncio.create_task(heap.keep_trimmed())
    await asyncio.sleep(0)

heap.use_one_arena()
kept, before = [], process_stats.memory_bytes()
(thread := threading.Thread(target=burst)).start()
thread.join()
print(process_stats.memory_bytes() - before)
asyncio.run(trim_once())
print(process_stats.memory_bytes() - before)
ctypes.CDLL(None).malloc_stats()
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="Only glibc keeps freed pages so.")
def test_memory_that_a_thread_has_freed_is_given_back():
    run = subprocess.run([sys.executable, "-c", BURST], capture_output=True, text=True, check=True)
    untrimmed, trimmed = map(int, run.stdout.split())

    assert untrimmed > 50_000_000
    assert trimmed < 10_000_000
    assert run.stderr.count("Arena ") == 1


async def test_a_cycle_is_freed_though_too_little_is_allocated_for_python_to_look(monkeypatch, request):
    monkeypatch.setattr(heap, "COLLECT_EVERY_S", 0)
    gc.disable()
    request.addfinalizer(gc.enable)
    freed, connection = asyncio.Event(), asyncio.StreamReader()
    connection.set_exception(ConnectionResetError(connection))
    weakref.finalize(connection, freed.set)
    del connection
    assert not freed.is_set()

    collecting = asyncio.create_task(heap.keep_collected())
    await freed.wait()
    collecting.cancel()
