"""Runtimes: the ways in which a node can run a task, behind one protocol."""
