"""The daemons' memory and file descriptors over time, which must stay flat."""

import random
import re
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path
from statistics import quantiles
from typing import NamedTuple

from tests.e2e.harness.waiting import eventually

SHORTEST_LIFE_S = 240
"""A younger process is still filling its caches, so its memory says nothing."""
GROWTH_ALLOWED = 1.05
SPARE_DESCRIPTORS = 12
"""For what is opened on first use and then kept: spare sandboxes, links to peers, connections to the database."""


class Sample(NamedTuple):
    at: float
    memory_mib: float


class Footprints:
    """It takes its samples as a user acts."""

    pause_s = 1.0

    def __init__(self, machines):
        self.chance, self.tally, self.lines = random.Random(0), Counter(), []
        self._machines, self._samples = machines, defaultdict(list)
        self._descriptors_at_first = {machine: len(_descriptors(machine)) for machine in machines}

    def act(self):
        for machine in self._machines:
            with suppress(OSError):  # It has been killed.
                process = machine.process
                if kib := re.search(r"RssAnon:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
                    self._samples[process].append(Sample(time.monotonic(), int(kib[1]) / 1024))

    def require_flat(self):
        """Once everything has been deleted. A failure gives every daemon's figures, for comparison."""
        grown = []
        for machine, at_first in self._descriptors_at_first.items():
            with suppress(AssertionError):  # Idle connections take a while to close.
                eventually(lambda each=machine, most=at_first + SPARE_DESCRIPTORS: len(_descriptors(each)) <= most)
            held = _descriptors(machine)
            line = f"{machine.name}: {at_first} descriptors before any work, and {len(held)} after it all"
            if len(held) > at_first + SPARE_DESCRIPTORS:
                grown.append(f"{machine.name} holds {held}")
            if levels := last_thirds(self._samples[machine.process]):
                line += "; {:.1f} MiB in the middle third of its last life, and {:.1f} in the last".format(*levels)
                if levels[1] > levels[0] * GROWTH_ALLOWED:
                    grown.append(f"{machine.name}'s memory has grown")
            self.lines.append(f"{line}.")
        assert not grown, "\n".join([*grown, *self.lines])


def last_thirds(samples):
    """The floor of memory in the middle and the last third of a life that is long enough to tell.

    Snapshots in transit add up to 20 MiB for seconds at a time, so a median follows the load. A leak lifts even the
    lowest tenth of the samples.
    """
    if not samples or samples[-1].at - samples[0].at < SHORTEST_LIFE_S:
        return None
    third = len(samples) // 3
    memory_mib = [sample.memory_mib for sample in samples]
    return [quantiles(part, n=10)[0] for part in (memory_mib[third:-third], memory_mib[-third:])]


def _descriptors(machine):
    found = []
    for path in Path(f"/proc/{machine.process.pid}/fd").iterdir():
        with suppress(OSError):
            found.append(str(path.readlink()))
    return found
