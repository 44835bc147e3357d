"""`berth get actors` with 50 rows, against the start of the Python that it runs on."""

import sys
from statistics import median

from benchmarks.harness.cluster import BERTH, berth_up
from benchmarks.harness.processes import run
from benchmarks.harness.results import AtMost, Failure, Row, say
from benchmarks.harness.timing import milliseconds, settle, turns

ACTORS = [f"c{number:02}" for number in range(50)]
GET = (str(BERTH), "get", "actors")
PASS = (sys.executable, "-c", "pass")


def measure(quick: bool) -> list[Row]:
    rounds = 6 if quick else 30
    times_ms: dict[tuple[str, ...], list[float]] = {GET: [], PASS: []}
    with berth_up() as berth:
        berth.add_counters(ACTORS, workers=4, gvisor=False)
        for actor in ACTORS[:5] if quick else ACTORS:
            berth.visit(actor)
            berth.suspend(actor)
        settle()
        # This first run also leaves the bytecode that an installed package has.
        environment = {name: value for name, value in berth.environment.items() if name != "PYTHONDONTWRITEBYTECODE"}
        _check(run(GET, env=environment))
        for command in turns([GET, PASS], rounds):
            times_ms[command].append(milliseconds(run, command, env=environment))
    say(f"  {rounds} runs a side; the quickest took {min(times_ms[GET]):.1f} and {min(times_ms[PASS]):.1f} ms")
    medians_ms = median(times_ms[GET]), median(times_ms[PASS])
    return [Row(f"`berth get actors`, {len(ACTORS)} rows", "`python -c pass`", *medians_ms, "ms", AtMost(12))]


def _check(listing: str) -> None:
    _, *rows = listing.splitlines()
    if [row.split()[0] for row in rows] != ACTORS or not all("Suspended" in row for row in rows):
        raise Failure(f"`berth get actors` should list {len(ACTORS)} suspended actors, and says:\n{listing}")
