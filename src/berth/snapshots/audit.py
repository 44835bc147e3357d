"""What an archive finds wrong with its own packs, for `berth check`."""

from msgspec import Struct


class Audit(Struct, frozen=True):
    unused_packs: list[str]
    incomplete: list[str]
    """The snapshots that lack a pack."""
