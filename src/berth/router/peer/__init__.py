"""Forwarding to the router of another node."""
