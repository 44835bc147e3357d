"""Berth's own HTTP API: an adapter that parses a request, calls an operation and encodes its result."""
