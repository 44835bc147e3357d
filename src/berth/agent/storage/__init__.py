"""Snapshots and logs on a node's disk."""
