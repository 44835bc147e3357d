"""DaemonSet: one task on each node. It is a whole kind, which only `test_new_kind.py` registers."""
