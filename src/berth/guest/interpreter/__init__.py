"""The code interpreter: Jupyter kernels that the guest starts and speaks to, with no server in between.

`requests` has the table of contexts. A `context` runs its `executions` in turn on a `kernel` of one of the `languages`,
over `zmtp`. What is in `inside/` runs in a kernel, and not in the guest.
"""
