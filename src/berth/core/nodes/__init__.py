"""Nodes: their links, leases, CPU pools and maintenance."""
