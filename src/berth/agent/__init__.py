"""The node side: a machine that does no I/O, its journal, and the runner that acts for it."""
