"""Route: a host name and path prefixes that lead to a namespace's workloads, with a certificate for that host."""
