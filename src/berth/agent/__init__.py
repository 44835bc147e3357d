"""The node agent: `machine` decides and does no I/O, `runner` feeds it events, and `executor` acts on the host."""
