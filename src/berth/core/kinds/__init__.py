"""Kinds of workload. Each says which of its slots should run, and has no state machine of its own."""
