"""The agent's decisions, free of I/O. `machine.Machine.step` is the only way in."""
