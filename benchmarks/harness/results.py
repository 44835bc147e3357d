"""What a benchmark yields: rows that set a figure of Berth's against a baseline and a target."""

import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass


class Failure(Exception):
    """A benchmark cannot run here, or got a wrong answer, so it has no figure to give."""


class Skipped(Exception):
    """A baseline that Berth does not depend on is absent. That fails nothing."""


@dataclass(frozen=True)
class AtMost:
    limit: float

    def allows(self, ratio: float) -> bool:
        return ratio <= self.limit

    def __str__(self) -> str:
        return f"at most {self.limit}"


@dataclass(frozen=True)
class AtLeast:
    limit: float

    def allows(self, ratio: float) -> bool:
        return ratio >= self.limit

    def __str__(self) -> str:
        return f"at least {self.limit}"


@dataclass(frozen=True)
class Row:
    what: str
    against: str
    berth: float
    baseline: float
    unit: str
    target: AtMost | AtLeast | None
    """None if the figure is only there for comparison."""

    @property
    def ratio(self) -> float:
        return self.berth / self.baseline

    @property
    def met(self) -> bool:
        return self.target is None or self.target.allows(self.ratio)


def percentile(samples: Sequence[float], percent: int) -> float:
    """By nearest rank, so it is always a value that was measured."""
    return sorted(samples)[math.ceil(len(samples) * percent / 100) - 1]


def table(rows: Iterable[Row]) -> str:
    lines = ["| Measure | Against | Berth | Baseline | Ratio | Target | Result |", "|---|---|--:|--:|--:|---|---|"]
    for row in rows:
        figures = (f"{_three_digits(figure)} {row.unit}" for figure in (row.berth, row.baseline))
        verdict = (str(row.target), "met" if row.met else "**missed**") if row.target else ("none", "")
        cells = (row.what, row.against, *figures, _three_digits(row.ratio), *verdict)
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def say(text: str) -> None:
    """Progress goes to stderr, so that stdout is the table alone."""
    print(text, file=sys.stderr, flush=True)


def _three_digits(number: float) -> str:
    return f"{number:,.0f}" if number >= 99.95 else f"{number:#.3g}"
