"""The dashboard of a Berth that holds 100,000 suspended actors, against that of one beside it that holds 1,000.

A load is timed in Chromium, from the navigation to the frame that shows the data. Most of that is the browser's own
work, so the server's share, which it pays again at each refresh, is timed too. The actors are applied and never woken.
A few more, whose names sort last, have really crashed, and the overview has to find them.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass
from http.client import HTTPConnection
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

from playwright.sync_api import Page

from benchmarks.harness.cluster import Cluster, berth_up, document
from benchmarks.harness.crowd import apply_all
from benchmarks.harness.results import AtMost, Failure, Row, Skipped, say
from benchmarks.harness.timing import milliseconds, settle, turns
from berth.client.location import local_address, local_token
from berth.model.errors import BerthError
from tests.e2e.dashboard.browser import CHROMIUM, chromium

FEW = 1000
CRASHED = [f"z{number}" for number in range(5)]
TARGET = AtMost(1.2)

_SCRIPT = 'grep -q ^z "$BERTH_ACTOR_FILE" && exit 1; exec python3 -m http.server -b 127.0.0.1 $PORT'
_TASK = {"runtime": "process", "command": ["sh", "-c", _SCRIPT], "ready": {"tcp": True}}
_SHOWN_AT = """name => [...document.querySelectorAll("main a.item")].some(link => link.textContent === name)
    && performance.now()"""


class _View(NamedTuple):
    title: str
    place: str
    call: str
    shows: str
    """The name of an actor."""


_VIEWS = (
    _View("the overview", "", "overview?namespace=*", CRASHED[0]),
    _View("the list of actors", "actors", "search/actors?namespace=*", "a0000049"),
    _View("a search", "actors?q=z", "search/actors?namespace=*&prefix=z", CRASHED[-1]),
)


@dataclass(frozen=True)
class _Side:
    berth: Cluster
    size: int

    @property
    def url(self) -> str:
        return local_address(self.berth.folder)

    @property
    def token(self) -> str:
        return local_token(self.berth.folder).strip()


def measure(quick: bool) -> list[Row]:
    if not CHROMIUM:
        raise Skipped("there is no `chromium` on PATH.")
    many, loads, calls = (5000, 2, 10) if quick else (100_000, 15, 200)
    with berth_up() as large, berth_up() as small:
        sides = [_Side(large, many), _Side(small, FEW)]
        for side in sides:
            say(f"  {side.size:,} actors: applied in {milliseconds(_populate, side) / 1000:.1f} s")
        figures = {f"a refresh of {view.title}, on the server": _medians(sides, calls, _call, view) for view in _VIEWS}
        with chromium() as browser:
            pages = {side: _signed_in(browser.new_page(), side) for side in sides}
            for view in _VIEWS:
                figures[f"loading {view.title}"] = _medians(
                    sides, loads, lambda side, view: _load(pages[side], side, view), view
                )
    return [
        Row(f"{many:,} actors: {what}, p50", f"{FEW:,} actors", of_many, of_few, "ms", TARGET)
        for what, (of_many, of_few) in figures.items()
    ]


def _medians(sides: list[_Side], rounds: int, turn: Callable[[_Side, _View], float], view: _View) -> list[float]:
    settle()
    times_ms: dict[_Side, list[float]] = {side: [] for side in sides}
    for side in turns(sides, rounds):
        times_ms[side].append(turn(side, view))
    return [median(times_ms[side]) for side in sides]


def _populate(side: _Side) -> None:
    client = side.berth.client
    client.apply([document("ActorTemplate", "crowd", {"task": _TASK, "recovery": {"maxFailures": 1}})])
    client.wait("template", "crowd", "Ready")
    names = [*(f"a{number:07}" for number in range(side.size - len(CRASHED))), *CRASHED]
    asyncio.run(apply_all(side.berth, [document("Actor", name, {"template": "crowd"}) for name in names]))
    for name in CRASHED:
        with suppress(BerthError):
            client.resume(name)
    (states,) = (
        each["states"] for each in json.loads(_get(side, _VIEWS[0].call))["tallies"] if each["kind"] == "Actor"
    )
    if states != {"Crashed": len(CRASHED), "Suspended": side.size - len(CRASHED)}:
        raise Failure(f"Of {side.size:,} actors {len(CRASHED)} should have crashed, and the overview counts {states}.")


def _get(side: _Side, call: str) -> bytes:
    with closing(HTTPConnection(urlsplit(side.url).netloc)) as connection:
        connection.request("GET", f"/v1/{call}", headers={"Authorization": f"Bearer {side.token}"})
        return connection.getresponse().read()


def _call(side: _Side, view: _View) -> float:
    def call() -> None:
        if f'"{view.shows}"'.encode() not in (reply := _get(side, view.call)):
            raise Failure(f"/v1/{view.call} should name {view.shows}, and gives {reply[:200]!r}.")

    return milliseconds(call)


def _signed_in(page: Page, side: _Side) -> Page:
    page.goto(f"{side.url}/ui/")
    page.get_by_label("Token").fill(side.token)
    page.keyboard.press("Enter")
    page.get_by_role("heading", name="Overview").wait_for()
    page.goto("about:blank")
    return page


def _load(page: Page, side: _Side, view: _View) -> float:
    page.goto(f"{side.url}/ui/#/{view.place}", wait_until="commit")
    shown_at_ms: float = page.wait_for_function(_SHOWN_AT, arg=view.shows).json_value()
    page.goto("about:blank")  # Or it would go on refreshing while the other side is timed.
    return shown_at_ms
