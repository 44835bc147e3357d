"""The server's decisions, free of I/O and of any one kind's rules. `engine.Engine.step` is the only way in."""
