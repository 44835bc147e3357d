"""E2B's protocol, as a second adapter over the operations. It only translates.

A sandbox is an Actor whose name is its id, and a key is an editor's token for one namespace. `routes` has the tables,
and `route` says what their handlers are given.
"""
