"""Finding the attempt that serves a host, and a connection to it."""
