"""Serving the last stage's events to subscribers."""
