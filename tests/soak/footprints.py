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
CONNECTION_MIB = 0.5
"""The buffers of one end of a TLS connection. A standby holds none until clients move to it, and then two for each."""
SPARE_DESCRIPTORS = 12
"""For what is opened on first use and then kept: spare sandboxes, links to peers, connections to the database."""


class Footprint(NamedTuple):
    memory_mib: float
    descriptors: float

    def __str__(self):
        return f"{self.memory_mib:.1f} MiB with {self.descriptors:.0f} descriptors"

    def outgrows(self, earlier):
        opened = max(0, self.descriptors - earlier.descriptors)
        return self.memory_mib > earlier.memory_mib * GROWTH_ALLOWED + opened * CONNECTION_MIB


class Sample(NamedTuple):
    at: float
    footprint: Footprint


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
                    footprint = Footprint(int(kib[1]) / 1024, len(_descriptors(machine)))
                    self._samples[process].append(Sample(time.monotonic(), footprint))

    def require_flat(self, servers):
        """Once everything has been deleted. A failure gives every daemon's figures, for comparison."""
        # A leader holds more than a standby, and they may have changed places.
        by_count = sorted(servers, key=lambda server: len(_descriptors(server)))
        by_role = dict(zip(by_count, sorted(map(self._descriptors_at_first.get, servers)), strict=True))
        grown = []
        for machine, at_first in (self._descriptors_at_first | by_role).items():
            with suppress(AssertionError):  # Idle connections take a while to close.
                eventually(lambda each=machine, most=at_first + SPARE_DESCRIPTORS: len(_descriptors(each)) <= most)
            held = _descriptors(machine)
            line = f"{machine.name}: {at_first} descriptors before any work, and {len(held)} after it all"
            if len(held) > at_first + SPARE_DESCRIPTORS:
                grown.append(f"{machine.name} holds {held}")
            if levels := last_thirds(self._samples[machine.process]):
                middle, last = levels
                line += f"; {middle} in the middle third of its last life, and {last} in the last"
                if last.outgrows(middle):
                    grown.append(f"{machine.name}'s memory has grown")
            self.lines.append(f"{line}.")
        assert not grown, "\n".join([*grown, *self.lines])


def last_thirds(samples):
    """The floor of the footprints in the middle and the last third of a life that is long enough to tell.

    Snapshots in transit add up to 20 MiB for seconds at a time, so a median follows the load. A leak lifts even the
    lowest tenth of the samples.
    """
    if not samples or samples[-1].at - samples[0].at < SHORTEST_LIFE_S:
        return None
    third = len(samples) // 3
    footprints = [sample.footprint for sample in samples]
    return _floor(footprints[third:-third]), _floor(footprints[-third:])


def _floor(footprints):
    return Footprint(*(quantiles(column, n=10)[0] for column in zip(*footprints, strict=True)))


def _descriptors(machine):
    found = []
    for path in Path(f"/proc/{machine.process.pid}/fd").iterdir():
        with suppress(OSError):
            found.append(str(path.readlink()))
    return found
