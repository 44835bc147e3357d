"""The guest: the program beside an actor that runs commands and handles files. See docs/reference/guest.md.

This folder is copied into sandboxes, and runs on whatever Python is there. So it keeps to Python 3.8, the standard
library and relative imports. What it imports at its start is restored at every wake, so that is little: no asyncio,
pathlib, subprocess or typing. Its own modules are all loaded then, since their files are gone afterwards.
"""

VERSION = 1
"""Of the protocol. Guests live on in snapshots, so the agent must speak every version that was ever released."""

GREETING = b"berth-guest %d\n" % VERSION
"""The answer to the right key."""

EXTENDED = "/r2"
"""Starts the path of a request that uses more than release 0.1.0 had. That guest then refuses it whole."""

LAUNCHER = "berth-launcher"
"""The last word on the command line of the shell that waits in a sandbox to start the guest."""
