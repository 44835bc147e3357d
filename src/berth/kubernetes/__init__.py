"""Nodes as pods: a controller that sizes groups of agents from waiting work, and leaves machines to Kubernetes."""
