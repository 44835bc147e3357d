"""Scheduling: who waits, where work fits, and who makes room."""
