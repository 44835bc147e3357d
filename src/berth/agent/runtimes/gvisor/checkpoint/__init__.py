"""Saving a sandbox, and what its snapshot needs to be restored."""
