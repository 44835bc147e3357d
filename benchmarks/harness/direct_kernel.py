"""Times `jupyter_client` on a kernel of its own. It stands alone, so that it can run in a sandbox too.

It prints how long the first result took. Then for each number that it reads, it prints the times of so many calls.
"""

import json
import sys
import tempfile
import time

from jupyter_client.manager import KernelManager


def main() -> None:
    def call() -> float:
        began, shown = time.perf_counter(), []
        client.execute_interactive("1", allow_stdin=False, output_hook=shown.append)
        elapsed_ms = (time.perf_counter() - began) * 1000
        assert any(each["content"].get("data") == {"text/plain": "1"} for each in shown)
        return elapsed_ms

    with tempfile.TemporaryDirectory() as folder:
        began, manager = time.perf_counter(), KernelManager(transport="ipc", ip=f"{folder}/socket")
        manager.start_kernel(extra_arguments=["--HistoryManager.enabled=False"])
        try:
            (client := manager.client()).start_channels()
            client.wait_for_ready()
            call()
            print(json.dumps([(time.perf_counter() - began) * 1000]), flush=True)
            for line in sys.stdin:
                print(json.dumps([call() for _ in range(int(line))]), flush=True)
        finally:
            manager.shutdown_kernel(now=True)


if __name__ == "__main__":
    main()
