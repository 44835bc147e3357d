"""One scrape: the values as they stood at one moment, and their text in Prometheus's format."""

import asyncio
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

from aiohttp import web
from prometheus_client import Metric, ProcessCollector, generate_latest

from berth.model.link.metrics import BOUNDS_S, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PROCESS = ProcessCollector(registry=None)

Labels = tuple[object, ...]
L = TypeVar("L", bound=Labels)


def between(least_s: float, most_s: float) -> list[float]:
    return [bound for bound in BOUNDS_S if least_s <= bound <= most_s]


class Page:
    """A metric is declared where it is filled: its name, its labels' names with spaces between, and its rows."""

    def __init__(self) -> None:
        self._metrics: list[Metric] = []

    def gauge(self, name: str, labels: str, text: str, rows: Mapping[L, float]) -> None:
        metric = self._declare(name, text, "gauge")
        for values, value in rows.items():
            metric.add_sample(name, _named(labels, values), value)

    def counter(self, name: str, labels: str, text: str, rows: Mapping[L, float]) -> None:
        metric = self._declare(name.removesuffix("_total"), text, "counter")
        for values, value in rows.items():
            metric.add_sample(name, _named(labels, values), value)

    def histogram(
        self, name: str, labels: str, text: str, bounds_s: Sequence[float], rows: Mapping[L, Histogram]
    ) -> None:
        metric = self._declare(name, text, "histogram")
        limits = {str(bound): bound for bound in bounds_s} | {"+Inf": math.inf}
        for values, histogram in rows.items():
            named = _named(labels, values)
            for limit, bound in limits.items():
                metric.add_sample(f"{name}_bucket", named | {"le": limit}, histogram.up_to(bound))
            metric.add_sample(f"{name}_count", named, histogram.up_to(math.inf))
            metric.add_sample(f"{name}_sum", named, histogram.total_s)

    def _declare(self, name: str, text: str, sort: str) -> Metric:
        self._metrics.append(metric := Metric(name, text, sort))
        return metric

    def collect(self) -> Iterator[Metric]:
        yield from self._metrics
        yield from _PROCESS.collect()

    async def response(self) -> web.Response:
        # The text of a thousand nodes takes longer than a wake may be held up.
        return web.Response(body=await asyncio.to_thread(generate_latest, self), headers={"Content-Type": CONTENT_TYPE})


def _named(labels: str, values: Iterable[object]) -> dict[str, str]:
    return dict(zip(labels.split(), map(str, values), strict=True))
