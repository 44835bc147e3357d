"""`run_code("1")` through Berth's SDK and through E2B's client, against `jupyter_client` on a kernel of its own."""

import json
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.harness import direct_kernel
from benchmarks.harness.cluster import BERTH, Cluster, berth_up
from benchmarks.harness.machine import require_gvisor
from benchmarks.harness.results import AtMost, Failure, Row
from benchmarks.harness.timing import milliseconds, settle, turns
from berth import Actor
from berth.model.names import INTERPRETER_TEMPLATE

Calls = Callable[[int], list[float]]
"""Makes so many, and gives their times."""

_SDK, _E2B = "Berth's SDK", "E2B's client"
_ON_HOST, _INSIDE = "`jupyter_client` on the host", "`jupyter_client` in a sandbox"


def measure(quick: bool) -> list[Row]:
    require_gvisor()
    blocks, per_block, new_sandboxes = (2, 20, 2) if quick else (10, 40, 8)
    with berth_up() as berth:
        box = berth.client.actors.create(template=INTERPRETER_TEMPLATE)
        with _on_host() as (on_host, start_ms), _inside(box) as inside, _e2b_sandbox(berth) as sandbox:
            sides = {
                _SDK: _calls_of(box),
                _E2B: _calls_of(sandbox),
                _ON_HOST: on_host,
                _INSIDE: inside,
            }
            times_ms: dict[str, list[float]] = defaultdict(list)
            for calls in sides.values():
                calls(per_block)
            settle(3)
            for name in turns(list(sides), blocks):
                times_ms[name] += sides[name](per_block)
        box.delete()
        first_ms = median(_first_call_ms(berth) for _ in range(new_sandboxes))
    ms = {name: median(each) for name, each in times_ms.items()}
    rows = [
        Row(f'`run_code("1")` through {client}, p50', baseline, ms[client], ms[baseline], "ms", AtMost(3))
        for client in (_SDK, _E2B)
        for baseline in (_INSIDE, _ON_HOST)
    ]
    against = f"a new kernel's first result, with {_ON_HOST}"
    return [*rows, Row("Create and first `run_code`, p50", against, first_ms, start_ms, "ms", None)]


def _calls_of(sandbox: Any) -> Calls:
    return lambda count: [milliseconds(_run_one, sandbox) for _ in range(count)]


def _run_one(sandbox: Any) -> None:
    if (execution := sandbox.run_code("1")).text != "1":
        raise Failure(f"The code gave {execution}.")


def _first_call_ms(berth: Cluster) -> float:
    settle(2)
    elapsed_ms = milliseconds(lambda: _run_one(berth.client.actors.create("new", template=INTERPRETER_TEMPLATE)))
    berth.client.actors.named("new").delete()
    return elapsed_ms


@contextmanager
def _on_host() -> Iterator[tuple[Calls, float]]:
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, direct_kernel.__file__], **pipes) as process:

        def calls(count: int) -> list[float]:
            print(count, file=process.stdin, flush=True)
            return json.loads(process.stdout.readline())

        yield calls, json.loads(process.stdout.readline())[0]


@contextmanager
def _inside(box: Actor) -> Iterator[Calls]:
    box.write_file("/tmp/direct.py", Path(direct_kernel.__file__).read_bytes())
    with box.stream(["python3", "/tmp/direct.py"], stdin=True) as command:
        lines = (each.text for each in command if each.stream == "stdout")

        def answer() -> list[float]:
            text = next(lines)
            while not text.endswith("\n"):
                text += next(lines)
            return json.loads(text)

        answer()
        yield lambda count: command.write(f"{count}\n") or answer()


@contextmanager
def _e2b_sandbox(berth: Cluster) -> Iterator[Any]:
    asked = subprocess.run([BERTH, "e2b", "env", "-o", "json"], env=berth.environment, capture_output=True, check=True)
    os.environ.update(json.loads(asked.stdout))
    from e2b_code_interpreter import Sandbox  # It takes a second to import.

    with Sandbox.create() as sandbox:
        yield sandbox
