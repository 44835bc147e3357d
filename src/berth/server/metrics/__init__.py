"""What `/metrics` shows. `meters` keeps running totals, `cluster` reads gauges, and `scrape` renders them.

A label's values are a fixed set, or name something that is in memory now, so a series goes with its subject. No
label names an actor or a job.
"""
