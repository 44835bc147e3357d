"""Berth's own HTTP API."""
