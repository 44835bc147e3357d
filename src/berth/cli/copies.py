"""The bound on a copy out of an actor or a volume."""

import sys
from functools import partial
from typing import IO

import click

from berth.cli import options
from berth.client.actors.archives import COPY_BYTES, COPY_ENTRIES, too_large
from berth.model.errors import BerthError
from berth.model.quantities import MEMORY, amount, show_amount

_PIECE_BYTES = 256 * 1024

bound_options = options.combined(
    click.option(
        "--max-size",
        "max_bytes",
        default=show_amount(MEMORY, COPY_BYTES),
        show_default=True,
        metavar="SIZE",
        callback=options.parsed_by(partial(amount, MEMORY)),
        help="The most to copy out. A sparse file counts at its full size.",
    ),
    click.option(
        "--max-entries",
        default=COPY_ENTRIES,
        show_default=True,
        metavar="N",
        type=click.IntRange(1),
        help="The most files and folders to copy out.",
    ),
)


def to_stdout(file: IO[bytes], max_bytes: int) -> None:
    left_bytes = max_bytes
    while piece := file.read(min(_PIECE_BYTES, left_bytes + 1)):
        if (left_bytes := left_bytes - len(piece)) < 0:
            raise BerthError(f"{too_large(max_bytes)} What was written is not all of it.")
        sys.stdout.buffer.write(piece)
