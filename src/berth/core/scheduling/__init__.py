"""Scheduling: whose turn it is, and who makes room. `placement` says where work fits."""
