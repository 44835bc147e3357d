"""Planning, starting and restoring sandboxes, and the pools of those that are prepared ahead of need."""
