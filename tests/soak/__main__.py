"""`make soak`: every kind of work on three real nodes, under seeded faults. It needs root, gVisor and Podman."""

import argparse
import random
import shutil
import sys
import tempfile
from pathlib import Path

from tests.soak.run import soak

parser = argparse.ArgumentParser("python -m tests.soak", description=__doc__)
parser.add_argument("--minutes", type=float, default=30, help="no round begins after this")
parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="fixes the faults and the users' choices")
parser.add_argument("--postgres", action="store_true", help="two servers on PostgreSQL, in place of one on SQLite")
parser.add_argument("--folder", action="store_true", help="snapshots in a folder, in place of an object store")
options = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="berth-soak-"))
sys.stdout.reconfigure(line_buffering=True)
print(f"Seed {options.seed}. The daemons' logs are in {folder}, which stays if the soak fails.")
soak(folder, options.seed, options.minutes * 60, on_postgres=options.postgres, in_folder=options.folder)
shutil.rmtree(folder)
