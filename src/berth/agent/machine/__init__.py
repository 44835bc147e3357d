"""The agent's core, which does no I/O. `machine.Machine.step` takes one of `events` and returns a list of `effects`."""
