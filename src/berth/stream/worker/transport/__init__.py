"""How events travel between workers."""
