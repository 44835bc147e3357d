"""Nodes: their links, leases, routes and maintenance."""
