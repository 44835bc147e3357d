"""Volumes as objects, and what users ask of any volume. `core.volumes` keeps their data."""
