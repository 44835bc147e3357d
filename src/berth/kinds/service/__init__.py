"""Services: replicas that are kept running, and replaced when the spec changes.

An update replaces all replicas at once, or rolls: one slot at a time gets a new attempt beside its old one, which
goes when the new one is ready. Until then the last version that worked is the fallback, and is kept running, so a
version that never becomes ready takes no traffic and costs none.
"""
