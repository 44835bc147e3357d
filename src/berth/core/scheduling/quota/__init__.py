"""Queues' quota: what each has used, and may still use."""
