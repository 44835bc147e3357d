"""What `/metrics` shows. `meters` counts what is committed, `levels` reads what is live, and `page` puts it out.

A label's values are a fixed set, or name something that is in memory now, so a series goes with its subject. No
label names an actor or a job.
"""
