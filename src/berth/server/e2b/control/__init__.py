"""E2B's control plane: the calls that take a key."""
