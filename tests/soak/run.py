"""One soak: rounds of storm and calm, then deleting everything. The promise is checked throughout."""

import random
import time
from collections import Counter

from tests.soak import actors, workloads
from tests.soak.fleet import fleet_in
from tests.soak.footprints import Footprints
from tests.soak.storm import Storm, deck
from tests.soak.users import at_work, patiently
from tests.soak.watchman import Watchman

ROUND_S = 60


def soak(folder, seed, duration_s, *, on_postgres=False, in_folder=False, pace=1):
    """The seed fixes the faults, their times and each user's choices. The scheduler adds its own chance.

    At a higher `pace`, faults come sooner and end sooner. Returns how many of each there were.
    """
    chance = random.Random(seed)
    with fleet_in(folder, on_postgres, in_folder) as fleet:
        footprints = Footprints(fleet.machines)
        users = [*actors.users(fleet, chance), *workloads.users(fleet, chance)]
        storm, watchman, faults = Storm(fleet, chance, pace), Watchman(fleet), deck(chance)
        _calm(fleet, users)
        ends_at = time.monotonic() + duration_s
        while (left_s := ends_at - time.monotonic()) > 0:
            # A leak shows only in a long life, so in the second half daemons are paused and cut off, but not ended.
            sparing = left_s < duration_s / 2
            with at_work([*users, watchman, footprints]):
                storm.blow(faults, min(duration_s, ROUND_S), spare_daemons=sparing)
            calm_s = _calm(fleet, users)
            print(f"The round held. All was well {calm_s:.1f} s after its last fault.")
        for user in users:
            user.finish()
        fleet.clear()
        patiently(lambda: not fleet.chunks_left())
        footprints.require_flat()
    _tell("Faults", storm.tally)
    _tell("Users", sum((user.tally for user in users), Counter()))
    print(*footprints.lines, "The promise held.", sep="\n")
    return storm.tally


def _calm(fleet, users):
    """With no fault left, all must mend unaided. Returns how long that took."""
    began = time.monotonic()
    fleet.wait_until_whole()
    for user in users:
        user.verify()
    took_s = time.monotonic() - began
    fleet.check()
    fleet.require_no_traceback()
    return took_s


def _tell(title, tally):
    print(f"{title}: {', '.join(f'{count:,} {what}' for what, count in sorted(tally.items()))}.")
