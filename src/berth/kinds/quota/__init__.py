"""Quota: what an admin of all namespaces allows one of them."""
