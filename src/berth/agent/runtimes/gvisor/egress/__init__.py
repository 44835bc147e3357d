"""A sandbox's outbound traffic."""
