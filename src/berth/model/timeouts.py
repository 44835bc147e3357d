"""One factor for all the timeouts of Berth's own work, for a machine that is far slower than most."""

import math
import os

VARIABLE = "BERTH_TIMEOUT_FACTOR"
MAX_FACTOR = 100


def read_factor(text: str) -> float:
    try:
        factor = float(text or 1)
    except ValueError:
        factor = math.nan
    if not 1 <= factor <= MAX_FACTOR:
        # This runs while Berth is being imported, before anything could catch an error and print it.
        raise SystemExit(f'{VARIABLE} is "{text}". Set it to a number from 1 to {MAX_FACTOR}, or unset it.')
    return factor


_FACTOR = read_factor(os.environ.get(VARIABLE, ""))


def stretched(timeout_s: float) -> float:
    """For a time after which Berth gives up on something. Pauses and periods stay as they are."""
    return timeout_s * _FACTOR
