"""Releases of gVisor: installing them, choosing one, and what each can do."""
