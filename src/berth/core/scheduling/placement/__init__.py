"""Choosing nodes, and CPUs on them."""
