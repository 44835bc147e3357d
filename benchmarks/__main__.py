"""`python -m benchmarks`: runs the benchmarks one after another, and prints their results as a Markdown table."""

import signal
import sys

import click

from benchmarks import (
    cli,
    cpus,
    dashboard,
    e2b,
    eviction,
    extras,
    fleet,
    frozen,
    full_pool,
    gang,
    interpreter,
    new_actor,
    nomad,
    queues,
    router,
    sandboxes,
    scale,
    storage,
    streams,
    tenants,
    volumes,
    wake,
    wakes,
)
from benchmarks.harness import machine
from benchmarks.harness.processes import ENDING_SIGNALS
from benchmarks.harness.results import Failure, Row, Skipped, say, table
from berth.model.errors import BerthError

BENCHMARKS = {
    "wake": wake.measure,
    "full-pool": full_pool.measure,
    "full-pool-fastapi": full_pool.measure_fastapi,
    "new-actor": new_actor.measure,
    "sandboxes": sandboxes.measure,
    "sandbox-sizes": sandboxes.measure_sizes,
    "sandbox-extras": extras.measure,
    "interpreter": interpreter.measure,
    "e2b-create": e2b.measure_create,
    "e2b-upload": e2b.measure_upload,
    "storage": storage.measure,
    "volume-sizes": volumes.measure_sizes,
    "volume-suspend": volumes.measure_suspend,
    "volume-build": volumes.measure_build,
    "eviction": eviction.measure,
    "frozen": frozen.measure,
    "router": router.measure,
    "scale": scale.measure,
    "dashboard": dashboard.measure,
    "cli": cli.measure,
    "nomad": nomad.measure,
    "queues-baseline": queues.measure_baseline,
    "queues-large": queues.measure_large,
    "gang": gang.measure,
    "fleet": fleet.measure,
    "wakes": wakes.measure,
    "streams": streams.measure,
    "cpus": cpus.measure,
    "tenants": tenants.measure,
}
_EXIT_INTERRUPTED = 130


@click.command(context_settings={"help_option_names": ["-h", "--help"]})
@click.argument("names", nargs=-1, type=click.Choice(list(BENCHMARKS)))
@click.option("--quick", is_flag=True, help="Take few samples: enough to see that it works, too few to quote.")
def main(names: tuple[str, ...], quick: bool) -> None:
    """Measure Berth against its baselines. Exits 1 if a benchmark fails or, without --quick, misses its target."""
    for number in ENDING_SIGNALS:
        signal.signal(number, signal.default_int_handler)
    rows: list[Row] = []
    failed = False
    try:
        for name in dict.fromkeys(names or BENCHMARKS):
            say(f"{name}:")
            try:
                rows += BENCHMARKS[name](quick)
            except Skipped as reason:
                say(f"  Skipped: {reason}")
            except (Failure, BerthError, OSError) as error:
                say(f"  Not measured: {error}")
                failed = True
    except KeyboardInterrupt:
        say("Interrupted.")
        sys.exit(_EXIT_INTERRUPTED)
    finally:
        if rows:
            print(f"\n{table(rows)}\n\n{machine.description()}{' A quick run: not for quoting.' if quick else ''}")
    sys.exit(1 if failed or not (quick or all(row.met for row in rows)) else 0)


if __name__ == "__main__":
    main(prog_name="python -m benchmarks")
