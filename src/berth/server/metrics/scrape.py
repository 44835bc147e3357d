"""One scrape: the values as they stood at one moment, and their text in Prometheus's format."""

import asyncio
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from berth.model.disks import Disk
from berth.model.link.metrics import BOUNDS_S, Histogram
from berth.model.version import VERSION
from berth.system.process_stats import free_bytes

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
LAG_BOUNDS_S = (0.005, 0.025, 0.1, 0.5, 2.5)

_PROCESS = ProcessCollector(registry=None)

Labels = tuple[object, ...]
_Histograms = Mapping[Any, Histogram] | Histogram


def buckets(least_s: float, most_s: float) -> list[float]:
    return [bound for bound in BOUNDS_S if least_s <= bound <= most_s]


class Scrape:
    """A metric is declared where it is filled, as `name{label,label}`.

    Its samples are a mapping from its labels' values, as a tuple if there are several, or with no labels one value.
    """

    def __init__(self) -> None:
        self._metrics: list[Metric] = []

    def gauge(self, declaration: str, text: str, samples: Mapping[Any, float] | float) -> None:
        self._add(GaugeMetricFamily, declaration, text, samples, lambda value: (value,))

    def counter(self, declaration: str, text: str, samples: Mapping[Any, float] | float) -> None:
        self._add(CounterMetricFamily, declaration, text, samples, lambda value: (value,))

    def histogram(self, declaration: str, text: str, bounds_s: Sequence[float], samples: _Histograms) -> None:
        def buckets_and_sum(histogram: Histogram) -> tuple[object, ...]:
            limits = {str(bound): bound for bound in bounds_s} | {"+Inf": math.inf}
            return [(limit, histogram.up_to(bound)) for limit, bound in limits.items()], histogram.total_s

        self._add(HistogramMetricFamily, declaration, text, samples, buckets_and_sum)

    def add_server(self, folder: Path, lag: Histogram, checks: Mapping[str, bool], *, leads: bool) -> None:
        """The metrics of the server itself, which are all that a standby has."""
        self.gauge("berth_build_info{version}", "Always 1.", {VERSION: 1})
        self.gauge("berth_leader", "Whether this server leads.", leads)
        self.gauge("berth_ready{check}", "Whether each check of /readyz passes.", checks)
        self.gauge("berth_disk_free_bytes", "Room on the data folder's disk.", free_bytes(folder))
        self.histogram("berth_loop_lag_seconds", "How late the server's event loop ran.", LAG_BOUNDS_S, lag)

    def add_server_disks(self, disks: Sequence[Disk]) -> None:
        pressure = {disk.path: disk.pressure for disk in disks}
        self.gauge("berth_disk_pressure{path}", "Whether a disk of the leader's is nearly full.", pressure)

    def _add(self, family: Any, declaration: str, text: str, samples: Any, arguments: Callable[[Any], Any]) -> None:
        name, *labels = re.findall(r"\w+", declaration)
        self._metrics.append(metric := family(name, text, labels=labels))
        for key, value in samples.items() if labels else [((), samples)]:
            metric.add_metric([*map(str, key if isinstance(key, tuple) else [key])], *arguments(value))

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics
        yield from _PROCESS.collect()

    async def render(self) -> bytes:
        # The text of a thousand nodes takes longer than a wake may be held up.
        return await asyncio.to_thread(generate_latest, self)
