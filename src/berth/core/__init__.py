"""The server's decisions, free of I/O. `engine.Engine.step` is the only way in."""
