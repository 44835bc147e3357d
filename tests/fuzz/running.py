"""Runs a fuzz target under atheris, with libFuzzer's flags from the command line."""

import sys
import tempfile
from pathlib import Path

import atheris


def fuzz(check, seeds, **options):
    """libFuzzer ends the process itself, so the corpus is left in the temporary folder, with any input that failed."""
    corpus = Path(tempfile.mkdtemp(prefix="berth-fuzz-"))
    for index, seed in enumerate(seeds):
        (corpus / str(index)).write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], f"-artifact_prefix={corpus}/", "-timeout=20", *sys.argv[1:], str(corpus)], check, **options
    )
    atheris.Fuzz()
