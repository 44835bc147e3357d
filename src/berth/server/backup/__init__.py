"""Backups: their file format, making one and restoring one."""
