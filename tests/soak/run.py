"""One soak: rounds of storm and calm, then deleting everything. The promise is checked throughout."""

import random
import time
from collections import Counter
from itertools import count

from tests.soak import actors, databases, workloads
from tests.soak.fleet import fleet_in
from tests.soak.footprints import Footprints
from tests.soak.storm import Storm, deck
from tests.soak.users import at_work, patiently
from tests.soak.watchman import Watchman

ROUND_S = 60
REBUILD_EVERY_ROUNDS = 5


def soak(folder, seed, duration_s, *, on_postgres=False, in_folder=False, pace=1):
    """The seed fixes the faults, their times and each user's choices. The scheduler adds its own chance.

    At a higher `pace`, faults come sooner and end sooner. Returns how many of each there were, and the users' tally.
    """
    chance = random.Random(seed)
    with fleet_in(folder, on_postgres, in_folder) as fleet:
        footprints = Footprints(fleet.machines)
        writers = databases.users(fleet, chance)
        users = [*writers, *actors.users(fleet, chance), *workloads.users(fleet, chance)]
        storm, watchman, faults = Storm(fleet, chance, pace), Watchman(fleet), deck(chance)
        _calm(fleet, users)
        ends_at, rounds = time.monotonic() + duration_s, count()
        while (left_s := ends_at - time.monotonic()) > 0:
            # A leak shows only in a long life, so in the second half daemons are paused and cut off, but not ended.
            sparing = left_s < duration_s / 2
            with at_work([*users, watchman, footprints]):
                storm.blow(faults, min(duration_s, ROUND_S), spare_daemons=sparing)
            calm_s = _calm(fleet, users)
            print(f"The round held. All was well {calm_s:.1f} s after its last fault.")
            if next(rounds) % REBUILD_EVERY_ROUNDS == 0:
                databases.rebuild_from_copies(fleet, writers)
        for user in users:
            user.finish()
        fleet.clear()
        patiently(lambda: not fleet.chunks_left())
        footprints.require_flat(fleet.servers)
    _tell("Faults", storm.tally)
    _tell("Users", done := sum((user.tally for user in users), Counter()))
    print(*footprints.lines, "The promise held.", sep="\n")
    return storm.tally, done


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
