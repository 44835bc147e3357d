"""The files in foreign formats that the tests of every reader share."""

import os
from pathlib import Path

ROOT = Path(__file__).parents[4]
SUFFIXES = (".yaml", ".yml", ".json", ".tmpl")

PEER_FILES = Path(os.environ.get("BERTH_PEER_FILES", ROOT.parent / "shared" / "peer-files"))
"""Samples from the other systems' own repositories, a folder for each. They are no part of this one."""


def files_under(folder, pattern="**/*"):
    return sorted(path for path in folder.glob(pattern) if path.suffix in SUFFIXES)


OWN_SAMPLES = files_under(ROOT / "examples", "*/**/*")
