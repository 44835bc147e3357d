"""Carries out the machine's effects on the real host, and turns each outcome back into an event."""
