"""Releases of a runtime. Only the one that wrote a snapshot can restore it, so nodes say which they have."""

import re

from msgspec import Struct

_FIRST_TO_COMPARE_VERSIONS = "20241104"
"""From this release on, runsc itself refuses a snapshot unless the two version strings are equal."""


def release_of(version: str) -> str:
    """One name for all builds that can restore each other's snapshots: Debian's `0.0~X` is upstream's `release-X`."""
    debian = re.fullmatch(r"0\.0~((\d{8})\.\d+)", version)
    return f"release-{debian[1]}" if debian and debian[2] < _FIRST_TO_COMPARE_VERSIONS else version


def how_to_get(version: str) -> str:
    """What to do on a node that lacks a release."""
    if published := re.fullmatch(r"release-(\d{8}\.\d+)", release_of(version)):
        return f"Run `berth setup --release {published[1]}` as root on a node."
    return "Start a node with that build in BERTH_RUNSC."


class RuntimeReleases(Struct, frozen=True, kw_only=True):
    """What one node has of one runtime, by the names of `release_of`."""

    current: str
    """That on which it starts tasks. Empty if that can no longer be run."""
    others: tuple[str, ...] = ()
    """It only restores with these."""
    risks: dict[str, str] = {}
    """What is known to be wrong with the current one, each under a short name."""
    mend: str | None = None

    def can_restore(self, release: str) -> bool:
        return release == self.current or release in self.others
