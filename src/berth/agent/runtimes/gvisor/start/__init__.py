"""Starting and restoring sandboxes, and preparing them ahead of need."""
