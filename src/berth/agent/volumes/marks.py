"""What a disk knows about its files, and a copy must therefore carry as its notes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self


class Marks(NamedTuple):
    seals: Sequence[str] = ()
    """The snapshots whose memory suits the files."""
    is_new: bool = True
    """No task has had the files yet, so they are still to be given to its user."""

    def as_notes(self) -> dict[str, str]:
        notes = {"seals": " ".join(self.seals), "new": "yes" if self.is_new else ""}
        return {name: text for name, text in notes.items() if text}

    @classmethod
    def from_notes(cls, notes: Mapping[str, str]) -> Self:
        return cls(notes.get("seals", "").split(), "new" in notes)
