"""Pools of connections that lead to an attempt: directly, through its guest, or through another node's router."""
