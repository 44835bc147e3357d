"""Pipelines over streams of events. One file defines one, which runs in a process or as a Stream.

`pipeline` builds a description. `processing` runs one worker's share of it and does no I/O, so `local` and `worker`
differ only in how they carry batches from one processor to the next.
"""

from berth.stream.events.stats import Malformed
from berth.stream.loading import load, parameter
from berth.stream.local import Run
from berth.stream.pipeline import Flow, Keyed, Pipeline, Windowed, follow, pushed, source
from berth.stream.sources import Context
from berth.stream.windows import ByClock, ByCount, ByEventTime, Window

__all__ = [
    "ByClock",
    "ByCount",
    "ByEventTime",
    "Context",
    "Flow",
    "Keyed",
    "Malformed",
    "Pipeline",
    "Run",
    "Window",
    "Windowed",
    "follow",
    "load",
    "parameter",
    "pushed",
    "source",
]
